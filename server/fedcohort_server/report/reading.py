"""The results in plain words: the answer, and what a statistical reviewer would ask about."""

from collections.abc import Iterator
from typing import Any

from fedcohort_core.results import names
from fedcohort_core.results.wording import (
    Results,
    estimate,
    listed,
    plural,
    shown_rows,
    size,
    training_size,
)
from fedcohort_core.study.study import Study
from fedcohort_strategies.dense.settings import Logistic

_EVENTS_A_TERM = 10
TEST_EVENTS = 100
# Few clinical models reach this AUROC honestly. A wide interval, as noise gives, is no evidence.
_LEAKY_AUROC, _LEAKY_LOWER_END = 0.97, 0.9
IMPRECISE = f"With under {TEST_EVENTS} events, every estimate of performance is imprecise."


def answer(study: Study, results: Results) -> list[str]:
    """Three sentences on the study's first model, so that the test rows don't choose the winner."""
    name, model = next(iter(results["models"].items()))
    shared = model["metrics"]["federated"]
    scope, area, sites = "within a site", shared["within"]["auroc"], len(results["sites"])
    covered = sites - len(results.get("sites_left_out_of_all", []))
    # Under privacy, the mean within sites covers only those that the noise happened to spare.
    if study.privacy or not area:
        scope = "over all sites" if covered == sites else "on the sites' rows together"
        area = shared["all"]["auroc"]
    data = (
        f"Tested on {size(results)}"
        if study.external
        else f"Trained on {training_size(study, results)}"
    )
    data += f" at {plural(sites, 'site')}"
    if area:
        first = (
            f'{data}, the model "{name}" predicts "{names.outcome(study)}" with an AUROC {scope} '
            f"of {area['mean']:.2f} (95% interval {area['low']:.2f} to {area['high']:.2f})."
        )
        if covered < sites:
            first += (
                f" That rests on {covered} of the {sites} sites, which have enough in each class."
            )
    elif study.privacy:
        first = f'{data}, the model "{name}" has too few test patients to rise above the noise.'
    else:
        first = f'{data}, the model "{name}" has too few test patients for a result to be shown.'
    if cost := study.privacy:
        simulated = ", were this not a simulation" if results["simulated"] else ""
        return [
            first,
            f"All that left each site is differentially private for each patient, with epsilon "
            f"{cost.epsilon:g} and delta {cost.delta:g}{simulated}.",
            "Whether joining helped is known at each site alone, and was not sent.",
        ]
    return [first, _calibration(shared) if study.external else _joining(model), _elsewhere(model)]


def _calibration(shared: dict[str, Any]) -> str:
    if not (ratio := shared["all"]["observed_expected"]):
        return "Its calibration cannot be shown."
    return f"Without retraining, there were {estimate(ratio)} times as many events as predicted."


def verdict(gain: dict[str, float]) -> str:
    if gain["low"] <= 0 <= gain["high"]:
        return "made no clear difference"
    return "helped" if gain["mean"] > 0 else "did not help"


def _joining(model: dict[str, Any]) -> str:
    if "gain" not in model:
        return "No site trained a model alone, so this run cannot say whether joining helped."
    if not (gain := model["gain"]["within"]["auroc"]):
        return "The sites have too few test patients to say whether joining helped."
    shown = [site["auroc"] for site in model["gain"]["sites"].values() if site["auroc"]]
    sentence = f"Joining {verdict(gain)}: against each site's own model the AUROC changed by "
    sentence += estimate(gain, "+")
    if not shown:
        return f"{sentence}."
    better = sum(site["mean"] > 0 for site in shown)
    return f"{sentence}, and was higher at {better} of the {plural(len(shown), 'site')} shown."


def _elsewhere(model: dict[str, Any]) -> str:
    spread = model["heterogeneity"].get("left_out", model["heterogeneity"]["federated"])
    area, ratio = spread["auroc"], spread["observed_expected"]
    if not (area and ratio):
        return "Too few sites have results to say how it would do at a new one."
    sites = len(model["metrics"]["federated"]["sites"])
    shown = min(area["sites"], ratio["sites"])
    if area["sites"] < 5:
        across = "sites" if area["sites"] == sites else f"{area['sites']} of the {sites} sites"
        return (
            f"Its AUROC runs from {area['smallest']:.2f} to {area['largest']:.2f} across {across}, "
            f"and {area['sites']} sites are too few to say how it would do elsewhere."
        )
    where = "At a new site"
    if shown < sites:
        where += f" like the {shown} of the {sites} sites that have results"
    return (
        f"{where}, expect an AUROC of {area['low']:.2f} to {area['high']:.2f}, and "
        f"{ratio['low']:.2f} to {ratio['high']:.2f} times as many events as it predicts."
    )


