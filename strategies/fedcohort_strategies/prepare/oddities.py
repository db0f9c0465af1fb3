"""Finding a site whose feature is unlike the others', as in a wrong unit or a broken export.

Each site votes for the band of each feature's spread and of its missing share. With the total, a
site can tell whether most others are far from it. A pooled spread would not do: one site in the
wrong unit moves it so far that all sites look odd.
"""

from dataclasses import dataclass

import numpy as np

from fedcohort_core.arrays import Array, Arrays, unknown
from fedcohort_core.protocol.history import History
from fedcohort_core.protocol.method import Method
from fedcohort_core.protocol.request import Request
from fedcohort_core.results.results import Results, StewardResults
from fedcohort_core.site.site import Site
from fedcohort_core.study.dictionary import Number
from fedcohort_core.study.study import Study
from fedcohort_strategies.prepare.requests.description import BANDS, BandVotes, Compare

KINDS = "spread", "missing share"
_SPREAD = 0
_MISSING = 1
# A band is half an octave of spread, or a twentieth of the patients.
_MISSING_BANDS = 20
# For each of the KINDS, a site is far from another if they are so many bands apart.
_FAR = 3, 7
_LARGER = 1
_SMALLER = -1
_ADVICE = {
    (_SPREAD, _LARGER): "Check the unit, and any code for a missing value.",
    (_SPREAD, _SMALLER): "Check the unit.",
    (_MISSING, _LARGER): "Check the export.",
    (_MISSING, _SMALLER): "Check that no code for a missing value is read as a value.",
}


@dataclass(frozen=True)
class Votes:
    """The number of sites that voted for each band.

    sites: [kind, feature, band]. told: whether the sites have been sent that total.
    """

    sites: Array = unknown()
    told: bool = False


class SiteOutlierCheck(Method[Votes]):
    """Tells each steward, and nobody else, which of their features is unlike other sites'."""

    kind = "oddities"
    activity = "Comparing the sites"
    requests = BandVotes, Compare

    def start(self, history: History) -> Votes:
        return Votes()

    def ask(self, state: Votes) -> Request | None:
        if not state.sites.size:
            return BandVotes(stage=self.stage.name)
        sites = state.sites.astype(np.uint16)
        return None if state.told else Compare(stage=self.stage.name, sites=sites)

    def tell(self, state: Votes, answer: Arrays) -> Votes:
        return Votes(answer["sites"]) if answer else Votes(state.sites, told=True)

    def answer(self, request: Request, site: Site) -> Arrays:
        bands = site.cached("description", self.stage, lambda: _bands(site))
        site_votes = bands[..., None] == np.arange(BANDS)
        if isinstance(request, Compare):
            site.memory["oddities"] = {"side": (_sides(request.sites) * site_votes).sum(axis=-1)}
            return {}
        return {"sites": site_votes.astype(float)}

    def publish(self, state: Votes, history: History, results: Results) -> None:
        results.odd_features = at_some_site(self.study, state)

    def keep_at_site(self, site: Site, results: StewardResults) -> None:
        results.oddities = at_this_site(site)


def at_some_site(study: Study, votes: Votes) -> dict[str, list[str]]:
    """List the features in which some site is odd, under the kind of oddity."""
    odd_by_kind = np.asarray((_sides(votes.sites) * votes.sites).any(axis=-1))
    names = np.array(list(study.features), dtype=object)
    return {kind: names[is_odd].tolist() for kind, is_odd in zip(KINDS, odd_by_kind, strict=True)}


def at_this_site(site: Site) -> list[str]:
    """Tell the steward how this site's features are odd, in a sentence for each way."""
    names = np.array(list(site.study.features), object)
    sides = site.memory["oddities"]["side"]
    sentences = []
    for (kind, side), advice in _ADVICE.items():
        if odd_features := [f'"{name}"' for name in names[sides[kind] == side]]:
            size = "larger" if side == _LARGER else "smaller"
            sentences.append(
                f"The {KINDS[kind]} of {', '.join(odd_features)} is far {size} here than at most "
                f"other sites. {advice}"
            )
    return sentences


def _bands(site: Site) -> Array:
    """The bands that the site votes for, as [kind, feature]; -1 where its patients are too few."""
    values = site.rows.first.values
    fewest_patients = 2 * site.min_cell
    bands = np.full((len(KINDS), values.shape[1]), -1)
    for index, feature in enumerate(site.study.features.values()):
        column = values[:, index].copy()
        observed = column[~np.isnan(column)]
        if len(column) >= fewest_patients:
            missing_share = 1 - len(observed) / len(column)
            bands[_MISSING, index] = round(missing_share * _MISSING_BANDS)
        has_enough = len(observed) >= fewest_patients
        if isinstance(feature, Number) and has_enough and np.ptp(feature.range):
            mean_deviation = np.abs(observed - observed.mean()).mean()
            spread = mean_deviation / np.ptp(feature.range)
            half_octaves = round(2 * np.log2(max(spread, 1e-30)))
            bands[_SPREAD, index] = max(BANDS - 1 + half_octaves, 0)
    return bands


def _sides(votes: Array) -> Array:
    """Whether a site in each band is far `_LARGER` or `_SMALLER` than most others, or else 0.

    The votes and the result are [kind, feature, band].
    """
    gap = np.arange(BANDS) - np.arange(BANDS)[:, None]
    far = np.reshape(_FAR, (-1, 1, 1))
    other_sites = votes.sum(axis=-1, keepdims=True) - 1.0
    far_below = votes @ (gap >= far).astype(float)
    far_above = votes @ (-gap >= far).astype(float)
    # Having less missing is seldom a fault, so it counts only against all the others.
    far_above[_MISSING] *= far_above[_MISSING] >= other_sites[_MISSING]
    is_larger = far_below > other_sites / 2
    is_smaller = far_above > other_sites / 2
    return np.asarray(is_larger.astype(int) - is_smaller)
