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
    """terms: [row, term]"""

    party: Party
    common: Alignment
    terms: Array

    @cached_property
    def outcome(self) -> Array:
        return randomised(self.party)


def chance_kept(study: VerticalStudy) -> float:
    """That a label is the patient's own, and not one drawn at random."""
    growth = math.expm1(study.privacy.epsilon) if study.privacy else math.inf
    return 1 / (1 + len(study.outcome.groups) / growth)


def randomised(party: Party) -> Array:
    """[row]: the outcome; under [privacy], after randomised response once for each patient."""
    rows, study = party.rows, party.study
    if not study.privacy:
        return rows.outcome
    randomness = Randomness(party.secret, "labels", study.digest, rows.digest)
    keep, other = randomness.uniform(2 * rows.patients).reshape(2, -1)[:, rows.patient]
    drawn = (other * len(study.outcome.groups)).astype(int)
    return np.where(keep < chance_kept(study), rows.outcome, drawn)


def joint_logits(
    layer: HolderLayer | None, weights: Arrays, terms: Array, common: Alignment, keys: Array
) -> Part[tuple[Array, Array]]:
    """The rows of those keys, [replicate, row], and their logits."""
    layers, found = under("head", weights), []
    width = layers[str(len(layers) - 1)].shape[1] - 1
    for run in runs(keys, width):
        found.append((yield from _products(layer, run, width)))
    rows, slots = common.rows_of(keys)
    partner = np.take_along_axis(np.hstack(found), slots[..., None], axis=1)
    return rows, head.logits(layers, _inputs(weights, terms[rows]), partner)


class Training:
    """key: None to train on the holder's table alone."""

    def __init__(self, holder: Holder, plan: Schedule, line: Line, key: Key | None) -> None:
        self._holder, self._plan, self._line, self._key = holder, plan, line, key
        self._model, self._kept = plan.model, chance_kept(holder.party.study)
        self._curves = np.zeros((2, len(plan.replicates), plan.epochs))

    def run(self, bookmark: Bookmark) -> Part[Arrays | None]:
        """None if done before. Otherwise, by replicate: the weights kept, the test rows and their
        logits, and the curves, [training or validation loss, replicate, epoch].
        """
        plan = self._plan
        if not (pending := bookmark.pending(plan.epochs + 1)):
            return None
        if pending.start:
            state = bookmark.state()
            now, best, self._curves = under("now", state), under("best", state), state["curves"]
        else:
            now = best = yield from self._initial()
        for epoch in pending[:-1]:
            now = yield from self._epoch(now, epoch)
            better = np.resize(self._no_worse(epoch), len(plan.members))
            now["epoch"] = np.full(len(plan.members), epoch + 1)
            best = {n: np.where(_along(better, a), a, best.get(n, a)) for n, a in now.items()}
            if self._key and self._model.train_encoder:
                self._line.say({"better": better})
            state = prefixed("now", now) | prefixed("best", best) | {"curves": self._curves}
            bookmark.close_chapter(state)
        rows, logits = yield from self._logits(best, TEST)
        bookmark.close_chapter({})
        found = prefixed("weights", best) | {"rows": rows, "logits": logits}
        return {name: array[plan.models] for name, array in found.items()} | {
            "curves": self._curves
        }

    def _initial(self) -> Part[Arrays]:
        holder, plan, party = self._holder, self._plan, self._holder.party
        shared = holder.common.key >= 0
        training = (shared & (role[holder.common.key] != TEST) for role in plan.roles)
        mean, factor = np.stack([components.moments(holder.terms[own]) for own in training], 1)
        seeds = [
            party.secret + repr((party.study.validation.seed, r)).encode() for r in plan.members
        ]
        layers = head.initial(self._model, mean.shape[1], party.study.outcome.outputs, seeds)
        share = (yield from self._line.hear()) if self._key else {}
        return {"mean": mean, "factor": factor, **prefixed("head", layers), **share}

    def _epoch(self, weights: Arrays, epoch: int) -> Part[Arrays]:
        holder, plan, layer, losses = self._holder, self._plan, self._layer(weights), []
        layers = under("head", weights)
        for keys in plan.batches(epoch):
            partner = yield from _products(layer, keys, self._model.width)
            rows, slots = holder.common.rows_of(keys)
            layers, step, loss = head.descend(
                layers,
                _inputs(weights, holder.terms[rows]),
                np.take_along_axis(partner, slots[..., None], axis=1),
                holder.outcome[rows],
                _shares(rows),
                kept=self._kept,
                rate=self._model.learning_rate,
                decay=plan.decay,
            )
            losses.append(loss)
            if layer:
                by_slot = np.zeros_like(partner)
                np.add.at(by_slot, (np.arange(len(keys))[:, None], slots), step)
                yield from layer.backward(by_slot, plan.decay, feedback=self._model.train_encoder)
        weights = weights | prefixed("head", layers) | ({"share": layer.share} if layer else {})
        rows, logits = yield from self._logits(weights, HOLDOUT)
        each = head.losses(torch.tensor(logits), holder.outcome[rows], self._kept).numpy()
        both = np.stack([np.mean(losses, axis=0), (each * _shares(rows)).sum(axis=1)])
        self._curves[..., epoch] = both[:, plan.twins]
        return weights

    def _no_worse(self, epoch: int) -> Array:
        """[replicate]: whether the validation loss is within a standard error of its lowest.

        The last such epoch is kept. The very lowest, on a few dozen rows, is mostly luck.
        """
        loss, rows = self._curves[1, :, : epoch + 1], (self._plan.roles == HOLDOUT).sum(axis=1)
        held_out: Array = rows[self._plan.twins].clip(1)
        error = _SPREAD_OF_LOSS / np.sqrt(held_out)
        return np.asarray(loss[:, -1] <= loss.min(axis=1) + error)

    def _logits(self, weights: Arrays, role: int) -> Part[tuple[Array, Array]]:
        holder, keys = self._holder, self._plan.keys(role)
        return joint_logits(self._layer(weights), weights, holder.terms, holder.common, keys)

    def _layer(self, weights: Arrays) -> HolderLayer | None:
        return HolderLayer(self._line, self._key, weights["share"]) if self._key else None


def _products(layer: HolderLayer | None, keys: Array, width: int) -> Part[Array]:
    return (yield from layer.forward(keys.shape[1])) if layer else np.zeros((*keys.shape, width))


def _inputs(weights: Arrays, terms: Array) -> Array:
    return np.asarray(np.nan_to_num(terms - weights["mean"][:, None]) * weights["factor"][:, None])


def _shares(rows: Array) -> Array:
    """[replicate, row]: the weights of a mean over the rows that are there."""
    return np.asarray((rows >= 0) / np.maximum((rows >= 0).sum(axis=1, keepdims=True), 1))


def _along(flags: Array, like: Array) -> Array:
    return flags.reshape(-1, *[1] * (like.ndim - 1))
