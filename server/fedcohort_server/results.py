"""The content of results.json."""

import math
from collections.abc import Iterator, Mapping
from importlib.metadata import version
from typing import Any

import numpy as np

from fedcohort_core.arrays import Array
from fedcohort_core.cohort.definition import UNMAPPED
from fedcohort_core.disclosure import rounded
from fedcohort_core.protocol.plan import Plan
from fedcohort_core.results import names
from fedcohort_core.study.encoding import Scaling
from fedcohort_core.study.study import Study
from fedcohort_server.checkpoints import StageCost
from fedcohort_strategies.outcomes.classes import metrics, risk_bins
from fedcohort_strategies.outcomes.classes.evaluate import Assessment
from fedcohort_strategies.outcomes.classes.gain import Differences
from fedcohort_strategies.outcomes.classes.metrics import Metric
from fedcohort_strategies.prepare import totals
from fedcohort_strategies.prepare.census import Counts
from fedcohort_strategies.prepare.coverage import Coverage
from fedcohort_strategies.prepare.standardise import Moments

FORMAT = 2


def heading(study: Study, min_cell: int) -> dict[str, Any]:
    return {
        "format": FORMAT,
        "version": version("fedcohort"),
        "study": study.name,
        "simulated": study.simulated,
        "min_cell": min_cell,
    }


def outline(
    study: Study, sites: list[str], counts: Counts, coverage: Coverage, moments: Moments
) -> dict[str, Any]:
    """All but Table 1, the models and the releases."""
    trained = np.where(coverage.untested, counts.trained[0], counts.trained)
    trained = rounded(trained, trained, counts.min_cell)
    takes_remainder = zip(study.subgroups, coverage.takes_remainder, strict=True)
    training_rows = float(moments.scaling.rows[0])
    classes, drops = list(study.outcome.groups), study.drops_rows
    return heading(study, counts.min_cell) | {
        "sites": {
            site: {"rows": whole(rows), "excluded": whole(excluded) if drops else 0}
            for site, rows, excluded in zip(sites, counts.rows, counts.excluded, strict=True)
        },
        "training_patients": {
            "saved": dict(zip(classes, map(whole, trained[0]), strict=True)),
            "split": dict(zip(classes, map(whole, trained[study.tested.start]), strict=True)),
        },
        "distinct_training_patients": totals.distinct_patients(counts),
        "training_rows": totals.training_rows(study, map(whole, counts.rows), training_rows),
        "attrition": _attrition(study, sites, counts),
        "omitted_terms": {} if study.external else _omitted(study, moments),
        "quantiles": _quantiles(study, moments.quantiles[0]),
        "sites_left_out_of_all": _left_out(sites, coverage),
        "subgroups_with_remainder": [subgroup.name for subgroup, takes in takes_remainder if takes],
        "notes": [*_notes(study, sites, counts), *_coverage_notes(study, sites, coverage)],
        "models": {},
    }


def whole(count: float) -> int | None:
    return None if math.isnan(count) else int(count)


def by_site(
    table: Mapping[str, Metric], found: Assessment | Differences, sites: list[str]
) -> dict[str, Any]:
    each = {site: metrics.estimates(table, found.sites[:, at]) for at, site in enumerate(sites)}
    return {"within": metrics.estimates(table, found.within), "sites": each}


def output_classes(study: Study) -> list[str]:
    """The class of each of a model's outputs."""
    return list(study.outcome.groups)[-study.outcome.outputs :]


def curves(study: Study, cuts: Array, bins: Array) -> dict[str, Any]:
    """By class that has test rows, the points of `risk_bins.curves`, and bounds on their area."""
    found: dict[str, Any] = {}
    for name, own_cuts, own_bins in zip(output_classes(study), cuts, bins, strict=False):
        if own_bins[1].any():
            points = risk_bins.curves(own_cuts, own_bins)
            least, most = risk_bins.average_precision_bounds(own_bins)
            found[name] = {key: _listed(line) for key, line in points.items()} | {
                "thresholds": points["thresholds"].tolist(),
                "auprc_between": [math.floor(least * 1000) / 1000, math.ceil(most * 1000) / 1000],
            }
    return found


def selection(study: Study, model: str, selected: Array | None) -> dict[str, Any]:
    """selected: [replicate, feature]"""
    if selected is None:
        return {}
    often = selected[study.tested].mean(axis=0).round(3).tolist()
    return {
        "selected": [name for name, kept in zip(study.features, selected[0], strict=True) if kept],
        "search": study.models[model].search,
        "selection_frequency": dict(zip(study.features, often, strict=True)),
    }


def learning(rounds: list[int], found: Array) -> dict[str, Any]:
    lines = zip(("auroc", "accuracy", "log_loss"), found, strict=True)
    return {"rounds": rounds} | {name: _listed(line) for name, line in lines}


