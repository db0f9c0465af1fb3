"""Which patients each step uses. Both parties know it, so none of it depends on an outcome."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from fedcohort_core.arrays import Array, Arrays
from fedcohort_core.protocol.refusals import Refusal, RefusedError
from fedcohort_core.site.splits import HOLDOUT, TEST, generator
from fedcohort_strategies.designs.vertical.alignment import Alignment
from fedcohort_strategies.designs.vertical.study import MOST_USUAL_EPOCHS, Vertical, VerticalStudy

TRAINING = 1
FEWEST_PATIENTS = 20
_STEPS, _EPOCHS, _END_TO_END_EPOCHS = 80, (8, MOST_USUAL_EPOCHS), 7
_ROWS_AT_ONCE = 2**13


def draw(study: VerticalStudy, common: Alignment, test: Array, secret: bytes) -> Arrays:
    """The holder's letter. test: [key] as a split column marks them.

    roles: [replicate, key], drawn by patient and not stratified.
    """
    validation, patient = study.validation, common.patient
    roles = np.full((study.replicates, common.patients), TRAINING, np.uint8)
    roles[:, patient[test]] = TEST
    for replicate in range(study.replicates):
        order = generator(secret, validation.seed, "split", replicate).permutation(roles.shape[1])
        if replicate:
            tested = np.clip(round(len(order) * validation.test_fraction), 1, len(order) - 2)
            roles[replicate, order[:tested]] = TEST
        rest = order[roles[replicate, order] != TEST]
        roles[replicate, rest[: math.ceil(len(rest) / 5)]] = HOLDOUT
    if validation.split and not 0 < np.sum(roles == TEST) <= common.patients - FEWEST_PATIENTS:
        raise RefusedError(
            Refusal.EMPTY_SPLIT,
            f"Of the common patients, {np.sum(roles == TEST)} are marked as test patients and "
            f"{np.sum(roles != TEST)} are not. There must be some, and {FEWEST_PATIENTS} others.",
        )
    seed = generator(secret, validation.seed, "batches").integers(256, size=32, dtype=np.uint8)
    return {"roles": roles[:, patient], "seed": seed}


def chunks(study: VerticalStudy, model: Vertical) -> list[list[int]]:
    """The replicates that train together. The saved one comes last."""
    order = [*range(1, study.replicates), 0]
    return [[replicate] for replicate in order] if model.train_encoder else [order]


@dataclass(frozen=True)
class Schedule:
    """One chunk. Keys come as [member, slot], with -1 for none. roles: [member, key].

    With a frozen encoder a replicate has two members: a twin, whose validation rows choose the
    epoch, and the model itself, which trains on those too. members: the replicate of each.
    fitted: [key] those that the saved model trains on.
    """

    model: Vertical
    replicates: list[int]
    members: list[int]
    roles: Array
    fitted: Array
    seed: bytes
    epochs: int

    @classmethod
    def of(cls, model: Vertical, replicates: list[int], drawn: Arrays) -> Schedule:
        steps = max(np.sum(drawn["roles"][-1] == TRAINING) / model.batch_size, 1)
        usual = _END_TO_END_EPOCHS if model.train_encoder else np.clip(_STEPS / steps, *_EPOCHS)
        roles, seed = drawn["roles"][replicates], drawn["seed"].tobytes()
        if not model.train_encoder:
            roles = np.vstack([roles, np.where(roles == HOLDOUT, TRAINING, roles)])
        members = replicates * (len(roles) // len(replicates))
        fitted = drawn["roles"][0] != TEST
        return cls(
            model, replicates, members, roles, fitted, seed, model.epochs or math.ceil(usual)
        )

    @property
    def twins(self) -> slice:
        return slice(len(self.replicates))

    @property
    def models(self) -> slice:
        return slice(-len(self.replicates), None)

    @property
    def decay(self) -> Array:
        """[member, 1, 1]: what a step leaves of a weight, under the ridge penalty."""
        rows = np.maximum((self.roles == TRAINING).sum(axis=1), 1)
        return np.asarray(np.exp(-self.model.learning_rate * self.model.l2 / rows)[:, None, None])

    def batches(self, epoch: int) -> list[Array]:
        """As many in every member, of nearly equal size."""
        own = [
            generator(self.seed, replicate, epoch).permutation(np.flatnonzero(role == TRAINING))
            for replicate, role in zip(self.members, self.roles, strict=True)
        ]
        steps = max(1, round(max(map(len, own)) / self.model.batch_size))
        return [_padded([keys[step::steps] for keys in own]) for step in range(steps)]

    def keys(self, role: int) -> Array:
        return _padded([np.flatnonzero(own == role) for own in self.roles])


def runs(keys: Array, width: int) -> Iterator[Array]:
    """The slots in runs that keep a letter small."""
    size = max(32, _ROWS_AT_ONCE * 16 // (len(keys) * width))
    return (keys[:, start : start + size] for start in range(0, keys.shape[1], size))


def _padded(lines: list[Array]) -> Array:
    found = np.full((len(lines), max(1, *map(len, lines))), -1)
    for row, line in zip(found, lines, strict=True):
        row[: len(line)] = line
    return found
