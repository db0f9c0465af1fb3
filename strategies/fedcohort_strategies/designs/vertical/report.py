"""The words, tables and figure that are particular to a vertical study's report."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from fedcohort_core.results import names
from fedcohort_core.results.drawing import GREY, WIDTH, as_svg
from fedcohort_core.results.wording import Results, count, estimate, listed, plural
from fedcohort_server.report import methods, reading
from fedcohort_server.report.tables import Table
from fedcohort_strategies.designs.vertical.study import VerticalStudy
from fedcohort_strategies.outcomes.classes.metrics import BY_CLASS


def answer(study: VerticalStudy, results: Results) -> list[str]:
    name, model = next(iter(results["models"].items()))
    data = f"On {count(results['common_patients'])} patients common to both parties"
    area, gain = model["metrics"]["federated"]["all"]["auroc"], model.get("gain", {}).get("all")
    first = f'{data}, the model "{name}" has too few test patients for a result to be shown.'
    if area:
        first = (
            f'{data}, the model "{name}" predicts "{names.outcome(study)}" with an AUROC of '
            f"{area['mean']:.2f} (95% interval {area['low']:.2f} to {area['high']:.2f})."
        )
    second = "This run cannot say whether joining helped."
    if gain and gain["auroc"]:
        second = (
            f"Joining {reading.verdict(gain['auroc'])}: against {study.holder} alone the AUROC "
            f"changed by {estimate(gain['auroc'], '+')}."
        )
    return [first, second, learnt(study)]


def learnt(study: VerticalStudy) -> str:
    seen = "nothing that depends on an outcome"
    if study.trains_encoder:
        seen = f"gradients that reveal the {'randomised ' * bool(study.privacy)}outcomes"
    return (
        f"The party {study.partner} received {seen}, and {study.holder} learnt the principal "
        f"components of {study.partner}'s data up to a linear map."
    )


def concerns(study: VerticalStudy, results: Results) -> list[str]:
    found = [
        f"{name}: {note}"
        for name, model in results["models"].items()
        for note in (*reading.leakage(model), *model["cautions"])
    ]
    if min(n or 0 for n in results["training_patients"]["saved"].values()) < reading.TEST_EVENTS:
        found.append(reading.IMPRECISE)
    return [
        *found,
        "Only patients known to both parties are analysed, and they may differ from the rest.",
        "The validation is internal: no other hospital or scanner is tested.",
        *results["notes"],
    ]


def statements(study: VerticalStudy, results: Results) -> dict[str, str]:
    """The sentences of the methods section, by their TRIPOD+AI item."""
    rules, how = study.validation, "simulated " if results["simulated"] else ""
    split = (
        f"{study.holder} marked the test patients beforehand, {methods.split_column(study)}"
        if rules.split
        else f"We held out {rules.test_fraction:.0%} of the patients, without stratifying, in "
        + plural(rules.repeats, "random split")
    )
    scans = (
        f" Three axial slices of each scan, at {listed(f'{s:.0%}' for s in scan.slices)} of its "
        "height, were the channels of a ResNet-18."
        for scan in study.scans.values()
    )
    return {
        "6a": (
            f"By {how}vertical federated learning with fedcohort {results['version']}, "
            f"{study.holder} and {study.partner} found their {count(results['common_patients'])} "
            "common patients by private set intersection, and trained across a layer encrypted "
            "with CKKS."
        ),
        "8a": methods.outcome(study) + _randomising(study),
        "12b": "Table features were standardised on the training rows." + "".join(scans),
        "11": methods.missing_data(study),
        "12c": " ".join(_model(study, *entry) for entry in results["models"].items()),
        "12a": (
            f"{split}. We kept the last epoch whose loss on a fifth of the other patients was "
            "within a standard error of the lowest."
        ),
        "12e": methods.measures(study, results),
    }


def _randomising(study: VerticalStudy) -> str:
    if not study.privacy:
        return ""
    return (
        f" Outcomes were randomised, by randomised response at epsilon {study.privacy.epsilon:g}. "
        "The models were trained and tested on the randomised outcomes, which understates their "
        "performance."
    )


def _model(study: VerticalStudy, name: str, found: dict[str, Any]) -> str:
    model, encoder = study.models[name], ""
    if study.scans:
        start = "untrained" if model.encoder == "untrained" else "pretrained on ImageNet"
        encoder = (
            f" The encoder was {start}, and {'fine-tuned' if model.train_encoder else 'frozen'}."
        )
    return (
        f'The model "{name}" joined up to {model.components} principal components from '
        f"{study.partner} and a perceptron on the table of {study.holder} (tanh layers of "
        f"{listed(map(str, model.hidden)) or 'no'} units) in a layer of {model.width} units, by "
        f"gradient descent in batches of about {model.batch_size}.{encoder}"
    )


def arm_names(study: VerticalStudy) -> dict[str, str]:
    return {"local": f"{study.holder} alone", "partner": f"{study.partner} alone"}


def parties(study: VerticalStudy, results: Results) -> Table:
    rows = [
        [
            site,
            listed((names.variable(study, column) for column in study.parties[site]), 12),
            *(count(own[k]) for k in ("offered", "patients", "rows")),
        ]
        for site, own in results["sites"].items()
    ]
    return Table(["Party", "Holds", "Patients, about", "In common", "Their rows, about"], rows, 2)


def comparison(study: VerticalStudy, results: Results) -> Table:
    shown = {"auroc": "AUROC", "accuracy": "Accuracy", "auprc": "AUPRC", "brier": "Brier score"}
    rows = [
        [name, arm_names(study).get(arm, arm), *(estimate(found["all"][key]) for key in shown)]
        for name, model in results["models"].items()
        for arm, found in model["metrics"].items()
    ]
    return Table(["Model", "Arm", *shown.values()], rows, 2)


def confusion(model: dict[str, Any]) -> Table:
    rows = [[true, *map(count, own.values())] for true, own in model["confusion"].items()]
    return Table(["True class", *(f"Predicted {name}" for name in model["confusion"])], rows)


def classes(model: dict[str, Any]) -> Table:
    rows = [[name, *map(estimate, own.values())] for name, own in model["classes"].items()]
    return Table(["Class", *(metric.title for metric in BY_CLASS.values())], rows)


@as_svg
def loss(model: dict[str, Any]) -> Figure | None:
    if not model["kept_epoch"]:
        return None
    figure = Figure((WIDTH - 2.5, 2.6))
    panel = figure.subplots()
    for name, line in model["loss"].items():
        panel.plot(np.arange(len(line)) + 1, line, marker="o", markersize=3, label=name)
    panel.axvline(model["kept_epoch"], color=GREY, linewidth=0.8, label="saved model")
    panel.set(xlabel="Epoch", ylabel="Log-loss")
    panel.xaxis.set_major_locator(MaxNLocator(integer=True))
    panel.legend(loc="upper left", bbox_to_anchor=(1, 1))
    return figure
