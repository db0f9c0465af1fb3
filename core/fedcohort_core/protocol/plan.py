"""All that a study sends out of a site. The exit gate lets nothing else through."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from fedcohort_core.arrays import Shapes
from fedcohort_core.errors import InputError
from fedcohort_core.protocol import stages
from fedcohort_core.protocol.request import Request
from fedcohort_core.protocol.stages import Stage
from fedcohort_core.study.study import Study
from fedcohort_strategies.designs.private import requests as private
from fedcohort_strategies.designs.vertical import requests as vertical
from fedcohort_strategies.designs.vertical.study import VerticalStudy
from fedcohort_strategies.outcomes.classes import requests as testing
from fedcohort_strategies.prepare.requests import coverage, description, preparation
from fedcohort_strategies.regression import requests as training

TUNING_ROUNDS, SCREENING_ROUNDS = 400, 100
_PRIVATE_TRAINING: dict[str, type[Request]] = {
    "private_gd": private.NoisyGradient,
    "private_fedavg": private.NoisyUpdate,
    "fedavg": private.NoisySteps,
}


@dataclass(frozen=True)
class Release:
    """A request that a stage may make, in rounds 0 to `times` - 1.

    noise: in a private study, the standard deviation that the exit gate adds to each number.
    """

    stage: Stage
    request: type[Request]
    times: int
    shapes: Shapes
    noise: float = 0.0

    @cached_property
    def size(self) -> int:
        """Numbers in one reply."""
        return sum(math.prod(shape) for shape in self.shapes.values())

    @property
    def bytes(self) -> int:
        return self.size * self.request.words.dtype.itemsize


type Plan = dict[tuple[str, str], Release]


def plan(study: Study) -> Plan:
    """The releases in order, by the names of their stage and their request."""
    releases = (
        Release(stage, kind, times, kind.reply_shape(study, stage))
        for stage, kinds in _all_questions(study)
        for kind, times in kinds.items()
    )
    return {
        (release.stage.name, release.request.wire_name): _with_noise(study, release)
        for release in releases
    }


def _with_noise(study: Study, release: Release) -> Release:
    if not study.noised or not release.size or release.request.noised_in_steps:
        return release
    # Imported here because Opacus takes three seconds.
    from fedcohort_strategies.designs.private import budget

    if (sensitivity := release.request.sensitivity(study)) is None:
        raise InputError(f"[privacy] cannot cover {release.request.sends}.")
    return replace(
        release, noise=sensitivity * budget.multiplier(study, release.stage, release.times)
    )


type Questions = Iterator[tuple[Stage, dict[type[Request], int]]]


def _all_questions(study: Study) -> Questions:
    if isinstance(study, VerticalStudy):
        return _vertical_questions(study)
    return _private_questions(study) if study.privacy else _questions(study)


def _vertical_questions(study: VerticalStudy) -> Questions:
    yield Stage("letters", range(0)), _usual(vertical.Turn)
    yield Stage("overlap", range(0)), _usual(vertical.Overlap)
    for model in () if study.predicts else study.models:
        yield Stage("joint_results", range(0), model), _usual(vertical.JointResults)


def _questions(study: Study) -> Questions:
    counting = _usual(description.SiteSize, description.Headcount)
    yield (
        stages.of_study(study, "census"),
        counting | _usual(*[description.Attrition] * bool(study.cohort)),
    )
    covering = _usual(
        coverage.TestedClasses,
        coverage.ShowsResults,
        coverage.SmallSites,
        coverage.SubgroupCells,
        coverage.Remainders,
        coverage.SetCoverage,
    )
    yield stages.of_study(study, "coverage"), covering
    if study.report.table_one:
        yield from _quantiles(study, stages.of_study(study, "table_quantiles"))
        table = _usual(
            description.SiteTable,
            description.TableCells,
            description.TableTotals,
            description.Contrasts,
        )
        yield stages.of_study(study, "table"), table
    yield stages.of_study(study, "oddities"), _usual(description.BandVotes, description.Compare)
    if study.external:
        yield stages.of_study(study, "scaling"), _usual(preparation.SetScaling)
        yield from _testing(study, *study.models)
        return
    yield from _quantiles(study, stages.of_study(study, "quantiles"))
    scaling = _usual(
        preparation.TermPatientCounts,
        preparation.References,
        preparation.Sums,
        preparation.Squares,
        preparation.SetScaling,
    )
    if study.encoding.is_built.any():
        scaling[preparation.Sums] = 2
    yield stages.of_study(study, "scaling"), scaling
    for model in study.models:
        yield from _training(study, model)
        yield from _testing(study, model)


def _private_questions(study: Study) -> Questions:
    yield stages.of_study(study, "private_census"), _usual(private.NoisyCounts, private.Sizes)
    if study.report.table_one:
        yield stages.of_study(study, "private_table"), _usual(private.NoisyTable)
    yield stages.of_study(study, "private_centring"), _usual(private.NoisyMoments, private.Settle)
    histogram = private.SharedHistogram if study.shares_noise else private.NoisyHistogram
    for model, settings in study.models.items():
        for stage in stages.training(study, model):
            yield stage, {_PRIVATE_TRAINING[settings.strategy]: stages.most_rounds(study, model)}
        for stage in stages.evaluation(study, model):
            yield stage, {testing.Score: len(stages.scored(study, stage)), histogram: 1}


def _quantiles(study: Study, stage: Stage) -> Questions:
    if stages.quantile_targets(study, stage):
        yield stage, _usual(preparation.ValueCounts, preparation.CountsBelowCuts)


def _training(study: Study, model: str) -> Questions:
    settings, rounds = study.models[model], stages.most_rounds(study, model)
    for stage in stages.screening(study, model):
        gram = {} if stage.replicates.start else _usual(training.Gram)
        yield stage, {**gram, training.Gradient: SCREENING_ROUNDS}
    if selection := stages.selection(study, model):
        vote = _usual(training.Vote) if settings.search == "site" else {}
        yield selection, vote | _usual(training.Selected)
    for stage in stages.training(study, model):
        if settings.strategy == "fedma":
            yield stage, {training.HiddenLayer: rounds, training.OutputLayer: rounds}
        elif settings.strategy == "newton":
            gram, errors = _usual(training.Gram), _usual(training.Hessian, training.Diagonal)
            if study.id:
                errors |= _usual(training.PatientGradients)
            if stage.replicates.start:
                gram, errors = {}, {}
            if stages.tunes_l1(study, model):
                yield replace(stage, kind="tuning"), {**gram, training.Gradient: TUNING_ROUNDS}
                gram = {}
            yield stage, {**gram, training.Gradient: rounds - 3, **errors}
        else:
            yield stage, {training.Update: rounds}
        if settings.balance != "none":
            yield replace(stage, kind="intercepts"), _usual(training.Shift)


def _testing(study: Study, model: str) -> Questions:
    overall = _usual(testing.Tally, testing.Pairs, testing.Calibrate)
    by_site = _usual(testing.Within, testing.SiteResults)
    for stage in stages.evaluation(study, model):
        score: dict[type[Request], int] = {testing.Score: len(stages.scored(study, stage)) or 1}
        cells = _usual(testing.SoundCounts, testing.Cells)
        curves = _usual(testing.RiskRanges, testing.RiskBins)
        yield stage, score | cells | overall | curves | by_site
    for stage in stages.gains(study, model):
        yield stage, by_site
    for stage in stages.subgroups(study, model):
        yield stage, overall
    if (stage := stages.learning(study, model)).replicates:
        yield stage, _usual(testing.Learning)


def _usual(*kinds: type[Request]) -> dict[type[Request], int]:
    return {kind: kind.times for kind in kinds}
