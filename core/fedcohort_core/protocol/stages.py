"""A stage: the part of a study that one method carries out."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fedcohort_core.study.study import Arm


# The most parameters that one message holds. More replicates than that go in chunks.
MESSAGE_VALUES = 2**21


@dataclass(frozen=True)
class Stage:
    """What a method works on, under the name by which messages, logs and checkpoints know it.

    kind: the method's. activity: what it is doing, as progress and errors tell it.
    fits_model: whether it is a part of fitting `model`, and not of testing it.
    subgroup: the place among the study's subgroups of the one that it tests, if it does.
    """

    kind: str
    activity: str
    replicates: range
    model: str = ""
    arm: Arm = "federated"
    fits_model: bool = False
    subgroup: int | None = None

    @cached_property
    def name(self) -> str:
        """What tells it from every other stage of the study."""
        if self.fits_model:
            return f"{self.kind}.{self.model}.{self.replicates.start}"
        if self.subgroup is not None:
            return f"{self.kind}.{self.model}.{self.subgroup}"
        return f"{self.kind}.{self.model}.{self.arm}" if self.model else self.kind


def count_in_a_message(values: int) -> int:
    """How many things of that many values each fit in one message. It may be none."""
    return MESSAGE_VALUES // values


def in_chunks(replicates: range, size: int) -> list[range]:
    """The replicates in runs of that size, or one by one if it is 0."""
    size = max(size, 1)
    return [replicates[start : start + size] for start in range(0, len(replicates), size)]
