"""The holder's side of training one chunk of replicates."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from fedcohort_core.arrays import Array, Arrays, prefixed, under
from fedcohort_core.site.randomness import Randomness
from fedcohort_core.site.splits import HOLDOUT, TEST
from fedcohort_strategies.designs.vertical.alignment import Alignment
from fedcohort_strategies.designs.vertical.conversation import Bookmark, Line, Part
from fedcohort_strategies.designs.vertical.encryption.products import Key
from fedcohort_strategies.designs.vertical.party import Party
from fedcohort_strategies.designs.vertical.study import VerticalStudy
from fedcohort_strategies.designs.vertical.training import components, head
from fedcohort_strategies.designs.vertical.training.layer import HolderLayer
from fedcohort_strategies.designs.vertical.training.schedule import Schedule, runs

# The standard deviation of one patient's log-loss is about this for any useful model.
_SPREAD_OF_LOSS = 0.5


@dataclass(frozen=True)
class Holder:
    """The holder's data, and which of its rows it has in common with the partner.

    terms: [row, term], those of its table that the model is given.
    """

    party: Party
    common: Alignment
    terms: Array

    @cached_property
    def outcome(self) -> Array:
        """The label that each row is trained on."""
        return randomised(self.party)


def chance_kept(study: VerticalStudy) -> float:
    """The chance that a label is the patient's own, and not one drawn at random."""
    growth = math.expm1(study.privacy.epsilon) if study.privacy else math.inf
    return 1 / (1 + len(study.outcome.groups) / growth)


def randomised(party: Party) -> Array:
    """Each row's outcome; under [privacy], after randomised response (Warner, 1965).

    The draw is made once for each patient.
    """
    rows = party.rows
    study = party.study
    if not study.privacy:
        return rows.outcome
    randomness = Randomness(party.secret, "labels", study.digest, rows.digest)
    keep_draw = randomness.uniform(rows.patients)[rows.patient]
    class_draw = randomness.uniform(rows.patients)[rows.patient]
    random_class = (class_draw * len(study.outcome.groups)).astype(int)
    return np.where(keep_draw < chance_kept(study), rows.outcome, random_class)


def joint_logits(
    layer: HolderLayer | None, weights: Arrays, terms: Array, common: Alignment, keys: Array
) -> Part[tuple[Array, Array]]:
    """Score the rows of some keys, with the partner's help unless `layer` is None.

    keys: [replicate, slot]. Returns the [replicate, row] rows, and their logits.
    """
    layers = under("head", weights)
    top_layer = layers[str(len(layers) - 1)]
    width = top_layer.shape[1] - 1
    products = []
    for run in runs(keys, width):
        product = yield from _partner_products(layer, run, width)
        products.append(product)
    rows, slots = common.rows_of(keys)
    partner_by_row = np.take_along_axis(np.hstack(products), slots[..., None], axis=1)
    return rows, head.logits(layers, _standardised(weights, terms[rows]), partner_by_row)


