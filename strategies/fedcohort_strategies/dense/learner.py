"""One site's rows, dealt in batches to the stacked kernel.

A member is one model of a stack, with its own training rows. A block is the members that step
together. A slab is a run of steps whose inputs are gathered at once.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, lru_cache, partial
from typing import TYPE_CHECKING, NamedTuple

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

# Blocks and slabs hold about this many numbers, so that they stay in the processor's cache.
_BLOCK_VALUES = 2**17
_SLAB_VALUES = 2**17
_MIN_BATCH = 4
_LOSS_BATCH = 256
_FEWEST_MOVERS = 3


class Epoch(NamedTuple):
    """The shape of one pass over a member's rows."""

    steps: int
    batch_size: int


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
        self._selected_terms = None
        if settings.select != "none":
            self._selected_terms = site.memory[f"selected.{model}"]["terms"]
        self._total = site.scaling.rows
        self._ratios = balance.ratios(settings, site.scaling.classes)
        # At a small site no neuron would ever fire for min_cell patients.
        self._fewest_movers = min(max(site.rows.patients // 4, _FEWEST_MOVERS), site.min_cell)
        self._has_missing_terms = (
            site.shared_terms is not None and np.isnan(site.shared_terms).any()
        )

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
        """The weights, [member, parameter], after each member's local epochs.

        to_send: whether a hidden neuron stays as it was if too few patients moved it.
        """
        is_guarded = to_send and len(self._network.widths) > 2
        trained = weights.astype(np.float32)
        epochs = [self._epoch(member, steps.batch_size, steps.balanced) for member in members]
        with one_thread():
            for block, epoch in self._blocks(epochs):
                block_members = [members[position] for position in block]
                replicates = [member.replicate for member in block_members]
                block_correction = correction
                if correction.push is not None:
                    block_correction = correction._replace(push=correction.push[block])
                stack = self._stack(len(block), epoch.batch_size)
                before = trained[block]
                after = stack.train(
                    before,
                    self._shuffled(block_members, epoch, round, steps, is_guarded),
                    optimizer=steps.optimizer,
                    learning_rate=steps.learning_rate,
                    decay=steps.decay(self._total[replicates]),
                    correction=block_correction,
                )
                if is_guarded:
                    np.copyto(after, before, where=stack.moved_by_few(self._fewest_movers))
                trained[block] = after
        return trained

    def gradient(self, weights: Array, members: Sequence[TrainingSet]) -> Array:
        """The gradient of the mean loss on each member's rows, with no penalty.

        In a federation it is zero for a hidden neuron to which too few patients contribute.
        """
        epochs = [self._epoch(member, _LOSS_BATCH, True) for member in members]
        gradient = np.zeros(weights.shape)
        with one_thread():
            for block, epoch in self._blocks(epochs):
                block_members = [members[position] for position in block]
                replicates = [member.replicate for member in block_members]
                rows = (self._rows(member, balanced=True) for member in block_members)
                dealt_rows = deal(rows, epoch, evenly=False)
                if self._balance == "weights":
                    row_weights = self._class_weights(replicates, dealt_rows)
                else:
                    row_weights = (dealt_rows >= 0).astype(np.float32)
                row_weights = row_weights / row_weights.sum(axis=(0, 2), keepdims=True)
                patient_shares = None
                if self._site.study.sites:
                    patient_shares = self._patient_shares(dealt_rows, epochs=1)
                slabs = self._slabs(block_members, dealt_rows, row_weights, patient_shares)
                stack = self._stack(len(block), epoch.batch_size)
                summed = stack.gradient(weights[block], slabs, None)
                gradient[block] = summed * ~stack.moved_by_few(self._fewest_movers)
        return gradient

    def holdout_loss(self, weights: Array, replicates: range) -> Array:
        """Each replicate's summed loss on its holdout rows. weights: [replicate, parameter]."""
        rows = [np.flatnonzero(self._site.roles[replicate] == HOLDOUT) for replicate in replicates]
        epochs = [in_batches(len(holdout), _LOSS_BATCH) for holdout in rows]
        losses = np.zeros(len(rows))
        with one_thread():
            for block, epoch in self._blocks(epochs):
                block_replicates = [replicates[position] for position in block]
                dealt_rows = deal((rows[position] for position in block), epoch, evenly=False)
                twins = [TrainingSet(replicate, HOLDOUT) for replicate in block_replicates]
                row_weights = self._class_weights(block_replicates, dealt_rows)
                slabs = self._slabs(twins, dealt_rows, row_weights)
                stack = self._stack(len(block), epoch.batch_size)
                losses[block] = stack.loss(weights[block], slabs)
        return losses

    def _rows(self, member: TrainingSet, balanced: bool) -> Array:
        """The member's row numbers, with a row's number repeated if it is oversampled."""
        roles = self._site.roles[member.replicate]
        is_training = roles != TEST
        if member.without:
            is_training &= roles != member.without
        rows: Array = is_training.nonzero()[0]
        if balanced and self._balance in ("oversample", "undersample"):
            counts = balance.row_counts(self._site, self._model, self._settings)
            return rows.repeat(counts[member.replicate, rows].astype(int))
        return rows

    def _count_steps(self, member: TrainingSet, batch_size: int | None, balanced: bool) -> Epoch:
        rows = len(self._rows(member, balanced))
        if batch_size or not rows:
            return in_batches(rows, batch_size or 1)
        # Equal numbers of steps keep FedAvg's n_k/N from counting a large site twice.
        steps = min(int(usual_steps(self._total[member.replicate])), math.ceil(rows / _MIN_BATCH))
        return Epoch(steps, math.ceil(rows / steps))

    def _blocks(self, epochs: list[Epoch]) -> Iterator[tuple[list[int], Epoch]]:
        """Members that can step together, few enough at a time to stay in the cache."""
        positions_by_epoch = defaultdict(list)
        for position, epoch in enumerate(epochs):
            positions_by_epoch[epoch].append(position)
        for epoch, positions in positions_by_epoch.items():
            if epoch.steps:
                values_a_member = self._network.size + epoch.batch_size * sum(self._network.widths)
                block_size = max(1, _BLOCK_VALUES // values_a_member)
                for start in range(0, len(positions), block_size):
                    yield positions[start : start + block_size], epoch

    def _shuffled(
        self, members: list[TrainingSet], epoch: Epoch, round: int, steps: Steps, is_guarded: bool
    ) -> Iterator[Batches]:
        """The batches of all a round's epochs, with each member's rows in a new order in each."""
        site = self._site
        replicates = [member.replicate for member in members]
        labels = site.study.validation.seed, "batches", self._model, round
        draws = [
            (generator(site.secret, *labels, *member), self._rows(member, steps.balanced))
            for member in members
        ]
        for _ in range(steps.epochs):
            orders = (draw.permutation(rows) for draw, rows in draws)
            dealt_rows = deal(orders, epoch, evenly=steps.batch_size is None)
            row_weights = (dealt_rows >= 0).astype(np.float32)
            row_weights /= row_weights.sum(axis=-1, keepdims=True)
            if steps.balanced and self._balance == "weights":
                row_weights *= self._class_weights(replicates, dealt_rows)
                row_weights /= row_weights.sum(axis=-1, keepdims=True).mean(axis=0)
            patient_shares = self._patient_shares(dealt_rows, steps.epochs) if is_guarded else None
            yield from self._slabs(members, dealt_rows, row_weights, patient_shares)

    def _patient_shares(self, dealt_rows: Array, epochs: int) -> Array:
        """One over the times that each row's patient is dealt in all, as [step, member, row]."""
        rows = self._site.rows
        shares = (dealt_rows >= 0) / np.float32(epochs)
        if rows.patients < len(rows) or self._balance == "oversample":
            # Each member's patients get their own numbers, so that one count serves all members.
            member_offsets = rows.patients * np.arange(dealt_rows.shape[1])[:, None]
            patient = rows.patient[dealt_rows] + member_offsets
            times_dealt: Array = np.bincount(patient.ravel(), dealt_rows.ravel() >= 0)
            shares /= times_dealt[patient].clip(1)
        return np.asarray(shares, dtype=np.float32)

    def _class_weights(self, replicates: list[int], dealt_rows: Array) -> Array:
        """The ratio of each row's class, and 0 for padding, as [step, member, row]."""
        ratios = self._ratios[np.array(replicates)[:, None], self._site.rows.outcome[dealt_rows]]
        return np.asarray(ratios * (dealt_rows >= 0), dtype=np.float32)

    def _usable(self, members: list[TrainingSet]) -> Array | None:
        """Which terms each member may use, as [member, term], or None if all may use every term."""
        replicates, left_out_folds = np.array(members).T
        usable = None if self._selected_terms is None else self._selected_terms[replicates]
        if left_out_folds.any():
            divisible = self._site.scaling.divisible[replicates] | (left_out_folds == 0)[:, None]
            if not divisible.all():
                usable = divisible if usable is None else usable & divisible
        return usable

    def _slabs(
        self,
        members: list[TrainingSet],
        dealt_rows: Array,
        row_weights: Array,
        patient_shares: Array | None = None,
    ) -> Iterator[Batches]:
        """The inputs and outcomes of the dealt rows, a slab at a time, in one reused buffer.

        dealt_rows, row_weights, patient_shares: [step, member, row], as in `Batches`.
        """
        site = self._site
        term_count = self._network.widths[0]
        replicates = [member.replicate for member in members]
        usable = self._usable(members)
        mean = site.scaling.mean[replicates, None]
        factor = site.scaling.factor[replicates, None]
        replicate_inputs = [
            site.kept_inputs(replicate) for replicate in replicates if site.shared_terms is None
        ]
        # Padding repeats a row of the same member, so that no other row can reach its gradient.
        dealt_rows = np.where(dealt_rows < 0, dealt_rows[:1, :, :1], dealt_rows)
        steps_a_slab = max(1, _SLAB_VALUES // (dealt_rows[0].size * term_count))
        buffer_steps = min(steps_a_slab, len(dealt_rows))
        # Torch aligns its memory, and the last bits of a product depend on alignment.
        buffer = torch.ones(buffer_steps, *dealt_rows.shape[1:], term_count + 1).numpy()
        for start in range(0, len(dealt_rows), steps_a_slab):
            slab = slice(start, start + steps_a_slab)
            rows = dealt_rows[slab]
            inputs = buffer[: len(rows)]
            if site.shared_terms is None:
                for member, member_inputs in enumerate(replicate_inputs):
                    inputs[:, member, :, :-1] = member_inputs.take(rows[:, member], axis=0)
            else:
                # In double precision, or values near 1e9 would lose their differences.
                terms = site.shared_terms.take(rows, axis=0)
                terms -= mean
                terms *= factor
                if self._has_missing_terms:
                    np.copyto(terms, 0.0, where=np.isnan(terms))
                inputs[..., :-1] = terms
            if usable is not None:
                inputs[..., :-1] *= usable[:, None]
            truth = self._truth.take(rows, axis=0).swapaxes(-1, -2)
            shares = None if patient_shares is None else patient_shares[slab, ..., None]
            yield Batches(inputs, truth, row_weights[slab, :, None], shares)


def in_batches(rows: int, batch: int) -> Epoch:
    """The epoch that covers so many rows in batches of at most that size."""
    return Epoch(steps=math.ceil(rows / batch), batch_size=min(batch, rows))


def deal(orders: Iterable[Array], epoch: Epoch, *, evenly: bool) -> Array:
    """Deal each member's row numbers into steps, as [step, member, row].

    Gaps are padded with -1. They are all in the last step, unless they are spread `evenly`.
    """
    orders = list(orders)
    steps, batch_size = epoch
    dealt_rows = np.full((len(orders), steps * batch_size), -1)
    for member_rows, order in zip(dealt_rows, orders, strict=True):
        member_rows[: len(order)] = order
    if evenly:
        return np.ascontiguousarray(dealt_rows.reshape(-1, batch_size, steps).transpose(2, 0, 1))
    return np.ascontiguousarray(dealt_rows.reshape(-1, steps, batch_size).transpose(1, 0, 2))


@contextmanager
def one_thread() -> Iterator[None]:
    """Hold torch to one thread.

    Results must not depend on the machine's cores, and these products are too small to share.
    """
    if (threads := torch.get_num_threads()) == 1:
        yield
        return
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
