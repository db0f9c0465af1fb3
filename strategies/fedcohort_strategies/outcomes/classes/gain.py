"""What one arm gains over another at each site, on the same test patients.

The variance of the difference in AUROC is that of DeLong, DeLong and Clarke-Pearson (1988).
"""

from dataclasses import dataclass, replace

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


@dataclass(frozen=True)
class Differences:
    """within: [value or error, gain]. sites: [value or error, site, gain]."""

    step: int = 0
    within: Array = unknown()
    sites: Array = unknown()


class Gain(Method[Differences]):
    """Federated minus local, or personalised minus federated."""

    kind = "gain"
    activity = "Comparing the arms of {model}"
    requests = Within, SiteResults

    def start(self, history: History) -> Differences:
        return Differences()

    def ask(self, state: Differences) -> Request | None:
        every = {"stage": self.stage.name, "allowed": np.ones(len(GAINS), dtype=bool)}
        return (Within.model_validate(every), SiteResults.model_validate(every), None)[state.step]

    def tell(self, state: Differences, answer: Arrays) -> Differences:
        if state.step:
            return replace(state, step=2, sites=by_site.sites(answer))
        return replace(state, step=1, within=by_site.within(answer))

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
        """[value or error, gain] at this site, with nothing withheld."""
        return site.cached("gain", self.stage, lambda: self._summary(site))

    def _summary(self, site: Site) -> Array:
        other = TestRows.of(site, self.stage)
        shared = TestRows(site, replace(self.stage, arm="federated"))
        after, before = (shared, other) if self.stage.arm == "local" else (other, shared)
        tallies, splits = differences(after.splits, before.splits), len(after.splits)
        return metrics.summarise(self.study, GAINS, tallies, other.rows_a_patient, splits)


def differences(after: Splits, before: Splits) -> Arrays:
    """Each [output]. The splits are weighted as in either arm's own metrics."""
    areas, losses = [], []
    for later, earlier in zip(after.by_output, before.by_output, strict=True):
        pairs = list(zip(later, earlier, strict=True))
        areas.append(_weighted([_area_gained(*pair) for pair in pairs]))
        losses.append(_weighted([_loss_gained(*pair) for pair in pairs]))
    (area, area_variance), (loss, loss_variance) = np.transpose(areas), np.transpose(losses)
    return {
        "positives": after.tallies["positives"],
        "auroc": area,
        "auroc_variance": area_variance,
        "log_loss": loss,
        "log_loss_variance": loss_variance,
    }


type _Split = tuple[float, float, float]
"""One split's weight, difference and variance."""


def _weighted(splits: list[_Split]) -> Array:
    weights, *columns = np.transpose(splits)
    return np.average(columns, axis=1, weights=weights) if weights.any() else np.full(2, np.nan)


def _area_gained(after: OneVsRestScores, before: OneVsRestScores) -> _Split:
    if not 0 < after.truth.sum() < len(after.truth):
        return 0, 0, 0
    placed = (ranks.placements(problem.scores, problem.truth) for problem in (after, before))
    positives, negatives = (a - b for a, b in zip(*placed, strict=True))
    variance = _variance_of_mean(positives) + _variance_of_mean(negatives)
    return len(positives) * len(negatives), positives.mean(), variance


def _loss_gained(after: OneVsRestScores, before: OneVsRestScores) -> _Split:
    loss = after.loss - before.loss
    return (len(loss), loss.mean(), _variance_of_mean(loss)) if len(loss) else (0, 0, 0)


def _variance_of_mean(differences: Array) -> float:
    """A single difference has no spread, so its square stands in, which errs on the large side."""
    if len(differences) == 1:
        return float(differences[0] ** 2)
    return float(differences.var(ddof=1) / len(differences))
