"""A site's patient rows, as numbers."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from fedcohort_core.arrays import Array, unknown


@dataclass(frozen=True)
class Rows:
    """
    values: [row, feature] numbers and level codes; NaN is missing.
    outcome: [row] the class, from 0.
    patient: [row] numbered from 0 without gaps; a row of its own if the study has no id.
    test: [row] whether the study's split column marks it as a test row.
    excluded: how many incomplete rows the study dropped from the export.
    identity: [row] a hash of the identifier; only in a private study that has one.
    attrition: [count or patients, step], if the rows were made from raw records.
    identifier: [row] a hash of the identifier, if there is one, to compare runs by.
    position: [row] the place in the export, if the study drops rows.

    counts: for the steward, what was read and what was set aside, by what it is.
    The last three change no answer, so they are not part of the digest.
    """

    values: Array
    outcome: Array
    patient: Array
    test: Array
    excluded: int = 0
    identity: Array = unknown()
    attrition: Array = unknown()
    identifier: Array = unknown()
    position: Array = unknown()
    counts: dict[str, int] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.outcome)

    @cached_property
    def patients(self) -> int:
        return int(self.patient.max(initial=-1)) + 1

    @cached_property
    def first(self) -> Rows:
        """Each patient's first row."""
        if self.patients == len(self):
            return self
        return self.take(np.unique(self.patient, return_index=True)[1])

    @cached_property
    def shares(self) -> Array:
        """[row]: one over the number of the patient's rows."""
        return np.asarray(1 / np.bincount(self.patient)[self.patient])

    @cached_property
    def digest(self) -> str:
        digest = hashlib.sha256()
        for array in (self.values, self.outcome, self.patient, self.test, self.identity):
            digest.update(np.ascontiguousarray(array).data)
        return digest.hexdigest()

    def by_patient(self, flags: Array) -> Array:
        """flags: [row, ...]. Returns [patient, ...]: whether any of the patient's rows has it."""
        found = np.zeros((self.patients, *flags.shape[1:]), dtype=bool)
        if self.patients == len(self):
            found[self.patient] = flags
        else:
            rows, *others = np.nonzero(flags)
            found[self.patient[rows], *others] = True
        return found

    def usable(self, *, complete: bool) -> Array:
        """[row]: whether it has an outcome, which is otherwise -1, and if asked every feature."""
        known = self.outcome >= 0
        return np.asarray(known & ~np.isnan(self.values).any(axis=1) if complete else known)

    def count_patients(self, chosen: Array) -> int:
        """chosen: [row] flags."""
        return int((chosen if self.patients == len(self) else self.by_patient(chosen)).sum())

    def take(self, chosen: Array) -> Rows:
        patient = np.unique(self.patient[chosen], return_inverse=True)[1]
        identity, identifier = (
            part[chosen] if part.size else part for part in (self.identity, self.identifier)
        )
        values, outcome, test = (part[chosen] for part in (self.values, self.outcome, self.test))
        return Rows(values, outcome, patient, test, identity=identity, identifier=identifier)


def concatenate(parts: Sequence[Rows]) -> Rows:
    offsets = np.cumsum([0, *(part.patients for part in parts)])
    return Rows(
        np.concatenate([part.values for part in parts]),
        np.concatenate([part.outcome for part in parts]),
        np.concatenate([part.patient + start for part, start in zip(parts, offsets, strict=False)]),
        np.concatenate([part.test for part in parts]),
    )
