"""What a party brings to a vertical study."""

import hashlib
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from fedcohort_core.arrays import Array, Arrays, unknown
from fedcohort_core.site.rows import Rows
from fedcohort_core.site.site import MIN_CELL, Memory
from fedcohort_strategies.designs.vertical.study import VerticalStudy

# Between the identifier and the visit in a key.
SEPARATOR = "\x1f"


@dataclass(frozen=True)
class PartyRows(Rows):
    """A party's rows, with what matches them to the other party's, and any scans.

    keys: [row], the identifier and any visit, as they are compared with the other party's.
    identifiers: [row], as written.
    images: [row, channel, height, width], if the party has scans.
    scanned: [row], false where the scan's cell is empty.
    """

    keys: list[str] = field(default_factory=list)
    identifiers: list[str] = field(default_factory=list)
    images: Array = unknown()
    scanned: Array = unknown()

    @cached_property
    def digest(self) -> str:
        digest = hashlib.sha256(repr((super().digest, self.keys)).encode())
        digest.update(np.ascontiguousarray(self.images).data)
        return digest.hexdigest()


@dataclass(frozen=True)
class Party:
    """One of the two parties of a vertical study, with its rows and its secret.

    name: as the study spells it.
    memory: outlives a crash, until the run ends.
    """

    study: VerticalStudy
    name: str
    rows: PartyRows
    secret: bytes
    memory: Memory = field(default_factory=dict[str, Arrays])
    min_cell: int = MIN_CELL

    @cached_property
    def terms(self) -> Array:
        """The terms of its table features, as [row, term]. NaN is missing."""
        return self.study.table_of(self.name).encoding.encode(self.rows.values, np.empty(0))
