"""Table 1 as it is published: rounded, with small counts withheld and p-values adjusted."""

from typing import Any

import numpy as np
from scipy import special

from fedcohort_core.arrays import Array
from fedcohort_core.disclosure import rounded
from fedcohort_core.study.dictionary import Category, label
from fedcohort_core.study.study import Study
from fedcohort_server.results import whole
from fedcohort_strategies.prepare.table_one import Description, variables

# More digits than this would let the statistic be solved for a withheld count.
_SMALLEST_P = 1e-10


def table(study: Study, sites: list[str], found: Description) -> dict[str, Any]:
    """By feature, then the outcome: "all", "sites" and "test"."""
    names, features = [*study.features, study.outcome.column], list(study.features.values())
    rows = {}
    for index, at in variables(study):
        own: list[dict[str, Any]]
        if isinstance(at, slice):
            levels = rounded(found.levels[at], found.levels[at], found.min_cell)
            counts = [np.where(found.occupied[at], levels, 0), *found.site_levels[:, at]]
            labels = level_names(study, index)
            own = [{"levels": dict(zip(labels, map(whole, c), strict=True))} for c in counts]
        else:
            enough = found.bins[at].sum() >= 4 * found.min_cell
            overall = np.where(enough, found.quartiles[at], np.nan)
            quartiles = [overall, *found.site_quartiles[:, at]]
            own = [{"quartiles": None if np.isnan(q[0]) else q.tolist()} for q in quartiles]
        rows[names[index]] = row = {"all": own[0], "sites": dict(zip(sites, own[1:], strict=True))}
        if index < len(features):
            total = _totals(found.missing[index], found.min_cell)
            for cell, missing in zip(own, [total, *found.site_missing[:, index]], strict=True):
                cell["missing"] = whole(float(missing)) if total else 0
            row["all"]["absent_sites"] = len(sites) - int(found.holding[index])
        row["test"] = _test(
            found, index, "chi-square" if isinstance(at, slice) else "Kruskal-Wallis"
        )
    return rows


def level_names(study: Study, variable: int) -> list[str]:
    feature = [*study.features.values(), None][variable]
    return list(
        map(label, feature.levels if isinstance(feature, Category) else study.outcome.groups)
    )


def _totals(counts: Array, min_cell: int) -> Array:
    """A zero in the whole federation exposes nobody."""
    return np.where(counts == 0, 0, rounded(counts, counts, min_cell))


def _test(found: Description, index: int, name: str) -> dict[str, Any]:
    statistic, freedom = found.statistic[index], int(found.freedom[index])
    if freedom <= 0:
        return {}
    p = max(float(special.chdtrc(freedom, statistic)), _SMALLEST_P)
    adjusted = min(p * int((found.freedom > 0).sum()), 1)
    return {
        "name": name,
        "statistic": float(f"{statistic:.3g}"),
        "df": freedom,
        "p": float(f"{p:.2g}"),
        "p_adjusted": float(f"{adjusted:.2g}"),
    }
