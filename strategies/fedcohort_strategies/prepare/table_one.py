"""Table 1: each site's patients by their first rows, and whether the sites differ.

Both tests are sums over sites once the federation's shares and ranks are known, so no exact count
of a site is needed. Pearson's chi-square, without continuity correction, leaves out levels that
are rare in the whole federation. Kruskal and Wallis's test ranks values by up to 64
`shared_bins`. No rare level and no smaller bin is counted.
"""

from dataclasses import dataclass, replace
from enum import IntEnum

import numpy as np

from fedcohort_core.arrays import Array, Arrays, unknown
from fedcohort_core.disclosure import resting_on
from fedcohort_core.protocol.history import History
from fedcohort_core.protocol.method import Method
from fedcohort_core.protocol.request import Request
from fedcohort_core.results.results import Results, whole
from fedcohort_core.site import shared_bins
from fedcohort_core.site.ranks import midranks
from fedcohort_core.site.rows import Rows
from fedcohort_core.site.site import Site
from fedcohort_core.study.dictionary import Number
from fedcohort_strategies.prepare import site_tests, table_results
from fedcohort_strategies.prepare.coverage import described_patients
from fedcohort_strategies.prepare.quantiles import Quartiles
from fedcohort_strategies.prepare.requests.description import (
    TABLE_BINS,
    Contrasts,
    SiteTable,
    TableCells,
    TableTotals,
)
from fedcohort_strategies.prepare.table_results import variables


class Step(IntEnum):
    """The exchanges that make Table 1, in order."""

    SITE_TABLES = 0
    CELLS = 1
    TOTALS = 2
    CONTRASTS = 3


@dataclass(frozen=True)
class Description:
    """The figures of Table 1, as far as they have been gathered.

    A variable is a feature or, last, the outcome. A cell is one level of one variable.

    occupied, common: [cell], whether any patient has it, and whether `min_cell` do.
    quartiles: [number, 3]. cuts: [number, bin - 1].
    site_*: [site, ...] as disclosed. The rest are totals:
    levels: [cell], 0 unless common.
    missing, holding (sites with any value): [feature]. bins: [number, bin].
    statistic, freedom: [variable].
    """

    min_cell: int
    quartiles: Array
    step: int = Step.SITE_TABLES
    occupied: Array = unknown()
    common: Array = unknown()
    cuts: Array = unknown()
    site_patients: Array = unknown()
    site_levels: Array = unknown()
    site_missing: Array = unknown()
    site_quartiles: Array = unknown()
    levels: Array = unknown()
    missing: Array = unknown()
    holding: Array = unknown()
    bins: Array = unknown()
    statistic: Array = unknown()
    freedom: Array = unknown()


