"""Table 1's tests of whether the sites differ, and when they may be made.

An exact statistic is one more equation in the sites' counts, and usually enough to solve for them.
So it is asked for only if no count behind it is withheld. For any other category, the p-value is
bounded from the counts that the table shows, which tells nothing more than they do.
"""

from decimal import ROUND_CEILING, ROUND_FLOOR, Context
from typing import TYPE_CHECKING

import numpy as np

from fedcohort_core.arrays import Array
from fedcohort_core.disclosure import MARGIN
from fedcohort_core.results.results import SiteComparison

if TYPE_CHECKING:
    from fedcohort_strategies.prepare.table_one import Description

_SMALLEST_P = 1e-10
# With fewer bins a number is as good as a category, and its statistic gives away their counts.
_FEWEST_BINS = 4
# How far a count that is rounded to the nearest 5 can be from the true one.
_ROUNDING = 2


def may_be_exact(description: Description, variable: int, place: slice | int) -> bool:
    """Whether a variable's statistic would solve for nothing that Table 1 withholds."""
    if isinstance(place, int):
        showing = np.isfinite(description.site_quartiles[:, place, 0]).sum()
        bins = np.count_nonzero(description.bins[place])
        return bool(showing >= description.holding[variable] and bins >= _FEWEST_BINS)
    counts = description.site_levels[:, place][:, description.occupied[place]]
    # Exact levels would leave a site's missing values as the rest of its patients.
    if variable < len(description.missing) and description.missing[variable]:
        counts = np.column_stack([counts, description.site_missing[:, variable]])
    return bool(np.isfinite(counts).all())


def compare(description: Description, variable: int, place: slice | int) -> SiteComparison:
    """The test of one variable, with its p-value adjusted by Bonferroni's rule."""
    freedom = int(description.freedom[variable])
    if freedom <= 0:
        return SiteComparison()
    tests = int((description.freedom > 0).sum())
    name = "chi-square" if isinstance(place, slice) else "Kruskal-Wallis"
    if may_be_exact(description, variable, place):
        statistic = description.statistic[variable]
        p_value = max(_upper_tail(freedom, statistic), _SMALLEST_P)
        return SiteComparison(
            name=name,
            statistic=float(f"{statistic:.3g}"),
            df=freedom,
            p=float(f"{p_value:.2g}"),
            p_adjusted=float(f"{min(p_value * tests, 1):.2g}"),
        )
    if isinstance(place, int):
        return SiteComparison(name=name, p_adjusted_between=(0, 1))
    least_p, most_p = p_value_bounds(*_count_bounds(description, variable, place))
    low = Context(2, ROUND_FLOOR).create_decimal(min(least_p * tests, 1))
    high = Context(2, ROUND_CEILING).create_decimal(min(max(most_p, _SMALLEST_P) * tests, 1))
    bounds = (float(low) if least_p > _SMALLEST_P else 0.0), float(high)
    return SiteComparison(name=name, p_adjusted_between=bounds)


def p_value_bounds(least: Array, most: Array) -> tuple[float, float]:
    """Bound the p-value of Pearson's test, over all tables between these two, [site, level].

    The statistic is the sum of n (p - q)^2 / q over the cells, for a site's patients n, the level's
    share p at that site, and its share q at all sites. Each factor is bounded by itself.
    """
    least_share, most_share = _share_bounds(least, most)
    least_pooled, most_pooled = _share_bounds(least.sum(axis=0), most.sum(axis=0))
    nearest = np.maximum(least_share - most_pooled, least_pooled - most_share).clip(min=0)
    furthest = np.maximum(most_share - least_pooled, most_pooled - least_share)
    least_patients = least.sum(axis=1)
    least_statistic = least_patients @ (nearest**2 / most_pooled).sum(axis=1)
    sites, levels = least.shape
    most_p = _upper_tail((sites - 1) * (levels - 1), least_statistic)
    # A site that may have no patient here may add no degree of freedom.
    least_freedom = (np.count_nonzero(least_patients) - 1) * (levels - 1)
    if least_freedom <= 0 or not least_pooled.all():
        return 0.0, most_p
    most_statistic = most.sum(axis=1) @ (furthest**2 / least_pooled).sum(axis=1)
    return _upper_tail(least_freedom, most_statistic), most_p


def _share_bounds(least: Array, most: Array) -> tuple[Array, Array]:
    """The least and the most that each count can be as a share of those along the last axis."""
    least_of_others = least.sum(axis=-1, keepdims=True) - least
    most_of_others = most.sum(axis=-1, keepdims=True) - most
    return least / (least + most_of_others).clip(min=1), most / (most + least_of_others).clip(min=1)


def _count_bounds(description: Description, variable: int, place: slice) -> tuple[Array, Array]:
    """What a reader can tell of each site's count of each common level, as [site, level]."""
    shown = description.site_levels[:, place][:, description.common[place]]
    largest_withheld = description.min_cell + MARGIN - 1
    most_if_withheld = np.full((len(shown), 1), largest_withheld)
    if variable == len(description.missing):
        # One small class withholds all classes of the outcome, however large the others are.
        patients = np.nan_to_num(description.site_patients, nan=largest_withheld)
        most_if_withheld = patients[:, None] + _ROUNDING
    is_withheld = np.isnan(shown)
    least = np.where(is_withheld, 0, shown - _ROUNDING)
    return least, np.where(is_withheld, most_if_withheld, shown + _ROUNDING)


def _upper_tail(freedom: int, statistic: float) -> float:
    # Imported here because `check` has no use for SciPy.
    from scipy import special

    return float(special.chdtrc(freedom, statistic))
