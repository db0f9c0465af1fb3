"""Which terms enough patients hold, from blinded counts.

A term's sums are over its holders alone, and a repeat's less the saved model's are over its holders
among the test rows. So a replicate keeps a term only if each part of its rows that a difference
can single out has `min_cell` holders. The same goes for those who hold none of a category's terms,
and for those who hold a term and none of its products in an interaction.
"""

import numpy as np

from fedcohort_core.arrays import Array
from fedcohort_core.site import splits
from fedcohort_core.site.site import Site
from fedcohort_core.site.splits import FOLDS, TEST
from fedcohort_core.study.encoding import Encoding
from fedcohort_core.study.study import Study
from fedcohort_strategies.prepare.requests.preparation import count_parts

# The parts of a replicate's rows. The folds of its training rows follow, if any is left out.
TRAINING, TESTED, EVERYONE, FIRST_FOLD = range(4)


def fewest(study: Study, min_cell: int) -> Array:
    """The fewest holders that a term needs in each part of the rows, as [replicate, part].

    A site alone has a `min_cell` of 1.
    """
    holders = np.zeros((study.replicates, count_parts(study)))
    holders[:, TRAINING] = min_cell
    if min_cell > 1:
        holders[:, FIRST_FOLD:] = min_cell
        holders[splits.repeats(study), TESTED] = min_cell
        holders[splits.repeats(study), EVERYONE] = splits.fewest_to_split(study, min_cell)
    return holders


def holds(terms: Array) -> Array:
    """Flag the rows whose term is neither zero nor missing, as [row, term].

    That goes for numbers too: one that is zero for nearly everyone picks out the others.
    """
    return np.asarray((terms > 0) | (terms < 0))


def references(encoding: Encoding, terms: Array, common: Array) -> Array:
    """Flag the rows that have none of a group's common terms, or of a nested term's products.

    terms: [row, term]. common: [term] flags. Returns [row, each group and then each nested term].
    """
    columns = [(terms[:, group[common[group]]] == 0).all(axis=1) for group in encoding.groups]
    for term, products in encoding.nested:
        has_none = (terms[:, products[common[products]]] == 0).all(axis=1)
        columns.append(holds(terms[:, term]) & has_none)
    return np.column_stack(columns)


def count_patients(site: Site, replicate: int, flags: Array) -> Array:
    """Count the patients with each flag, in each part of a replicate's rows.

    flags: [patient, column], as 0 or 1. Returns [part, column].
    """
    role = np.zeros(site.rows.patients, dtype=np.uint8)
    role[site.rows.patient] = site.roles[replicate]
    parts = [role != TEST, role == TEST, np.ones(len(role), dtype=bool)]
    parts += [role == fold for fold in range(1, FOLDS + 1)]
    in_part: Array = np.array(parts[: count_parts(site.study)], flags.dtype)
    return np.asarray(in_part @ flags, dtype=float)


def merged(encoding: Encoding, common: Array, sound: Array) -> tuple[Array, Array]:
    """Merge each rare reference with the first of its common terms.

    common: [replicate, term]. sound: [replicate, part, column of `references`].
    Returns the terms that stay common, and those whose references are sound in every fold.
    """
    common = common.copy()
    divisible = np.ones_like(common)
    families = [*encoding.groups, *(products for _, products in encoding.nested)]
    for terms, is_sound in zip(families, np.moveaxis(sound, -1, 0), strict=True):
        rare_replicates = np.flatnonzero(~is_sound[:, :FIRST_FOLD].all(axis=1))
        first_common = common[:, terms].argmax(axis=1)
        common[rare_replicates, terms[first_common[rare_replicates]]] = False
        divisible[:, terms] &= is_sound[:, FIRST_FOLD:].all(axis=1, keepdims=True)
    return common, divisible
