"""Table 1 as it is published: rounded, and with small counts withheld."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from fedcohort_core.arrays import Array
from fedcohort_core.disclosure import rounded
from fedcohort_core.results.results import (
    SiteComparison,
    TableCell,
    TableRow,
    counts_by_name,
    whole,
)
from fedcohort_core.study.dictionary import Category, label
from fedcohort_core.study.study import Study
from fedcohort_strategies.prepare import site_tests

if TYPE_CHECKING:
    from fedcohort_strategies.prepare.table_one import Description


def variables(study: Study) -> Iterator[tuple[int, slice | int]]:
    """Yield the index of each feature, and last the outcome's, with its place in the arrays.

    A category's place is the slice of its cells, and a number's is its index among the numbers.
    """
    level_counts = [
        len(feature.levels) if isinstance(feature, Category) else 0
        for feature in study.features.values()
    ]
    next_cell = 0
    next_number = 0
    for variable, levels in enumerate([*level_counts, len(study.outcome.groups)]):
        if levels:
            yield variable, slice(next_cell, next_cell + levels)
            next_cell += levels
        else:
            yield variable, next_number
            next_number += 1


class ShownColumns(NamedTuple):
    """Table 1's figures as they may be shown, with NaN for those that are withheld.

    The first column is of all sites together. levels: [column, cell]. missing: [column, feature].
    quartiles: [column, number, 3].
    """

    levels: Array
    missing: Array
    quartiles: Array


def assemble(study: Study, sites: list[str], shown: ShownColumns) -> dict[str, TableRow]:
    """Table 1's rows by feature, and last the outcome's, with no tests."""
    names = [*study.features, study.outcome.column]
    rows = {}
    for variable, place in variables(study):
        cells = [TableCell() for _ in shown.levels]
        for column, cell in enumerate(cells):
            if isinstance(place, slice):
                levels = shown.levels[column, place]
                cell.levels = counts_by_name(_level_names(study, variable), levels)
            else:
                quartiles = shown.quartiles[column, place]
                cell.quartiles = None if np.isnan(quartiles[0]) else quartiles.tolist()
            if variable < len(study.features):
                cell.missing = whole(shown.missing[column, variable])
        by_site = dict(zip(sites, cells[1:], strict=True))
        rows[names[variable]] = TableRow(all=cells[0], sites=by_site, test=SiteComparison())
    return rows


def table(study: Study, sites: list[str], description: Description) -> dict[str, TableRow]:
    """Table 1 from exact totals, with the tests of whether the sites differ."""
    rows = assemble(study, sites, _shown(study, description))
    for (variable, place), row in zip(variables(study), rows.values(), strict=True):
        if variable < len(study.features):
            row.all.absent_sites = len(sites) - int(description.holding[variable])
        row.test = site_tests.compare(description, variable, place)
    return rows


def _shown(study: Study, description: Description) -> ShownColumns:
    """Round the totals, and withhold the small ones. A zero at all sites exposes nobody."""
    min_cell = description.min_cell
    levels = rounded(description.levels, description.levels, min_cell)
    levels = np.where(description.occupied, levels, 0)
    missing = rounded(description.missing, description.missing, min_cell)
    has_few_missing = np.append(np.isnan(missing) & (description.missing > 0), False)
    for variable, place in variables(study):
        if isinstance(place, slice):
            counts = levels[place]
            # The patients less one count would leave the withheld ones, which are at least 1.
            if (counts > 0).sum() == 1 and (np.isnan(counts).any() or has_few_missing[variable]):
                levels[place] = np.where(counts > 0, np.nan, counts)
    missing = np.vstack([missing, description.site_missing])
    has_quartiles = description.bins.sum(axis=1, keepdims=True) >= 4 * min_cell
    quartiles = np.where(has_quartiles, description.quartiles, np.nan)
    return ShownColumns(
        levels=np.vstack([levels, description.site_levels]),
        missing=np.where(description.missing == 0, 0, missing),
        quartiles=np.concatenate([quartiles[None], description.site_quartiles]),
    )


def _level_names(study: Study, variable: int) -> list[str]:
    feature = [*study.features.values(), None][variable]
    levels = feature.levels if isinstance(feature, Category) else study.outcome.groups
    return [label(level) for level in levels]
