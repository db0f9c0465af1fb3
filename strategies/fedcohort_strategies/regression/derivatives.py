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
    """Sums over each member's rows, and any fold that it leaves out.

    counts: [replicate, row], how often each row counts. weights: [member, parameter].
    """
    sums = _Sums(site, counts, members, weights)
    if site.shared_terms is None:
        for replicate, own in groupby(range(len(members)), lambda at: members[at].replicate):
            chosen = list(own)
            sums.add_own(site.kept_inputs(replicate), slice(chosen[0], chosen[-1] + 1))
    else:
        for rows in site.slabs(sums.layer[..., 0].size):
            sums.add_shared(site.shared_terms[rows], rows)
    if sums.without.any():
        sums.gradient[..., :-1] *= site.scaling.divisible[[m.replicate for m in members], None]
    found = {"loss": sums.loss, "gradient": sums.gradient.reshape(weights.shape)}
    return found | {"holdout": sums.holdout} if sums.without.any() else found


class _Sums:
    """layer, gradient: [member, output, term + 1]."""

    def __init__(
        self, site: Site, counts: Array, members: Sequence[TrainingSet], weights: Array
    ) -> None:
        self._site, self._counts = site, counts
        self._replicates, self.without = np.array(members).T
        (self.layer,) = linear_network(site.study).layers(weights)
        self.gradient = np.zeros(self.layer.shape)
        self.loss, self.holdout = np.zeros((2, len(members)))

    def add_own(self, inputs: Array, members: slice) -> None:
        """inputs: [row, term], as one replicate standardises them."""
        inputs, layer = inputs.astype(float), self.layer[members]
        logits = _product(layer[..., :-1], inputs.T) + layer[..., -1:]
        residual = self._residual(logits, members, slice(None))
        self.gradient[members, :, :-1] = _product(residual, inputs)

    def add_shared(self, terms: Array, rows: slice) -> None:
        """Each member's scaling is folded into its weights, so all share two matrix products."""
        scaling = self._site.scaling
        shift = (scaling.mean[self._replicates] - scaling.mean[0])[:, None]
        factor = scaling.factor[self._replicates, None]
        terms = terms - scaling.mean[0]
        missing = np.isnan(terms)
        gaps = np.flatnonzero(missing.any(axis=0))
        np.copyto(terms, 0.0, where=missing)
        absent, slopes = missing[:, gaps].astype(float), self.layer[..., :-1] * factor
        offsets = slopes * shift
        logits = _product(slopes, terms.T) + self.layer[..., -1:] - offsets.sum(-1, keepdims=True)
        if len(gaps):
            logits += _product(offsets[..., gaps], absent.T)
        residual = self._residual(logits, slice(None), rows)
        gradient = _product(residual, terms) - residual.sum(axis=-1, keepdims=True) * shift
        gradient[..., gaps] += _product(residual, absent) * shift[..., gaps]
        self.gradient[..., :-1] += gradient * factor

    def _residual(self, logits: Array, members: slice, rows: slice) -> Array:
        """logits: [member, output, row]. Adds to the losses and to the intercepts' gradient."""
        replicates, truth = self._replicates[members], self._site.truth[rows].T
        counts = self._counts[replicates, rows]
        loss, gradient = self._site.study.outcome.loss.with_gradient(logits, truth)
        loss = loss * counts
        if self.without.any():
            held = self._site.roles[replicates, rows] == self.without[members, None]
            self.holdout[members] += (loss * held).sum(axis=1)
            loss, counts = loss * ~held, counts * ~held
        residual: Array = gradient * counts[:, None]
        self.loss[members] += loss.sum(axis=1)
        self.gradient[members, :, -1] += residual.sum(axis=-1)
        return residual


def _product(stacked: Array, matrix: Array) -> Array:
    """[member, output, a] by [a, b], as one product."""
    members, outputs, width = stacked.shape
    flat: Array = stacked.reshape(members * outputs, width) @ matrix
    return flat.reshape(members, outputs, -1)


def parameters_of(study: Study, terms: Array) -> Array:
    """[..., parameter] flags: those of the flagged terms, [..., term], and the intercepts."""
    with_intercept = np.concatenate([terms, np.ones((*terms.shape[:-1], 1), dtype=bool)], axis=-1)
    return np.tile(with_intercept, study.outcome.outputs)


def hessian(site: Site, weights: Array) -> Array:
    """[parameter, parameter], on replicate 0's training rows."""
    layer = weights.reshape(-1, len(site.study.encoding.terms) + 1)
    total, training = np.zeros((len(weights), len(weights))), site.roles[0] != TEST
    for rows in site.slabs(len(weights)) if site.shared_terms is not None else [slice(None)]:
        inputs = np.pad(site.inputs(0, rows)[training[rows]], ((0, 0), (0, 1)), constant_values=1)
        site.study.outcome.loss.add_hessian(total, inputs, inputs @ layer.T)
    return total


def patient_gradient_products(site: Site, weights: Array) -> Array:
    """[parameter, parameter]: the sum over training patients of g g', where g sums their rows."""
    layer = weights.reshape(-1, len(site.study.encoding.terms) + 1)
    training = np.flatnonzero(site.roles[0] != TEST)
    gradients = np.zeros((site.rows.patients, len(weights)))
    for part in site.slabs(len(weights)) if site.shared_terms is not None else [slice(None)]:
        rows = training[part]
        inputs = np.pad(site.inputs(0, rows), ((0, 0), (0, 1)), constant_values=1)
        scores = (inputs @ layer.T).T[None]
        residuals = site.study.outcome.loss.with_gradient(scores, site.truth[rows].T)[1][0].T
        by_row = (residuals[:, :, None] * inputs[:, None]).reshape(len(rows), len(weights))
        np.add.at(gradients, site.rows.patient[rows], by_row)
    return np.asarray(gradients.T @ gradients)


def to_upper(matrix: Array) -> Array:
    return np.asarray(matrix[np.triu_indices(len(matrix))])


def from_upper(upper: Array) -> Array:
    size = math.isqrt(2 * len(upper))
    matrix = np.zeros((size, size))
    matrix[np.triu_indices(size)] = upper
    return matrix + np.triu(matrix, 1).T


def floored(matrix: Array, floor: float) -> Array:
    """The nearest matrix with no eigenvalue below `floor`."""
    values, vectors = np.linalg.eigh(matrix)
    return np.asarray((vectors * np.maximum(values, floor)) @ vectors.T)
