"""The matrix from which a logistic fit starts its curvature, without its small cells.

It is the Hessian of a two-class model at risk 1/2, which suits any constant risk. An entry for two
features is a cell of their cross table. If any cell of that table has only a few patients at a
site, the site sends zeros for it, as if the two were unrelated there. That costs the fit a few
rounds at most, and changes nothing in its result.
"""

from typing import NamedTuple

import numpy as np

from fedcohort_core.arrays import Array
from fedcohort_core.protocol.history import History
from fedcohort_core.site.site import Site
from fedcohort_core.site.splits import TEST
from fedcohort_strategies.prepare import rare_terms
from fedcohort_strategies.regression import derivatives


class KnownGram(NamedTuple):
    """The matrix, once some stage of a model's fit has asked for it. It is asked for only once."""

    matrix: Array


def known(history: History, model: str) -> Array:
    """The model's matrix, which is empty if no stage has asked for it yet."""
    gram = history.find(KnownGram, model)
    return gram.matrix if gram else np.empty(0)


def site_part(site: Site) -> Array:
    """A site's part of the matrix, as an upper triangle, on replicate 0's training rows."""
    matrix = derivatives.hessian(site, np.zeros(len(site.study.encoding.terms) + 1))
    if site.study.sites:
        matrix[:-1, :-1] *= _is_sound(site)
    return derivatives.to_upper(matrix)


def from_total(upper: Array, rows: float) -> Array:
    """The matrix of an average row, from the sum of the sites' parts.

    Where the zeros leave negative curvature, its sign is turned.
    """
    eigenvalues, eigenvectors = np.linalg.eigh(derivatives.from_upper(upper) / rows)
    return np.asarray((eigenvectors * np.abs(eigenvalues)) @ eigenvectors.T)


def _is_sound(site: Site) -> Array:
    """Whether each cell of two terms' cross table is empty or large enough, as [term, term]."""
    encoding = site.study.encoding
    scaling = site.scaling
    is_used = scaling.factor[0] > 0
    is_training = site.roles[0] != TEST
    # A variable is a number, or a group of indicators with their reference.
    variable_of_term = np.arange(len(is_used))
    for group in encoding.groups:
        variable_of_term[group] = group[0]
    variable_of_column = np.append(
        variable_of_term, [group[0] for group in encoding.groups]
    ).astype(int)
    patients = np.zeros((len(variable_of_column), len(variable_of_column)))
    for rows in site.slabs() if site.shared_terms is not None else [slice(None)]:
        terms = site.terms(0, scaling.quantiles, rows)[is_training[rows]]
        is_in_column = rare_terms.holds(terms) & is_used
        if encoding.groups:
            references = rare_terms.references(encoding, terms, is_used)
            is_in_column = np.hstack([is_in_column, references[:, : len(encoding.groups)]])
        # A patient's rows count as one at most.
        shares = is_in_column * np.sqrt(site.rows.shares[rows][is_training[rows], None]).astype(
            np.float32
        )
        patients += shares.T @ shares
    is_small_cell: Array = (patients > 0) & (patients < site.min_cell - 1e-3)
    left, right = np.nonzero(is_small_cell)
    is_sound = np.ones((len(is_used), len(is_used)), dtype=bool)
    is_sound[variable_of_column[left], variable_of_column[right]] = False
    np.fill_diagonal(is_sound, True)
    return is_sound[np.ix_(variable_of_term, variable_of_term)]