class Training:
    """The holder's steps in training one chunk, which choose the epoch to keep.

    key: None to train on the holder's table alone.
    """

    def __init__(self, holder: Holder, plan: Schedule, line: Line, key: Key | None) -> None:
        self._holder = holder
        self._plan = plan
        self._line = line
        self._key = key
        self._model = plan.model
        self._chance_kept = chance_kept(holder.party.study)
        self._curves = np.zeros((2, len(plan.replicates), plan.epochs))

    def run(self, bookmark: Bookmark) -> Part[Arrays | None]:
        """Train from the bookmark on, with a chapter for each epoch and one for the test rows.

        Returns None if all was done before. Otherwise, by replicate: the weights kept, the test
        rows and their logits, and the curves, [training or validation loss, replicate, epoch].
        """
        plan = self._plan
        pending = bookmark.pending(plan.epochs + 1)
        if not pending:
            return None
        if pending.start:
            state = bookmark.state()
            weights = under("now", state)
            best = under("best", state)
            self._curves = state["curves"]
        else:
            weights = best = yield from self._initial()

        for epoch in pending[:-1]:
            weights = yield from self._epoch(weights, epoch)
            weights["epoch"] = np.full(len(plan.members), epoch + 1)
            # A model follows the verdict on its twin.
            is_better = np.resize(self._no_worse(epoch), len(plan.members))
            best = _replaced_where(is_better, best, weights)
            if self._key and self._model.train_encoder:
                self._line.say({"better": is_better})
            state = prefixed("now", weights) | prefixed("best", best) | {"curves": self._curves}
            bookmark.close_chapter(state)

        rows, logits = yield from self._logits(best, TEST)
        bookmark.close_chapter({})
        by_member = prefixed("weights", best) | {"rows": rows, "logits": logits}
        by_replicate = {name: array[plan.models] for name, array in by_member.items()}
        return by_replicate | {"curves": self._curves}

    def _initial(self) -> Part[Arrays]:
        """Each member's scaling and first layers, and its share as the partner sends it."""
        party = self._holder.party
        key_of_row = self._holder.common.key
        means = []
        factors = []
        for role in self._plan.roles:
            is_training = (key_of_row >= 0) & (role[key_of_row] != TEST)
            mean, factor = components.moments(self._holder.terms[is_training])
            means.append(mean)
            factors.append(factor)
        seeds = [
            party.secret + repr((party.study.validation.seed, replicate)).encode()
            for replicate in self._plan.members
        ]
        term_count = self._holder.terms.shape[1]
        layers = head.initial(self._model, term_count, party.study.outcome.outputs, seeds)
        weights = {"mean": np.stack(means), "factor": np.stack(factors), **prefixed("head", layers)}
        if self._key:
            weights |= yield from self._line.hear()
        return weights

    def _epoch(self, weights: Arrays, epoch: int) -> Part[Arrays]:
        """Take an epoch's steps, add its losses to the curves, and return the new weights."""
        holder = self._holder
        plan = self._plan
        layer = self._layer(weights)
        head_layers = under("head", weights)
        batch_losses = []
        for keys in plan.batches(epoch):
            partner_by_slot = yield from _partner_products(layer, keys, self._model.width)
            rows, slots = holder.common.rows_of(keys)
            head_layers, step_by_row, loss = head.descend(
                head_layers,
                inputs=_standardised(weights, holder.terms[rows]),
                partner=np.take_along_axis(partner_by_slot, slots[..., None], axis=1),
                outcome=holder.outcome[rows],
                row_weight=_row_weights(rows),
                chance_kept=self._chance_kept,
                rate=self._model.learning_rate,
                decay=plan.decay,
            )
            batch_losses.append(loss)
            if layer:
                members = np.arange(len(keys))[:, None]
                step = np.zeros_like(partner_by_slot)
                np.add.at(step, (members, slots), step_by_row)
                yield from layer.backward(step, plan.decay, feedback=self._model.train_encoder)
        weights = weights | prefixed("head", head_layers)
        if layer:
            weights["share"] = layer.share
        training_loss = np.mean(batch_losses, axis=0)
        validation_loss = yield from self._validation_loss(weights)
        self._curves[..., epoch] = training_loss[plan.twins], validation_loss[plan.twins]
        return weights

    def _validation_loss(self, weights: Arrays) -> Part[Array]:
        """Each member's mean loss on its held-out rows."""
        rows, logits = yield from self._logits(weights, HOLDOUT)
        outcome = self._holder.outcome[rows]
        row_losses = head.losses(torch.tensor(logits), outcome, self._chance_kept).numpy()
        return np.asarray((row_losses * _row_weights(rows)).sum(axis=1))

    def _no_worse(self, epoch: int) -> Array:
        """Whether each replicate's validation loss is within a standard error of its lowest.

        The last such epoch is kept. The very lowest, on a few dozen rows, is mostly luck.
        """
        _, validation_losses = self._curves[..., : epoch + 1]
        twin_roles = self._plan.roles[self._plan.twins]
        held_out: Array = (twin_roles == HOLDOUT).sum(axis=1).clip(1)
        standard_error = _SPREAD_OF_LOSS / np.sqrt(held_out)
        lowest: Array = validation_losses.min(axis=1)
        return np.asarray(validation_losses[:, -1] <= lowest + standard_error)

    def _logits(self, weights: Arrays, role: int) -> Part[tuple[Array, Array]]:
        holder = self._holder
        keys = self._plan.keys(role)
        return joint_logits(self._layer(weights), weights, holder.terms, holder.common, keys)

    def _layer(self, weights: Arrays) -> HolderLayer | None:
        return HolderLayer(self._line, self._key, weights["share"]) if self._key else None


def _partner_products(layer: HolderLayer | None, keys: Array, width: int) -> Part[Array]:
    """What the partner adds to the interactive layer, [replicate, slot, unit]; zero without it."""
    if layer is None:
        return np.zeros((*keys.shape, width))
    return (yield from layer.forward(keys.shape[1]))


def _standardised(weights: Arrays, terms: Array) -> Array:
    centred: Array = np.nan_to_num(terms - weights["mean"][:, None])
    return np.asarray(centred * weights["factor"][:, None])


def _row_weights(rows: Array) -> Array:
    """The weights of a mean over each replicate's rows, in which the padding has none."""
    is_row = rows >= 0
    row_count: Array = is_row.sum(axis=1, keepdims=True)
    return np.asarray(is_row / np.maximum(row_count, 1))


def _replaced_where(is_better: Array, best: Arrays, weights: Arrays) -> Arrays:
    """The best weights so far, with the new ones for each member that is flagged."""
    replaced = {}
    for name, array in weights.items():
        flags = np.expand_dims(is_better, tuple(range(1, array.ndim)))
        replaced[name] = np.where(flags, array, best.get(name, array))
    return replaced