def releases(plan: Plan, costs: Mapping[str, StageCost]) -> list[dict[str, Any]]:
    """What left each site, which is the same for all."""
    found: dict[tuple[str, str], dict[str, Any]] = {}
    for (stage, kind), release in plan.items():
        times = costs[stage].asked[kind] if stage in costs else 0
        if times and release.size:
            model, request = release.stage.model, release.request
            blank = {"model": model, "kind": kind, "what": request.sends, "form": request.release}
            entry = found.setdefault((model, kind), blank | {"messages": 0, "bytes": 0})
            entry["messages"] += times
            entry["bytes"] += times * release.bytes
    return list(found.values())


def cautions(study: Study, federated: dict[str, Any], scaling: Scaling) -> list[str]:
    loss, shares = federated["all"]["log_loss"], scaling.prevalence[0]
    if not loss:
        return ["Its results on all rows are withheld: a class has too few test patients."]
    if not study.external and loss["low"] > -(shares * np.log(np.maximum(shares, 1e-12))).sum():
        return [
            "Its log-loss is worse than that of giving every patient the same risk. It has "
            "overfitted, or its weights diverged: try a lower learning_rate or a higher l2."
        ]
    return []


def _attrition(study: Study, sites: list[str], counts: Counts) -> dict[str, Any] | None:
    if not study.cohort:
        return None
    steps, removed = [*study.cohort.steps, *UNMAPPED], zip(sites, counts.removed, strict=True)
    return {site: dict(zip(steps, map(whole, own), strict=True)) for site, own in removed}


def _listed(values: Array) -> list[float | None]:
    return [None if math.isnan(value) else round(value, 3) for value in values.tolist()]


def _quantiles(study: Study, quantiles: Array) -> dict[str, dict[str, float]]:
    """The saved model's cut points, knots and outlier limits, by feature and percentile."""
    found: dict[str, dict[str, float]] = {}
    columns = list(study.features)
    for (feature, probability), value in zip(study.encoding.targets, quantiles, strict=True):
        found.setdefault(columns[feature], {})[f"{100 * probability:.4g}"] = float(value)
    return found


def _omitted(study: Study, moments: Moments) -> dict[str, str]:
    rare = f"fewer than {moments.min_cell} training patients"
    reasons = {}
    for index, term in enumerate(study.encoding.made_of):
        used = moments.factor[:, index] > 0
        if used.all() or not (term.features or used[0]):
            continue
        replicate = np.argmin(used)
        if not moments.present[replicate, index]:
            reason = f"it is missing in over {study.preprocessing.max_missing:.0%} of training rows"
        elif moments.common[replicate, index]:
            reason = "it is constant"
        elif used[0]:
            reason = "too few patients have it for the sums of a split to hide them"
        elif term.bound is not None:
            reason = f"{rare} have a value other than 0"
        else:
            reason = f"{rare} have this level, or the reference level, so the two are merged"
        reasons[term.name] = f"in some splits only, where {reason}" if used[0] else reason
    return reasons


def _notes(study: Study, sites: list[str], counts: Counts) -> list[str]:
    notes = []
    if len(sites) == 1:
        notes.append("There is a single site, so nothing hides its sums from the coordinator.")
    if len(sites) == 2:
        notes.append("With two sites, each could work out the other's part of a sum.")
    if study.exposures:
        means = "; ".join(study.exposures)
        notes.append(f"The coordinator could see a site's own model or sums, by {means}.")
    for name, patients in zip(study.outcome.groups, counts.trained[0], strict=True):
        if not patients and not study.external:
            notes.append(f'No training patient is in the class "{name}".')
    return notes


def _left_out(sites: list[str], coverage: Coverage) -> list[str]:
    return [site for site, covered in zip(sites, coverage.covered, strict=True) if not covered]


def _coverage_notes(study: Study, sites: list[str], coverage: Coverage) -> Iterator[str]:
    min_cell = coverage.min_cell
    for name, is_untested in zip(study.outcome.groups, coverage.untested, strict=True):
        if is_untested:
            yield (
                f'The class "{name}" is never tested: a split would leave fewer than {min_cell} of '
                "its patients on one side, where the sums would expose them. They all train the "
                "models. A test_fraction nearer to 0.5, or a fixed split, may leave enough."
            )
    if coverage.has_totals and (left_out := _left_out(sites, coverage)):
        yield (
            f"The results on all test rows and within sites leave out {', '.join(left_out)}, with "
            "too few test patients in a class: a total less the other sites' results would give "
            "theirs away."
        )
    has_fixed_test_rows = study.validation.split or study.external
    if has_fixed_test_rows and study.report.table_one and not coverage.covered.all():
        yield (
            f"If a site that is left out of the results has fewer than {min_cell} test patients, "
            "Table 1's totals leave those patients out too."
        )
    shown = names.subgroups(study)
    flags = zip(study.subgroups, coverage.takes_remainder, coverage.ranking_only, strict=True)
    for subgroup, takes_remainder, ranking_only in flags:
        if takes_remainder:
            yield (
                f'The subgroup "{shown[subgroup.name]}" includes the fewer than {min_cell} test '
                "patients who are in no other shown subgroup of that feature. Subtraction would "
                "otherwise give them away."
            )
        if ranking_only:
            yield (
                f'The subgroup "{shown[subgroup.name]}" has only its AUROC and observed over '
                "expected. More would give away, by subtraction, the patients in no shown subgroup."
            )
