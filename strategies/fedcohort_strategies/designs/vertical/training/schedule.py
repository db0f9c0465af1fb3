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

# A key's role in a replicate is this, HOLDOUT or TEST.
TRAINING = 1
FEWEST_PATIENTS = 20
_USUAL_STEPS = 80
_FEWEST_USUAL_EPOCHS = 8
_END_TO_END_EPOCHS = 7
_ROWS_AT_ONCE = 2**13


def draw(study: VerticalStudy, common: Alignment, test: Array, secret: bytes) -> Arrays:
    """Draw the splits and the batches' seed, as the letter that the holder sends the partner.

    test: [key] as a split column marks them.
    The letter's roles are [replicate, key], drawn by patient and not stratified.
    """
    validation = study.validation
    roles = np.full((study.replicates, common.patients), TRAINING, np.uint8)
    roles[:, common.patient[test]] = TEST
    for replicate, role in enumerate(roles):
        order = generator(secret, validation.seed, "split", replicate).permutation(len(role))
        # Replicate 0 is the saved model, for which no test patients are drawn.
        if replicate:
            test_count = np.clip(round(len(order) * validation.test_fraction), 1, len(order) - 2)
            role[order[:test_count]] = TEST
        untested = order[role[order] != TEST]
        holdout_count = math.ceil(len(untested) / 5)
        role[untested[:holdout_count]] = HOLDOUT
    test_patients = np.sum(roles == TEST)
    if validation.split and not 0 < test_patients <= common.patients - FEWEST_PATIENTS:
        raise RefusedError(
            Refusal.EMPTY_SPLIT,
            f"Of the common patients, {test_patients} are marked as test patients and "
            f"{np.sum(roles != TEST)} are not. There must be some, and {FEWEST_PATIENTS} others.",
        )
    seed = generator(secret, validation.seed, "batches").integers(256, size=32, dtype=np.uint8)
    return {"roles": roles[:, common.patient], "seed": seed}


def chunks(study: VerticalStudy, model: Vertical) -> list[list[int]]:
    """The groups of replicates that train together. The saved one comes last."""
    order = [*range(1, study.replicates), 0]
    return [[replicate] for replicate in order] if model.train_encoder else [order]


@dataclass(frozen=True)
class Schedule:
    """The keys that each step of training one chunk uses, as [member, slot] with -1 for none.

    With a frozen encoder a replicate has two members: a twin, whose validation rows choose the
    epoch, and the model itself, which trains on those too.

    members: the replicate of each. roles: [member, key].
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
        """The schedule of a chunk of replicates. drawn: the letter from `draw`."""
        members = list(replicates)
        roles = drawn["roles"][replicates]
        if not model.train_encoder:
            members += replicates
            roles_without_holdout = np.where(roles == HOLDOUT, TRAINING, roles)
            roles = np.vstack([roles, roles_without_holdout])
        training_keys = int(np.sum(drawn["roles"][-1] == TRAINING))
        return cls(
            model=model,
            replicates=replicates,
            members=members,
            roles=roles,
            fitted=drawn["roles"][0] != TEST,
            seed=drawn["seed"].tobytes(),
            epochs=model.epochs or _usual_epochs(model, training_keys),
        )

    @property
    def twins(self) -> slice:
        """The members whose validation rows choose the epoch, one for each replicate."""
        return slice(len(self.replicates))

    @property
    def models(self) -> slice:
        """The members whose weights are kept. With a trained encoder they are their own twins."""
        return slice(-len(self.replicates), None)

    @property
    def decay(self) -> Array:
        """What a step leaves of a weight, under the ridge penalty: [member, 1, 1]."""
        training_keys = np.maximum((self.roles == TRAINING).sum(axis=1), 1)
        decay: Array = np.exp(-self.model.learning_rate * self.model.l2 / training_keys)
        return decay[:, None, None]

    def batches(self, epoch: int) -> list[Array]:
        """The keys of each step of an epoch. All members take as many, of nearly equal size."""
        shuffled_keys = [
            generator(self.seed, replicate, epoch).permutation(np.flatnonzero(role == TRAINING))
            for replicate, role in zip(self.members, self.roles, strict=True)
        ]
        most_keys = max(map(len, shuffled_keys))
        steps = max(1, round(most_keys / self.model.batch_size))
        return [_padded([keys[step::steps] for keys in shuffled_keys]) for step in range(steps)]

    def keys(self, role: int) -> Array:
        """Each member's keys that have the role."""
        return _padded([np.flatnonzero(member_roles == role) for member_roles in self.roles])


def runs(keys: Array, width: int) -> Iterator[Array]:
    """Split [member, slot] keys into runs of slots that keep a letter small.

    width: that of the interactive layer.
    """
    size = max(32, _ROWS_AT_ONCE * 16 // (len(keys) * width))
    return (keys[:, start : start + size] for start in range(0, keys.shape[1], size))


def _usual_epochs(model: Vertical, training_keys: int) -> int:
    if model.train_encoder:
        return _END_TO_END_EPOCHS
    steps_an_epoch = max(training_keys / model.batch_size, 1)
    wanted = _USUAL_STEPS / steps_an_epoch
    epochs: float = np.clip(wanted, _FEWEST_USUAL_EPOCHS, MOST_USUAL_EPOCHS)
    return math.ceil(epochs)


def _padded(keys_by_member: list[Array]) -> Array:
    slots = max(1, *map(len, keys_by_member))
    padded = np.full((len(keys_by_member), slots), -1)
    for member, keys in enumerate(keys_by_member):
        padded[member, : len(keys)] = keys
    return padded
