"""Table 1: each site's patients by their first rows, and whether the sites differ.

Both tests are sums over sites once the federation's shares and ranks are known, so no exact count
of a site is needed. Pearson's chi-square, without continuity correction, leaves out levels that
are rare in the whole federation. Kruskal and Wallis's test ranks values by up to 64
`shared_bins`. No rare level and no smaller bin is counted.
"""

from dataclasses import dataclass, replace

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
from fedcohort_strategies.prepare import table_results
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


@dataclass(frozen=True)
class Description:
    """A variable is a feature or, last, the outcome. A cell is one level of one variable.

    occupied, common: [cell], whether any patient has it, and whether `min_cell` do.
    quartiles: [number, 3]. cuts: [number, bin - 1].
    site_*: [site, ...] as disclosed. The rest are totals:
    levels: [cell], 0 unless common.
    missing, holding (sites with any value): [feature]. bins: [number, bin].
    statistic, freedom: [variable].
    """

    min_cell: int
    quartiles: Array
    step: int = 0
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
        if state.step == 0:
            return SiteTable(stage=stage)
        if state.step == 1:
            return TableCells(stage=stage, min_cell=state.min_cell, grid=self._grid(state))
        if state.step == 2:
            return TableTotals(stage=stage, common=state.common, cuts=state.cuts)
        if state.step == 3:
            shares, ranks = self._shares(state), _centred_ranks(state)
            return Contrasts(stage=stage, shares=shares, cuts=state.cuts, ranks=ranks)
        return None

    def tell(self, state: Description, answer: Arrays) -> Description:
        state = replace(state, step=state.step + 1)
        if "halves" in answer:
            is_cut = shared_bins.cuts(answer["halves"] > 0)
            cuts = np.sort(np.where(is_cut, self._grid(state), np.inf))
            occupied, common = answer["occupied"] > 0, answer["common"] > 0
            return replace(state, occupied=occupied, common=common, cuts=cuts)
        if "statistic" not in answer:
            prefix = "site_" if "quartiles" in answer else ""
            found: dict[str, Array] = {prefix + name: array for name, array in answer.items()}
            return replace(state, **found)  # type: ignore[arg-type]
        statistic, freedom = answer["statistic"].copy(), answer["sites"] - 1
        shares, ranks = self._shares(state), _centred_ranks(state)
        for index, at in variables(self.study):
            if isinstance(at, slice):
                freedom[index] *= np.count_nonzero(shares[at]) - 1
            elif spread := state.bins[at] @ ranks[at] ** 2:
                statistic[index] *= (state.bins[at].sum() - 1) / spread
            else:
                freedom[index] = 0
        return replace(state, statistic=statistic, freedom=freedom)

    def answer(self, request: Request, site: Site) -> Arrays:
        if isinstance(request, SiteTable):
            return self._column(site.rows.first, len(site.rows))
        patients = described_patients(site)
        assert isinstance(request, TableCells | TableTotals | Contrasts)
        cuts = request.grid if isinstance(request, TableCells) else request.cuts
        levels, bins = [], []
        for index, at in variables(self.study):
            seen = _seen(patients, index)
            if isinstance(at, slice):
                levels.append(np.bincount(seen.astype(int), minlength=at.stop - at.start))
            else:
                below = np.sort(seen).searchsorted(cuts[at], side="right")
                bins.append(np.diff([0, *below, len(seen)]))
        if isinstance(request, TableCells):
            blinding = site.blinding(*request.exchange)
            halves = shared_bins.sums_in_halves(np.reshape(bins, (-1, TABLE_BINS)))
            return {
                "occupied": blinding.at_least(np.concatenate(levels), 1),
                "common": blinding.at_least(np.concatenate(levels), request.min_cell),
                "halves": blinding.at_least(halves, request.min_cell),
            }
        if isinstance(request, Contrasts):
            return self._contrasts(request, np.concatenate(levels), bins)
        missing = np.isnan(patients.values).sum(axis=0)
        return {
            "levels": np.concatenate(levels) * request.common,
            "missing": missing,
            "holding": ~np.isnan(site.rows.values).all(axis=0),
            "bins": np.reshape(bins, (-1, TABLE_BINS)),
        }

    def publish(self, state: Description, history: History, results: Results) -> None:
        results.table_one = table_results.table(self.study, history.sites, state)
        for site, patients in zip(history.sites, state.site_patients, strict=True):
            results.sites[site].patients = whole(patients)

    def _column(self, patients: Rows, rows: int) -> Arrays:
        levels, quartiles, holders = [], [], []
        for index, at in variables(self.study):
            seen = _seen(patients, index)
            if isinstance(at, slice):
                levels.append(np.bincount(seen.astype(int), minlength=at.stop - at.start))
            else:
                quartiles.append(_quartiles(seen))
                holders.append(len(seen) // 4)
        # Withheld results already tell that a class is small, so no class's count may add to that.
        support = [*levels[:-1], np.full_like(levels[-1], levels[-1].min())]
        missing = np.isnan(patients.values).sum(axis=0)
        size = rows if rows == len(patients) else round(len(patients) / 5) * 5
        return (
            resting_on(np.concatenate(support), levels=np.concatenate(levels))
            | resting_on(np.reshape(holders, (-1, 1)), quartiles=np.reshape(quartiles, (-1, 3)))
            | resting_on(missing, missing=missing)
            | resting_on(len(patients), patients=np.array(size))
        )

    def _contrasts(self, request: Contrasts, levels: Array, bins: list[Array]) -> Arrays:
        statistic, rows = np.zeros((2, len(self.study.features) + 1))
        for index, at in variables(self.study):
            if isinstance(at, slice):
                common = request.shares[at] > 0
                observed = levels[at][common]
                rows[index] = observed.sum()
                if rows[index]:
                    expected = request.shares[at][common] * rows[index]
                    statistic[index] = ((observed - expected) ** 2 / expected).sum()
            else:
                rows[index] = bins[at].sum()
                statistic[index] = (bins[at] @ request.ranks[at]) ** 2 / max(rows[index], 1)
        return {"statistic": statistic, "sites": rows > 0}

    def _grid(self, state: Description) -> Array:
        """[number, cell - 1]: even between the quartiles, and ever wider beyond them."""
        numbers = [f for f in self.study.features.values() if isinstance(f, Number)]
        quarter, grid = TABLE_BINS // 4, []
        for feature, (first, median, third) in zip(numbers, state.quartiles, strict=True):
            # Where most values are equal, only the declared range says how far the others go.
            reach = 8 * (third - first) or feature.range[1] - feature.range[0]
            tail = reach * np.geomspace(1e-2 if third > first else 1e-4, 1, quarter - 1)
            lower = np.linspace(first, median, quarter, endpoint=False)
            upper = np.linspace(median, third, quarter + 1)
            grid.append(np.concatenate([first - tail[::-1], lower, upper, third + tail]))
        return np.reshape(grid, (-1, TABLE_BINS - 1))

    def _shares(self, state: Description) -> Array:
        shares = state.levels.copy()
        for _, at in variables(self.study):
            if isinstance(at, slice):
                shares[at] /= max(shares[at].sum(), 1)
        return np.asarray(shares)


def _centred_ranks(state: Description) -> Array:
    """[number, bin]"""
    return midranks(state.bins) - 0.5


def values_of(rows: Rows, variable: int) -> Array:
    return rows.values[:, variable] if variable < rows.values.shape[1] else rows.outcome


def _seen(rows: Rows, variable: int) -> Array:
    values = values_of(rows, variable)
    return np.asarray(values[~np.isnan(values)])


def _quartiles(values: Array) -> Array:
    """To a hundredth of their spread or better, so that no long value leaves whole."""
    if not len(values):
        return np.full(3, np.nan)
    found = np.percentile(values, [25, 50, 75])
    scale = found[2] - found[0] or abs(found[1]) or 1
    return np.array([round(float(q), 2 - int(np.floor(np.log10(scale)))) for q in found])
