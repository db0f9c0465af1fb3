"""A regression's derivatives at a site, in double precision."""

import math
from collections.abc import Sequence
from itertools import groupby

import numpy as np

from fedcohort_core.arrays import Array, Arrays
from fedcohort_core.site.site import Site
from fedcohort_core.site.splits import TEST
from fedcohort_core.study.study import Study
from fedcohort_strategies.dense.network import linear_network
from fedcohort_strategies.dense.steps import TrainingSet


def loss_and_gradient(
    site: Site, counts: Array, members: Sequence[TrainingSet], weights: Array
) -> Arrays:
    """Each member's loss and gradient, summed over its rows, and its loss on any fold left out.

    counts: [replicate, row], how often each row counts.
    weights: [member, parameter].
    """
    sums = _Sums(site, counts, members, weights)
    if site.shared_terms is None:
        by_replicate = groupby(range(len(members)), lambda position: members[position].replicate)
        for replicate, group in by_replicate:
            positions = list(group)
            sums.add_replicate(site.kept_inputs(replicate), slice(positions[0], positions[-1] + 1))
    else:
        for rows in site.slabs(sums.layer[..., 0].size):
            sums.add_shared(site.shared_terms[rows], rows)
    if sums.left_out_folds.any():
        replicates = [member.replicate for member in members]
        sums.gradient[..., :-1] *= site.scaling.divisible[replicates, None]
    reply = {"loss": sums.loss, "gradient": sums.gradient.reshape(weights.shape)}
    return reply | {"holdout": sums.holdout} if sums.left_out_folds.any() else reply


class _Sums:
    """The running sums of each member's loss and gradient.

    layer, gradient: [member, output, term + 1].
    loss, holdout: [member], on its training rows and on the fold that it leaves out.
    """

    def __init__(
        self, site: Site, counts: Array, members: Sequence[TrainingSet], weights: Array
    ) -> None:
        self._site = site
        self._counts = counts
        self._replicates, self.left_out_folds = np.array(members).T
        (self.layer,) = linear_network(site.study).layers(weights)
        self.gradient = np.zeros(self.layer.shape)
        self.loss, self.holdout = np.zeros((2, len(members)))

    def add_replicate(self, inputs: Array, members: slice) -> None:
        """Add all rows for the members of one replicate. inputs: [row, term], as it scales them."""
        inputs = inputs.astype(float)
        layer = self.layer[members]
        logits = _product(layer[..., :-1], inputs.T) + layer[..., -1:]
        residual = self._residual(logits, members, slice(None))
        self.gradient[members, :, :-1] = _product(residual, inputs)

    def add_shared(self, terms: Array, rows: slice) -> None:
        """Add some rows for all members, from terms that are not yet standardised.

        Each member's scaling is folded into its weights, so all share two matrix products.
        """
        scaling = self._site.scaling
        shift = (scaling.mean[self._replicates] - scaling.mean[0])[:, None]
        factor = scaling.factor[self._replicates, None]
        terms = terms - scaling.mean[0]
        is_missing = np.isnan(terms)
        incomplete_terms = np.flatnonzero(is_missing.any(axis=0))
        np.copyto(terms, 0.0, where=is_missing)
        missing_indicators = is_missing[:, incomplete_terms].astype(float)
        slopes = self.layer[..., :-1] * factor
        offsets = slopes * shift
        logits = _product(slopes, terms.T) + self.layer[..., -1:] - offsets.sum(-1, keepdims=True)
        if len(incomplete_terms):
            logits += _product(offsets[..., incomplete_terms], missing_indicators.T)
        residual = self._residual(logits, slice(None), rows)
        gradient = _product(residual, terms) - residual.sum(axis=-1, keepdims=True) * shift
        gradient[..., incomplete_terms] += (
            _product(residual, missing_indicators) * shift[..., incomplete_terms]
        )
        self.gradient[..., :-1] += gradient * factor

    def _residual(self, logits: Array, members: slice, rows: slice) -> Array:
        """Each row's derivative of the loss by its logits, as [member, output, row].

        It also adds those rows to the losses and to the intercepts' gradient.
        """
        replicates = self._replicates[members]
        truth = self._site.truth[rows].T
        counts = self._counts[replicates, rows]
        loss, gradient = self._site.study.outcome.loss.with_gradient(logits, truth)
        loss = loss * counts
        if self.left_out_folds.any():
            is_held_out = self._site.roles[replicates, rows] == self.left_out_folds[members, None]
            self.holdout[members] += (loss * is_held_out).sum(axis=1)
            loss = loss * ~is_held_out
            counts = counts * ~is_held_out
        residual: Array = gradient * counts[:, None]
        self.loss[members] += loss.sum(axis=1)
        self.gradient[members, :, -1] += residual.sum(axis=-1)
        return residual


