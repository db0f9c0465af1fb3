"""What one arm gains over another at each site, on the same test patients.

The variance of the difference in AUROC is that of DeLong, DeLong and Clarke-Pearson (1988).
"""

from dataclasses import dataclass, replace
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from fedcohort_core.arrays import Array, Arrays, unknown
from fedcohort_core.protocol.history import History
from fedcohort_core.protocol.method import Method
from fedcohort_core.protocol.request import Request
from fedcohort_core.results.results import Results, StewardResults
from fedcohort_core.site import ranks
from fedcohort_core.site.site import Site
from fedcohort_strategies.outcomes.classes import by_site, metrics, publishing
from fedcohort_strategies.outcomes.classes.metrics import GAINS
from fedcohort_strategies.outcomes.classes.problems import OneVsRestScores, Splits
from fedcohort_strategies.outcomes.classes.requests import SiteResults, Within
from fedcohort_strategies.outcomes.classes.scores import TestRows


class Step(IntEnum):
    """The exchanges that compare two arms, in order."""

    WITHIN = 0
    SITES = 1
    DONE = 2


@dataclass(frozen=True)
class Differences:
    """One arm's results less the other's, within sites and at each.

    within: [value or error, gain]. sites: [value or error, site, gain].
    """

    step: int = Step.WITHIN
    within: Array = unknown()
    sites: Array = unknown()


class Gain(Method[Differences]):
    """Compares two arms: federated minus local, or personalised minus federated."""

    kind = "gain"
    activity = "Comparing the arms of {model}"
    requests = Within, SiteResults

    def start(self, history: History) -> Differences:
        return Differences()

    def ask(self, state: Differences) -> Request | None:
        every_gain = np.ones(len(GAINS), dtype=bool)
        if state.step == Step.WITHIN:
            return Within(stage=self.stage.name, allowed=every_gain)
        if state.step == Step.SITES:
            return SiteResults(stage=self.stage.name, allowed=every_gain)
        return None

    def tell(self, state: Differences, answer: Arrays) -> Differences:
        if state.step == Step.WITHIN:
            return replace(state, step=Step.SITES, within=by_site.within(answer))
        return replace(state, step=Step.DONE, sites=by_site.sites(answer))

    def answer(self, request: Request, site: Site) -> Arrays:
        assert isinstance(request, Within | SiteResults)
        return by_site.answer(
            request, site, TestRows.of(site, self.stage), GAINS, self.at_site(site)
        )

    def publish(self, state: Differences, history: History, results: Results) -> None:
        gains = publishing.by_site(GAINS, state.within, state.sites, history.sites)
        setattr(results.model(self.stage.model), self._key, gains)

    def keep_at_site(self, site: Site, results: StewardResults) -> None:
        results.models[self.stage.model][self._key] = metrics.estimates(GAINS, self.at_site(site))

    @property
    def _key(self) -> str:
        """Its key in a model's results."""
        return "gain" if self.stage.arm == "local" else "personal_gain"

    def at_site(self, site: Site) -> Array:
        """The gains at this site with nothing withheld, as [value or error, gain]."""
        return site.cached("gain", self.stage, lambda: self._summary(site))

    def _summary(self, site: Site) -> Array:
        this_arm = TestRows.of(site, self.stage)
        federated = TestRows(site, replace(self.stage, arm="federated"))
        if self.stage.arm == "local":
            tallies = differences(after=federated.splits, before=this_arm.splits)
        else:
            tallies = differences(after=this_arm.splits, before=federated.splits)
        splits = len(this_arm.splits)
        return metrics.summarise(self.study, GAINS, tallies, this_arm.rows_a_patient, splits)


def differences(after: Splits, before: Splits) -> Arrays:
    """The changes in AUROC and log-loss between two arms, with their variances, each [output].

    The splits are weighted as in either arm's own metrics.
    """
    areas = []
    losses = []
    for later, earlier in zip(after.by_output, before.by_output, strict=True):
        pairs = list(zip(later, earlier, strict=True))
        areas.append(_weighted([_area_gained(*pair) for pair in pairs]))
        losses.append(_weighted([_loss_gained(*pair) for pair in pairs]))
    area, area_variance = np.transpose(areas)
    loss, loss_variance = np.transpose(losses)
    return {
        "positives": after.tallies["positives"],
        "auroc": area,
        "auroc_variance": area_variance,
        "log_loss": loss,
        "log_loss_variance": loss_variance,
    }


class _SplitGain(NamedTuple):
    """The change in one metric on one split, and that split's weight in the mean."""

    weight: float
    difference: float
    variance: float


_UNDEFINED = _SplitGain(weight=0, difference=0, variance=0)


def _weighted(splits: list[_SplitGain]) -> Array:
    """The weighted means of the splits' differences and of their variances."""
    weights, changes, variances = np.transpose(splits)
    if not weights.any():
        return np.full(2, np.nan)
    return np.asarray(np.average([changes, variances], axis=1, weights=weights))


def _area_gained(after: OneVsRestScores, before: OneVsRestScores) -> _SplitGain:
    if not 0 < after.truth.sum() < len(after.truth):
        return _UNDEFINED
    positives_after, negatives_after = ranks.placements(after.scores, after.truth)
    positives_before, negatives_before = ranks.placements(before.scores, before.truth)
    positive_changes = positives_after - positives_before
    negative_changes = negatives_after - negatives_before
    return _SplitGain(
        weight=len(positive_changes) * len(negative_changes),
        difference=positive_changes.mean(),
        variance=_variance_of_mean(positive_changes) + _variance_of_mean(negative_changes),
    )


def _loss_gained(after: OneVsRestScores, before: OneVsRestScores) -> _SplitGain:
    changes = after.loss - before.loss
    if not len(changes):
        return _UNDEFINED
    return _SplitGain(
        weight=len(changes), difference=changes.mean(), variance=_variance_of_mean(changes)
    )


def _variance_of_mean(differences: Array) -> float:
    """A single difference has no spread, so its square stands in, which errs on the large side."""
    if len(differences) == 1:
        return float(differences[0] ** 2)
    return float(differences.var(ddof=1) / len(differences))
