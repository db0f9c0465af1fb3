"""A site's patient rows, as numbers."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from fedcohort_core.arrays import Array, unknown


@dataclass(frozen=True)
class Rows:
    """A table of patient rows, in which a patient may have several.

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
        """The number of distinct patients."""
        return int(self.patient.max(initial=-1)) + 1

    @cached_property
    def first(self) -> Rows:
        """Each patient's first row."""
        if self.patients == len(self):
            return self
        _, first_rows = np.unique(self.patient, return_index=True)
        return self.take(first_rows)

    @cached_property
    def shares(self) -> Array:
        """Each row's share of its patient: one over the number of that patient's rows."""
        return np.asarray(1 / np.bincount(self.patient)[self.patient])

    @cached_property
    def digest(self) -> str:
        """A hash of the rows, by which a change to the data is noticed."""
        digest = hashlib.sha256()
        for array in (self.values, self.outcome, self.patient, self.test, self.identity):
            digest.update(np.ascontiguousarray(array).data)
        return digest.hexdigest()

    def by_patient(self, flags: Array) -> Array:
        """Whether any of each patient's rows has a flag.

        flags: [row, ...]. Returns [patient, ...].
        """
        patient_flags = np.zeros((self.patients, *flags.shape[1:]), dtype=bool)
        if self.patients == len(self):
            patient_flags[self.patient] = flags
        else:
            rows, *other_axes = np.nonzero(flags)
            patient_flags[self.patient[rows], *other_axes] = True
        return patient_flags

    def usable(self, *, complete: bool) -> Array:
        """Whether each row has an outcome, which is otherwise -1, and if asked every feature."""
        is_usable: Array = self.outcome >= 0
        if complete:
            is_usable &= ~np.isnan(self.values).any(axis=1)
        return is_usable

    def count_patients(self, chosen: Array) -> int:
        """The number of patients who have a chosen row. chosen: [row] flags."""
        if self.patients == len(self):
            return int(chosen.sum())
        return int(self.by_patient(chosen).sum())

    def take(self, chosen: Array) -> Rows:
        """The chosen rows, with their patients numbered afresh. chosen: flags or indices."""
        _, patient = np.unique(self.patient[chosen], return_inverse=True)
        return Rows(
            values=self.values[chosen],
            outcome=self.outcome[chosen],
            patient=patient,
            test=self.test[chosen],
            identity=self.identity[chosen] if self.identity.size else self.identity,
            identifier=self.identifier[chosen] if self.identifier.size else self.identifier,
        )


def concatenate(parts: Sequence[Rows]) -> Rows:
    """Join several sites' rows into one table, keeping their patients distinct."""
    offsets = np.cumsum([0, *(part.patients for part in parts)])
    renumbered = [part.patient + offset for part, offset in zip(parts, offsets, strict=False)]
    return Rows(
        values=np.concatenate([part.values for part in parts]),
        outcome=np.concatenate([part.outcome for part in parts]),
        patient=np.concatenate(renumbered),
        test=np.concatenate([part.test for part in parts]),
    )
