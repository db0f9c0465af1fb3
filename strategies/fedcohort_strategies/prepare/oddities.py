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
# A band is half an octave of spread, or a twentieth of the patients. Far is so many bands.
_MISSING_BANDS, _FAR = 20, (3, 7)
_SIGNS = {
    (0, 1): ("larger", "Check the unit, and any code for a missing value."),
    (0, -1): ("smaller", "Check the unit."),
    (1, 1): ("larger", "Check the export."),
    (1, -1): ("smaller", "Check that no code for a missing value is read as a value."),
}


@dataclass(frozen=True)
class Votes:
    """sites: [kind, feature, band]"""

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
        own = site.cached("description", self.stage, lambda: _bands(site))[..., None] == np.arange(
            BANDS
        )
        if isinstance(request, Compare):
            site.memory["oddities"] = {"side": (_sides(request.sites) * own).sum(axis=-1)}
            return {}
        return {"sites": own * 1.0}

    def publish(self, state: Votes, history: History, results: Results) -> None:
        results.odd_features = at_some_site(self.study, state)

    def keep_at_site(self, site: Site, results: StewardResults) -> None:
        results.oddities = at_this_site(site)


def at_some_site(study: Study, votes: Votes) -> dict[str, list[str]]:
    """By kind, the features in which some site is odd."""
    odd = np.asarray((_sides(votes.sites) * votes.sites).any(axis=-1))
    names = np.array(list(study.features), dtype=object)
    return {kind: names[own].tolist() for kind, own in zip(KINDS, odd, strict=True)}


def at_this_site(site: Site) -> list[str]:
    """A sentence for each, for the steward."""
    names, sides = np.array(list(site.study.features), object), site.memory["oddities"]["side"]
    return [
        f"The {KINDS[kind]} of {', '.join(odd)} is far {size} here than at most "
        f"other sites. {advice}"
        for (kind, side), (size, advice) in _SIGNS.items()
        if (odd := [f'"{name}"' for name in names[sides[kind] == side]])
    ]


def _bands(site: Site) -> Array:
    """[kind, feature]; -1 where the site has too few patients to vote."""
    values, fewest = site.rows.first.values, 2 * site.min_cell
    bands = np.full((len(KINDS), values.shape[1]), -1)
    for at, feature in enumerate(site.study.features.values()):
        seen = (column := values[:, at].copy())[~np.isnan(column)]
        if len(column) >= fewest:
            bands[1, at] = round((1 - len(seen) / len(column)) * _MISSING_BANDS)
        if isinstance(feature, Number) and len(seen) >= fewest and np.ptp(feature.range):
            spread = np.abs(seen - seen.mean()).mean() / np.ptp(feature.range)
            bands[0, at] = max(BANDS - 1 + round(2 * np.log2(max(spread, 1e-30))), 0)
    return bands


def _sides(sites: Array) -> Array:
    """[kind, feature, band]: 1 if most others are far below a site in that band, -1 if above."""
    gap = np.arange(BANDS) - np.arange(BANDS)[:, None]
    far, others = np.reshape(_FAR, (-1, 1, 1)), sites.sum(axis=-1, keepdims=True) - 1.0
    below, above = (sites @ (side * gap >= far).astype(float) for side in (1, -1))
    # Having less missing is seldom a fault, so it counts only against all the others.
    above[1] *= above[1] >= others[1]
    return np.asarray((below > others / 2).astype(int) - (above > others / 2))
