"""The report of a vertical study."""

from collections.abc import Iterator

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from fedcohort_core.results import names
from fedcohort_core.results.drawing import GREY, WIDTH, as_svg
from fedcohort_core.results.report import OutcomeReport, StudyReport
from fedcohort_core.results.results import ModelResults, Results
from fedcohort_core.results.sections import (
    Block,
    Drawing,
    NamedTable,
    Paragraph,
    Section,
    Summary,
    Table,
    main_section,
    note,
)
from fedcohort_core.results.wording import count, estimate, listed, plural
from fedcohort_strategies.designs import reporting, tripod
from fedcohort_strategies.designs.vertical.study import VerticalStudy
from fedcohort_strategies.outcomes.classes.metrics import BY_CLASS, METRICS
from fedcohort_strategies.outcomes.classes.report import figures, readings, tables
from fedcohort_strategies.outcomes.classes.report.report import ClassesReport
from fedcohort_strategies.outcomes.classes.report.tables import Column

_COMPARED = {
    METRICS[metric].title: Column(metric, "all")
    for metric in ("auroc", "accuracy", "auprc", "brier")
}
_PLOT_NOTE = (
    "The plot of each party's patients on their principal components stays with that party, as "
    "<code>pca.svg</code>."
)
_BYTES_NOTE = (
    "<code>fedcohort audit</code> at a party shows more bytes, since it also counts headers and "
    "the handshake."
)


class VerticalReport(StudyReport):
    """The parties, each joint model against the holder alone, and what each party learnt."""

    def __init__(self, study: VerticalStudy, results: Results) -> None:
        self.study = study
        self.results = results
        self.performance = ClassesReport(study, results)

    def answer(self) -> list[str]:
        name, model = next(iter(self.results.models.items()))
        opening = (
            f"On {count(self.results.common_patients)} patients common to both parties, the model "
            f'"{name}"'
        )
        performance = f"{opening} has too few test patients for a result to be shown."
        if auroc := model.metrics["federated"].all["auroc"]:
            outcome = names.outcome(self.study)
            performance = (
                f'{opening} predicts "{outcome}" with an AUROC of {readings.auroc(auroc)}.'
            )
        joining = "This run cannot say whether joining helped."
        if model.gain and (gain := model.gain.all["auroc"]):
            joining = (
                f"Joining {readings.verdict(gain)}: against {self.study.holder} alone the AUROC "
                f"changed by {estimate(gain, '+')}."
            )
        return [performance, joining, _learnt(self.study)]

    def concerns(self) -> list[str]:
        concerns = [
            f"{name}: {concern}"
            for name, model in self.results.models.items()
            for concern in (*self.performance.warnings(name), *model.cautions)
        ]
        events = min(number or 0 for number in self.results.training_patients.saved.values())
        if events < reporting.TEST_EVENTS:
            concerns.append(reporting.IMPRECISE)
        return [
            *concerns,
            "Only patients known to both parties are analysed, and they may differ from the rest.",
            "The validation is internal: no other hospital or scanner is tested.",
            *self.results.notes,
        ]

    def sections(self) -> Iterator[Section]:
        study = self.study
        results = self.results
        plot = Paragraph(_PLOT_NOTE, is_note=True, is_markup=True)
        yield main_section("Patients", "patients", [NamedTable("parties", self._parties()), plot])
        arm_names = {"local": f"{study.holder} alone", "partner": f"{study.partner} alone"}
        pooled = "Pooled is the same training with no encryption." if results.simulated else ""
        blocks: list[Block] = [
            NamedTable("comparison", tables.comparison(results, _COMPARED, arm_names)),
            note(self.performance.intervals_note(), pooled),
        ]
        yield main_section("Models compared", "comparison", blocks)
        for name in results.models:
            yield main_section(f"Model: {name}", f"model-{name}")
            yield from self._model_sections(name)
        blocks = [
            Paragraph(
                f"The coordinator cannot read a sealed letter. {_learnt(study)} Each learnt which "
                "patients are common."
            ),
            reporting.releases(results),
            Paragraph(_BYTES_NOTE, is_note=True, is_markup=True),
        ]
        yield main_section("What left each site", "releases", blocks)

    def _parties(self) -> Table:
        rows = [
            [
                party,
                listed(
                    (names.variable(self.study, column) for column in self.study.parties[party]), 12
                ),
                *map(count, (sizes.offered, sizes.patients, sizes.rows)),
            ]
            for party, sizes in self.results.sites.items()
        ]
        return Table(
            ["Party", "Holds", "Patients, about", "In common", "Their rows, about"], rows, 2
        )

    def _model_sections(self, name: str) -> Iterator[Section]:
        model = self.results.models[name]
        min_cell = self.results.min_cell
        holder = self.study.holder
        header = ["True class", *(f"Predicted {predicted}" for predicted in model.confusion)]
        rows = [[true, *map(count, row.values())] for true, row in model.confusion.items()]
        explanation = note(
            "Test rows by their likeliest class, added up over the splits and rounded to the "
            f"nearest 5. A dash is withheld: it rests on about {min_cell} patients or fewer. The "
            f"exact table is with {holder}."
        )
        yield Section(
            "Confusion matrix", [NamedTable(f"{name}-confusion", Table(header, rows)), explanation]
        )
        header = ["Class", *(metric.title for metric in BY_CLASS.values())]
        rows = [[group, *map(estimate, row.values())] for group, row in model.classes.items()]
        yield Section("By class", [NamedTable(f"{name}-classes", Table(header, rows))])
        blocks: list[Block] = [
            Drawing(
                f"{name}-curves",
                figures.curves(model) if "federated" in model.curves else None,
                f"Over all splits, from bins of at least {min_cell} patients, so with few bins the "
                f"ROC curve has less area than the AUROC. Local is {holder} alone.",
            ),
            NamedTable(f"{name}-all", tables.performance(model, "all")),
            note(self.performance.flagging_note()),
            Drawing(
                f"{name}-loss",
                _loss_figure(model),
                "The loss by epoch, as a mean over the splits. Each chooses its own epoch.",
            ),
        ]
        yield Section("On all test rows", blocks)

    def methods(self) -> list[str]:
        return [" ".join(_statements(self.study, self.performance).values())]

    def checklist(self) -> Table:
        return tripod.checklist(self.performance, _statements(self.study, self.performance))

    def summary(self) -> Summary:
        others = ["accuracy", "log_loss"]
        table = tables.for_terminal(
            self.results, "AUROC (95% interval)", Column("auroc", "all"), others
        )
        summary = Summary(table, [f"Local is {self.study.holder} alone."])
        return reporting.with_notes(summary, self.performance)


