"""One site's rows, dealt in batches to the stacked kernel."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, lru_cache, partial
from typing import TYPE_CHECKING

import numpy as np
import torch

from fedcohort_core.arrays import Array
from fedcohort_core.site.splits import HOLDOUT, TEST, generator
from fedcohort_strategies.dense import balance
from fedcohort_strategies.dense.kernel import Batches, Stack
from fedcohort_strategies.dense.steps import GradientCorrection, Steps, TrainingSet, usual_steps

if TYPE_CHECKING:
    from fedcohort_core.site.site import Site
    from fedcohort_strategies.dense.settings import Training

_BLOCK_VALUES = 2**17
_SLAB_VALUES = 2**17
_MIN_BATCH = 4
_LOSS_BATCH = 256
_FEWEST_MOVERS = 3

type Epoch = tuple[int, int]
"""Steps, and rows a step."""


class DenseLearner:
    """The `Learner` of a model made of dense layers, which steps many replicates at once."""

    def __init__(self, site: Site, model: str, settings: Training) -> None:
        self._site = site
        self._model = model
        self._settings = settings
        self._network = settings.network(site.study)
        self._balance = settings.balance
        self._stack = lru_cache(maxsize=4)(partial(Stack, self._network))
        self._epoch = cache(self._count_steps)
        self._truth = site.truth.astype(np.float32)
        self._selected = None
        if settings.select != "none":
            self._selected = site.memory[f"selected.{model}"]["terms"]
        self._total = site.scaling.rows
        self._ratios = balance.ratios(settings, site.scaling.classes)
        # At a small site no neuron would ever fire for min_cell patients.
        self._fewest_movers = min(max(site.rows.patients // 4, _FEWEST_MOVERS), site.min_cell)
        self._incomplete = site.shared_terms is not None and np.isnan(site.shared_terms).any()

    def train(
        self,
        weights: Array,
        members: Sequence[TrainingSet],
        round: int,
        steps: Steps,
        correction: GradientCorrection = GradientCorrection(),
        *,
        to_send: bool = False,
    ) -> Array:
        """weights: [member, parameter]. Returns them after each member's local epochs.

        to_send: whether a hidden neuron stays as it was if too few patients moved it.
        """
        is_guarded = to_send and len(self._network.widths) > 2
        trained = weights.astype(np.float32)
        epochs = [self._epoch(member, steps.batch_size, steps.balanced) for member in members]
        with one_thread():
            for block, epoch in self._blocks(epochs):
                chosen = [members[index] for index in block]
                stack, before = self._stack(len(block), epoch[1]), trained[block]
                after = stack.train(
                    before,
                    self._shuffled(chosen, epoch, round, steps, is_guarded),
                    optimizer=steps.optimizer,
                    learning_rate=steps.learning_rate,
                    decay=steps.decay(self._total[[member.replicate for member in chosen]]),
                    correction=correction
                    if correction.push is None
                    else correction._replace(push=correction.push[block]),
                )
                if is_guarded:
                    np.copyto(after, before, where=stack.moved_by_few(self._fewest_movers))
                trained[block] = after
        return trained

    def gradient(self, weights: Array, members: Sequence[TrainingSet]) -> Array:
        """[member, parameter]: of the mean loss on each member's rows, with no penalty.

        In a federation it is zero for a hidden neuron to which too few patients contribute.
        """
        epochs, gradient = (
            [self._epoch(m, _LOSS_BATCH, True) for m in members],
            np.zeros(weights.shape),
        )
        with one_thread():
            for block, epoch in self._blocks(epochs):
                chosen = [members[at].replicate for at in block]
                index = deal((self._rows(members[at], True) for at in block), epoch, evenly=False)
                weighted = self._balance == "weights"
                weight = (
                    self._class_weights(chosen, index) if weighted else (index >= 0).astype("f")
                )
                weight = weight / weight.sum(axis=(0, 2), keepdims=True)
                patients = self._patient_shares(index, 1) if self._site.study.sites else None
                slabs = self._slabs([members[at] for at in block], index, weight, patients)
                stack = self._stack(len(block), epoch[1])
                summed = stack.gradient(weights[block], slabs, None)
                gradient[block] = summed * ~stack.moved_by_few(self._fewest_movers)
        return gradient

    def holdout_loss(self, weights: Array, replicates: range) -> Array:
        """weights: [replicate, parameter]. Returns each one's summed loss on its holdout rows."""
        rows = [np.flatnonzero(self._site.roles[replicate] == HOLDOUT) for replicate in replicates]
        epochs = [in_batches(len(own), _LOSS_BATCH) for own in rows]
        losses = np.zeros(len(rows))
        with one_thread():
            for block, epoch in self._blocks(epochs):
                chosen = [replicates[at] for at in block]
                index = deal((rows[at] for at in block), epoch, evenly=False)
                twins = [TrainingSet(replicate, HOLDOUT) for replicate in chosen]
                slabs = self._slabs(twins, index, self._class_weights(chosen, index))
                losses[block] = self._stack(len(block), epoch[1]).loss(weights[block], slabs)
        return losses

    def _rows(self, member: TrainingSet, balanced: bool) -> Array:
        """The member's row numbers, with a row's number repeated if it is oversampled."""
        roles = self._site.roles[member.replicate]
        chosen = (roles != TEST) & (roles != member.without) if member.without else roles != TEST
        rows: Array = chosen.nonzero()[0]
        if balanced and self._balance in ("oversample", "undersample"):
            counts = balance.row_counts(self._site, self._model, self._settings)
            return rows.repeat(counts[member.replicate, rows].astype(int))
        return rows

    def _count_steps(self, member: TrainingSet, batch: int | None, balanced: bool) -> Epoch:
        rows = len(self._rows(member, balanced))
        if batch or not rows:
            return in_batches(rows, batch or 1)
        # Equal numbers of steps keep FedAvg's n_k/N from counting a large site twice.
        steps = min(int(usual_steps(self._total[member.replicate])), math.ceil(rows / _MIN_BATCH))
        return steps, math.ceil(rows / steps)

    def _blocks(self, epochs: list[Epoch]) -> Iterator[tuple[list[int], Epoch]]:
        """Members that can step together, few enough at a time to stay in the cache."""
        alike = defaultdict(list)
        for index, epoch in enumerate(epochs):
            alike[epoch].append(index)
        for epoch, indices in alike.items():
            if epoch[0]:
                values = self._network.size + epoch[1] * sum(self._network.widths)
                size = max(1, _BLOCK_VALUES // values)
                for start in range(0, len(indices), size):
                    yield indices[start : start + size], epoch

    def _shuffled(
        self, members: list[TrainingSet], epoch: Epoch, round: int, steps: Steps, is_guarded: bool
    ) -> Iterator[Batches]:
        site, replicates = self._site, [member.replicate for member in members]
        labels = site.study.validation.seed, "batches", self._model, round
        draws = [
            (generator(site.secret, *labels, *m), self._rows(m, steps.balanced)) for m in members
        ]
        for _ in range(steps.epochs):
            orders = (draw.permutation(rows) for draw, rows in draws)
            index = deal(orders, epoch, evenly=steps.batch_size is None)
            weight = (index >= 0).astype(np.float32)
            weight /= weight.sum(axis=-1, keepdims=True)
            if steps.balanced and self._balance == "weights":
                weight *= self._class_weights(replicates, index)
                weight /= weight.sum(axis=-1, keepdims=True).mean(axis=0)
            patients = self._patient_shares(index, steps.epochs) if is_guarded else None
            yield from self._slabs(members, index, weight, patients)

    def _patient_shares(self, index: Array, epochs: int) -> Array:
        """[step, member, row]: one over the times that each row's patient is dealt in all."""
        rows, shares = self._site.rows, (index >= 0) / np.float32(epochs)
        if rows.patients < len(rows) or self._balance == "oversample":
            patient = rows.patient[index] + rows.patients * np.arange(index.shape[1])[:, None]
            shares /= np.bincount(patient.ravel(), index.ravel() >= 0)[patient].clip(1)
        return np.asarray(shares, dtype=np.float32)

    def _class_weights(self, replicates: list[int], index: Array) -> Array:
        """[step, member, row]: each row's class's ratio, and 0 for padding."""
        ratios = self._ratios[np.array(replicates)[:, None], self._site.rows.outcome[index]]
        return np.asarray(ratios * (index >= 0), dtype=np.float32)

    def _usable(self, members: list[TrainingSet]) -> Array | None:
        """[member, term]: which terms each may use, or None if all may use every term."""
        replicates, without = np.array(members).T
        usable = None if self._selected is None else self._selected[replicates]
        if without.any():
            divisible = self._site.scaling.divisible[replicates] | (without == 0)[:, None]
            if not divisible.all():
                usable = divisible if usable is None else usable & divisible
        return usable

    def _slabs(
        self, members: list[TrainingSet], index: Array, weight: Array, patients: Array | None = None
    ) -> Iterator[Batches]:
        """index, weight, patients: [step, member, row], as in `Batches`."""
        site, width = self._site, self._network.widths[0]
        replicates, usable = [member.replicate for member in members], self._usable(members)
        mean, factor = site.scaling.mean[replicates, None], site.scaling.factor[replicates, None]
        own = [site.kept_inputs(r) for r in replicates if site.shared_terms is None]
        # Padding repeats a row of the same member, so that no other row can reach its gradient.
        index = np.where(index < 0, index[:1, :, :1], index)
        size = max(1, _SLAB_VALUES // (index[0].size * width))
        # Torch aligns its memory, and the last bits of a product depend on alignment.
        buffer = torch.ones(min(size, len(index)), *index.shape[1:], width + 1).numpy()
        for start in range(0, len(index), size):
            rows = index[start : start + size]
            inputs = buffer[: len(rows)]
            if site.shared_terms is None:
                for member, kept in enumerate(own):
                    inputs[:, member, :, :-1] = kept.take(rows[:, member], axis=0)
            else:
                # In double precision, or values near 1e9 would lose their differences.
                terms = site.shared_terms.take(rows, axis=0)
                terms -= mean
                terms *= factor
                if self._incomplete:
                    np.copyto(terms, 0.0, where=np.isnan(terms))
                inputs[..., :-1] = terms
            if usable is not None:
                inputs[..., :-1] *= usable[:, None]
            truth = self._truth.take(rows, axis=0).swapaxes(-1, -2)
            shares = None if patients is None else patients[start : start + size, ..., None]
            yield Batches(inputs, truth, weight[start : start + size, :, None], shares)


def in_batches(rows: int, batch: int) -> Epoch:
    return math.ceil(rows / batch), min(batch, rows)


def deal(orders: Iterable[Array], epoch: Epoch, *, evenly: bool) -> Array:
    """[step, member, row] of row numbers, padded with -1: in the last step, or spread evenly."""
    orders = list(orders)
    steps, batch = epoch
    index = np.full((len(orders), steps * batch), -1)
    for line, order in zip(index, orders, strict=True):
        line[: len(order)] = order
    if evenly:
        return np.ascontiguousarray(index.reshape(-1, batch, steps).transpose(2, 0, 1))
    return np.ascontiguousarray(index.reshape(-1, steps, batch).transpose(1, 0, 2))


@contextmanager
def one_thread() -> Iterator[None]:
    """Results must not depend on the machine's cores, and these products are too small to share."""
    if (threads := torch.get_num_threads()) == 1:
        yield
        return
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