class TableOne(Method[Description]):
    """Describes the patients at each site and at all, and tests whether the sites differ."""

    kind = "table"
    activity = "Describing the patients"
    requests = SiteTable, TableCells, TableTotals, Contrasts

    def start(self, history: History) -> Description:
        return Description(history.min_cell, history.get(Quartiles).values)

    def ask(self, state: Description) -> Request | None:
        stage = self.stage.name
        match state.step:
            case Step.SITE_TABLES:
                return SiteTable(stage=stage)
            case Step.CELLS:
                return TableCells(stage=stage, min_cell=state.min_cell, grid=self._grid(state))
            case Step.TOTALS:
                return TableTotals(stage=stage, common=state.common, cuts=state.cuts)
            case Step.CONTRASTS:
                return self._contrasts_request(state)
        return None

    def tell(self, state: Description, answer: Arrays) -> Description:
        answered_step = state.step
        state = replace(state, step=answered_step + 1)
        match answered_step:
            case Step.SITE_TABLES:
                return replace(
                    state,
                    site_patients=answer["patients"],
                    site_levels=answer["levels"],
                    site_missing=answer["missing"],
                    site_quartiles=answer["quartiles"],
                )
            case Step.CELLS:
                is_cut = shared_bins.cuts(answer["halves"] > 0)
                cuts = np.sort(np.where(is_cut, self._grid(state), np.inf))
                return replace(
                    state, occupied=answer["occupied"] > 0, common=answer["common"] > 0, cuts=cuts
                )
            case Step.TOTALS:
                return replace(
                    state,
                    levels=answer["levels"],
                    missing=answer["missing"],
                    holding=answer["holding"],
                    bins=answer["bins"],
                )
        return self._with_tests(state, answer)

    def answer(self, request: Request, site: Site) -> Arrays:
        if isinstance(request, SiteTable):
            return self._site_column(site.rows.first, len(site.rows))
        patients = described_patients(site)
        if isinstance(request, TableCells):
            levels, bins = self._count(patients, request.grid)
            blinding = site.blinding(*request.exchange)
            halves = shared_bins.sums_in_halves(bins)
            return {
                "occupied": blinding.at_least(levels, 1),
                "common": blinding.at_least(levels, request.min_cell),
                "halves": blinding.at_least(halves, request.min_cell),
            }
        assert isinstance(request, TableTotals | Contrasts)
        levels, bins = self._count(patients, request.cuts)
        if isinstance(request, Contrasts):
            return self._contrasts(request, levels, bins)
        return {
            "levels": levels * request.common,
            "missing": np.isnan(patients.values).sum(axis=0),
            "holding": ~np.isnan(site.rows.values).all(axis=0),
            "bins": bins,
        }

    def publish(self, state: Description, history: History, results: Results) -> None:
        results.table_one = table_results.table(self.study, history.sites, state)
        for site, patients in zip(history.sites, state.site_patients, strict=True):
            results.sites[site].patients = whole(patients)

    def _contrasts_request(self, state: Description) -> Contrasts:
        """Ask for the statistics. A variable whose statistic must not be sent gets zeros."""
        shares = self._shares(state)
        ranks = _centred_ranks(state)
        for variable, place in variables(self.study):
            if not site_tests.may_be_exact(state, variable, place):
                asked = shares if isinstance(place, slice) else ranks
                asked[place] = 0
        return Contrasts(stage=self.stage.name, shares=shares, cuts=state.cuts, ranks=ranks)

    def _with_tests(self, state: Description, answer: Arrays) -> Description:
        """Finish Pearson's statistic for each category, and Kruskal and Wallis's (1952) H."""
        statistic = answer["statistic"].copy()
        freedom = answer["sites"] - 1
        ranks = _centred_ranks(state)
        for variable, place in variables(self.study):
            if isinstance(place, slice):
                common_levels = np.count_nonzero(state.common[place])
                freedom[variable] = (len(state.site_levels) - 1) * (common_levels - 1)
            elif total_sum_of_squares := state.bins[place] @ ranks[place] ** 2:
                patients = state.bins[place].sum()
                statistic[variable] *= (patients - 1) / total_sum_of_squares
            else:
                freedom[variable] = 0
        return replace(state, statistic=statistic, freedom=freedom)

    def _count(self, patients: Rows, cuts: Array) -> tuple[Array, Array]:
        """Count the patients of each level, [cell], and between the cuts, [number, bin]."""
        levels = []
        bins = []
        for variable, place in variables(self.study):
            values = _observed(patients, variable)
            if isinstance(place, slice):
                levels.append(_count_levels(values, place))
            else:
                below = np.sort(values).searchsorted(cuts[place], side="right")
                bins.append(np.diff([0, *below, len(values)]))
        return np.concatenate(levels), np.reshape(bins, (-1, TABLE_BINS))

    def _site_column(self, patients: Rows, rows: int) -> Arrays:
        levels = []
        quartiles = []
        quarter_sizes = []
        for variable, place in variables(self.study):
            values = _observed(patients, variable)
            if isinstance(place, slice):
                levels.append(_count_levels(values, place))
            else:
                quartiles.append(_quartiles(values))
                quarter_sizes.append(len(values) // 4)
        *feature_levels, classes = levels
        # Withheld results already tell that a class is small, so no class's count may add to that.
        behind_levels = np.concatenate([*feature_levels, np.full_like(classes, classes.min())])
        behind_quartiles = np.reshape(quarter_sizes, (-1, 1))
        missing = np.isnan(patients.values).sum(axis=0)
        size = rows if rows == len(patients) else round(len(patients) / 5) * 5
        return (
            resting_on(behind_levels, levels=np.concatenate(levels))
            | resting_on(behind_quartiles, quartiles=np.reshape(quartiles, (-1, 3)))
            | resting_on(missing, missing=missing)
            | resting_on(len(patients), patients=np.array(size))
        )

    def _contrasts(self, request: Contrasts, levels: Array, bins: Array) -> Arrays:
        """This site's term of each chi-square, and of the ranks' sum of squares between sites."""
        statistic = np.zeros(len(self.study.features) + 1)
        patients = np.zeros(len(statistic))
        for variable, place in variables(self.study):
            if isinstance(place, slice):
                is_common = request.shares[place] > 0
                observed = levels[place][is_common]
                patients[variable] = observed.sum()
                if patients[variable]:
                    expected = request.shares[place][is_common] * patients[variable]
                    statistic[variable] = ((observed - expected) ** 2 / expected).sum()
            else:
                patients[variable] = bins[place].sum()
                rank_sum = bins[place] @ request.ranks[place]
                # With all its digits, the total could be solved for each site's sum of ranks.
                statistic[variable] = round(rank_sum**2 / max(patients[variable], 1), 4)
        return {"statistic": statistic, "sites": patients > 0}

    def _grid(self, state: Description) -> Array:
        """The values at which a cut may fall: even between the quartiles, ever wider beyond.

        Returns [number, bin - 1].
        """
        features = self.study.features.values()
        numbers = [feature for feature in features if isinstance(feature, Number)]
        quarter = TABLE_BINS // 4
        grid = []
        for feature, (first, median, third) in zip(numbers, state.quartiles, strict=True):
            # Where most values are equal, only the declared range says how far the others go.
            reach = 8 * (third - first) or feature.range[1] - feature.range[0]
            tail = reach * np.geomspace(1e-2 if third > first else 1e-4, 1, quarter - 1)
            lower = np.linspace(first, median, quarter, endpoint=False)
            upper = np.linspace(median, third, quarter + 1)
            grid.append(np.concatenate([first - tail[::-1], lower, upper, third + tail]))
        return np.reshape(grid, (-1, TABLE_BINS - 1))

    def _shares(self, state: Description) -> Array:
        """Each level's share of its variable's patients at all sites, as [cell]."""
        shares = state.levels.copy()
        for _, place in variables(self.study):
            if isinstance(place, slice):
                shares[place] /= max(shares[place].sum(), 1)
        return np.asarray(shares)


def _centred_ranks(state: Description) -> Array:
    """Each bin's midrank as a share of the patients, less a half. Returns [number, bin]."""
    return midranks(state.bins) - 0.5


def values_of(rows: Rows, variable: int) -> Array:
    """Each row's value of a feature, or its class if the variable is the outcome."""
    return rows.values[:, variable] if variable < rows.values.shape[1] else rows.outcome


def _observed(rows: Rows, variable: int) -> Array:
    values = values_of(rows, variable)
    return np.asarray(values[~np.isnan(values)])


def _count_levels(values: Array, cells: slice) -> Array:
    return np.bincount(values.astype(int), minlength=cells.stop - cells.start)


def _quartiles(values: Array) -> Array:
    """The quartiles, to a hundredth of their spread or better, so no long value leaves whole."""
    if not len(values):
        return np.full(3, np.nan)
    first, median, third = np.percentile(values, [25, 50, 75])
    scale = third - first or abs(median) or 1
    decimals = 2 - int(np.floor(np.log10(scale)))
    return np.array([round(float(quartile), decimals) for quartile in (first, median, third)])