def _learnt(study: VerticalStudy) -> str:
    """What each party learnt of the other."""
    received = "nothing that depends on an outcome"
    if study.trains_encoder:
        received = f"gradients that reveal the {'randomised ' if study.privacy else ''}outcomes"
    return (
        f"The party {study.partner} received {received}, and {study.holder} learnt the principal "
        f"components of {study.partner}'s data up to a linear map."
    )


def _statements(study: VerticalStudy, performance: OutcomeReport) -> dict[str, str]:
    """The sentences of the methods section, by their TRIPOD+AI item."""
    results = performance.results
    validation = study.validation
    simulated = "simulated " if results.simulated else ""
    if validation.split:
        column = reporting.split_column(study)
        split = f"{study.holder} marked the test patients beforehand, {column}"
    else:
        split = (
            f"We held out {validation.test_fraction:.0%} of the patients, without stratifying, in "
            f"{plural(validation.repeats, 'random split')}"
        )
    scans = (
        " Three axial slices of each scan, at "
        f"{listed(f'{height:.0%}' for height in scan.slices)} of its height, were the channels of "
        "a ResNet-18."
        for scan in study.scans.values()
    )
    return {
        "6a": (
            f"By {simulated}vertical federated learning with fedcohort {results.version}, "
            f"{study.holder} and {study.partner} found their {count(results.common_patients)} "
            "common patients by private set intersection, and trained across a layer encrypted "
            "with CKKS."
        ),
        "8a": performance.definition() + _randomising(study),
        "12b": "Table features were standardised on the training rows." + "".join(scans),
        "11": reporting.missing_data(study),
        "12c": " ".join(_model(study, name) for name in results.models),
        "12a": (
            f"{split}. We kept the last epoch whose loss on a fifth of the other patients was "
            "within a standard error of the lowest."
        ),
        "12e": performance.measures(),
    }


def _randomising(study: VerticalStudy) -> str:
    """The sentences on randomised response, if the study has [privacy]."""
    if not study.privacy:
        return ""
    return (
        f" Outcomes were randomised, by randomised response at epsilon {study.privacy.epsilon:g}. "
        "The models were trained and tested on the randomised outcomes, which understates their "
        "performance."
    )


def _model(study: VerticalStudy, name: str) -> str:
    """The methods section's sentences on one model."""
    model = study.models[name]
    encoder = ""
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


@as_svg
def _loss_figure(model: ModelResults) -> Figure | None:
    if not model.kept_epoch:
        return None
    figure = Figure((WIDTH - 2.5, 2.6))
    panel = figure.subplots()
    for name, line in model.loss.items():
        panel.plot(np.arange(len(line)) + 1, line, marker="o", markersize=3, label=name)
    panel.axvline(model.kept_epoch, color=GREY, linewidth=0.8, label="saved model")
    panel.set(xlabel="Epoch", ylabel="Log-loss")
    panel.xaxis.set_major_locator(MaxNLocator(integer=True))
    panel.legend(loc="upper left", bbox_to_anchor=(1, 1))
    return figure