def _product(stacked: Array, matrix: Array) -> Array:
    """The product of [member, output, a] and [a, b], by a single matrix multiplication."""
    members, outputs, width = stacked.shape
    flat: Array = stacked.reshape(members * outputs, width) @ matrix
    return flat.reshape(members, outputs, -1)


def parameters_of(study: Study, terms: Array) -> Array:
    """Flag the parameters of the flagged terms, and the intercepts.

    terms: [..., term]. Returns [..., parameter].
    """
    with_intercept = np.concatenate([terms, np.ones((*terms.shape[:-1], 1), dtype=bool)], axis=-1)
    return np.tile(with_intercept, study.outcome.outputs)


def hessian(site: Site, weights: Array) -> Array:
    """The loss's second derivatives on replicate 0's training rows, as [parameter, parameter]."""
    layer = weights.reshape(-1, len(site.study.encoding.terms) + 1)
    total = np.zeros((len(weights), len(weights)))
    is_training = site.roles[0] != TEST
    for rows in site.slabs(len(weights)) if site.shared_terms is not None else [slice(None)]:
        inputs = np.pad(
            site.inputs(0, rows)[is_training[rows]], ((0, 0), (0, 1)), constant_values=1
        )
        site.study.outcome.loss.add_hessian(total, inputs, inputs @ layer.T)
    return total


def patient_gradient_products(site: Site, weights: Array) -> Array:
    """The sum over training patients of g g', where g is the gradient of a patient's rows.

    It is the middle of the sandwich of Liang and Zeger (1986), as [parameter, parameter].
    """
    layer = weights.reshape(-1, len(site.study.encoding.terms) + 1)
    training = np.flatnonzero(site.roles[0] != TEST)
    patient_gradients = np.zeros((site.rows.patients, len(weights)))
    for slab in site.slabs(len(weights)) if site.shared_terms is not None else [slice(None)]:
        rows = training[slab]
        inputs = np.pad(site.inputs(0, rows), ((0, 0), (0, 1)), constant_values=1)
        scores = (inputs @ layer.T).T[None]
        _, score_gradients = site.study.outcome.loss.with_gradient(scores, site.truth[rows].T)
        residuals = score_gradients[0].T
        row_gradients = (residuals[:, :, None] * inputs[:, None]).reshape(len(rows), len(weights))
        np.add.at(patient_gradients, site.rows.patient[rows], row_gradients)
    return np.asarray(patient_gradients.T @ patient_gradients)


def to_upper(matrix: Array) -> Array:
    """The upper triangle of a symmetric matrix, row after row."""
    return np.asarray(matrix[np.triu_indices(len(matrix))])


def from_upper(upper: Array) -> Array:
    """The symmetric matrix with that upper triangle."""
    size = math.isqrt(2 * len(upper))
    matrix = np.zeros((size, size))
    matrix[np.triu_indices(size)] = upper
    return matrix + np.triu(matrix, 1).T


def floored(matrix: Array, floor: float) -> Array:
    """The nearest matrix with no eigenvalue below `floor`."""
    eigenvalues, eigenvectors = np.linalg.eigh(matrix)
    return np.asarray((eigenvectors * np.maximum(eigenvalues, floor)) @ eigenvectors.T)