def concerns(study: Study, results: Results) -> list[str]:
    models: dict[str, list[str]] = {}
    for name, model in results["models"].items():
        for note in (*leakage(model), *model["cautions"], *_of_a_model(study, name, model)):
            models.setdefault(note, []).append(name)
    found = [f"{', '.join(alike)}: {note}" for note, alike in models.items()]
    omitted = omissions(results, names.terms(study))
    return [*_of_the_data(study, results), *found, *omitted, *results["notes"]]


def leakage(model: dict[str, Any]) -> Iterator[str]:
    federated = model["metrics"]["federated"]
    for area in (federated["within"]["auroc"], federated["all"]["auroc"]):
        if area and area["mean"] >= _LEAKY_AUROC and area["low"] >= _LEAKY_LOWER_END:
            yield (
                f"An AUROC of {area['mean']:.3f} suggests leakage. Check that no feature is part "
                "of the outcome or recorded after it, and that id names the patient."
            )
            return


def omissions(results: Results, shown: dict[str, str]) -> list[str]:
    """The terms left out, in one sentence for each reason. shown: other names for terms."""
    reasons: dict[str, list[str]] = {}
    for term, reason in results["omitted_terms"].items():
        reasons.setdefault(reason, []).append(f'"{shown.get(term, term)}"')
    return [f"Left out: {listed(terms, 12)}; {reason}." for reason, terms in reasons.items()]


def _of_the_data(study: Study, results: Results) -> Iterator[str]:
    saved, table = results["training_patients"]["saved"].values(), results["table_one"] or {}
    events, terms = min(n or results["min_cell"] for n in saved), len(study.encoding.terms)
    for kind, columns in results.get("odd_features", {}).items():
        if quoted := listed(f'"{names.variable(study, column)}"' for column in columns):
            yield f"The {kind} of {quoted} is odd at some site, whose steward was told."
    if study.external:
        yield "Check that no site or patient here helped to train the model: this run cannot tell."
        return
    if events < _EVENTS_A_TERM * terms:
        yield (
            f"Too few events: about {events:,} training patients in the rarest class for {terms} "
            f"candidate terms, under {_EVENTS_A_TERM} a term. Expect overfitting."
        )
    if study.cohort and (leaving := results["sites_with_too_few_cases"]):
        yield f"Left out, with fewer than {study.cohort.min_cases} cases: {listed(leaving, 40)}."
    if events < TEST_EVENTS:
        yield IMPRECISE
    columns = [column for column, row in table.items() if row["all"].get("absent_sites")]
    if absent := [f'"{names.variable(study, column)}"' for column in columns]:
        yield (
            f"Absent at a whole site: {listed(absent)}. It is imputed for every patient there, so "
            "its effect is learnt from the other sites alone."
        )
    if study.privacy:
        yield "Calibration is not measured, and clipping can bias risks. Check it at each site."
        yield "AUROC comes from a few bands of risk, with an allowance for the order within them."
        return
    if any(model.get("coefficients") for model in results["models"].values()):
        gaps = not table or any(row["all"].get("missing", 0) != 0 for row in table.values())
        if gaps and study.preprocessing.incomplete_rows == "keep":
            yield "Standard errors ignore imputation, so they are too small."
        if (
            study.id
            and any(model.get("standard_errors") == "model" for model in results["models"].values())
            and not study.validation.split
            and shown_rows(results) > 1.05 * sum(n or 0 for n in saved) + 30
        ):
            yield "Standard errors treat a patient's rows as independent, so they are too small."
    if study.preprocessing.incomplete_rows == "drop":
        yield "Only complete rows are analysed, which is biased if sicker patients are tested more."
    if not study.validation.leave_one_site_out:
        yield "No site is new to the model. leave_one_site_out would test it at one that is."


def _of_a_model(study: Study, name: str, model: dict[str, Any]) -> Iterator[str]:
    settings, slope = study.models[name], model["metrics"]["federated"]["all"]["calibration_slope"]
    if slope and (slope["high"] < 1 or slope["low"] > 1) and abs(slope["mean"] - 1) > 0.1:
        side = "extreme" if slope["mean"] < 1 else "timid"
        yield f"The calibration slope is {slope['mean']:.2f}, so its risks are too {side}."
    ratio = model["heterogeneity"].get("federated", {}).get("observed_expected")
    if ratio and ratio["tau"] > 0.1:
        yield (
            f"Observed over expected runs from {ratio['smallest']:.2f} to {ratio['largest']:.2f} "
            "across sites. Recalibrate it at a site before it is used there."
        )
    if isinstance(settings, Logistic) and settings.strategy == "newton" and not study.external:
        if settings.l1:
            yield "The LASSO chose its terms on these data, so its intervals are too narrow."
        elif settings.l2:
            yield f"Its odds ratios are shrunk by a ridge penalty, l2 = {settings.l2:g}."
        if settings.balance != "none":
            yield "It has no standard errors, since those of a balanced fit would be too small."
