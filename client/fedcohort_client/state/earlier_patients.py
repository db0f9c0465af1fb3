"""The refusal of a run on nearly the same patients as an earlier one, of any study.

The totals of two such runs differ by the rows of the few patients who are in only one of them, or
whose values changed in between. So a site records each group that it has summed over: all its
patients and, with a split column, its training patients and its test patients.

Patients are recognised by their identifiers if both runs have the same column of them. Otherwise
they are recognised by their values and outcomes, if both runs read the same columns in the same way
and most agree. Failing that, they are recognised by their places in the export.
"""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Literal, NamedTuple

import numpy as np
from pydantic import BaseModel, TypeAdapter

from fedcohort_client.state.patient_sets import PatientSets
from fedcohort_client.state.store import Store
from fedcohort_core.arrays import Array
from fedcohort_core.protocol.refusals import Refusal, RefusedError
from fedcohort_core.site.rows import Rows
from fedcohort_core.study.study import Study
from fedcohort_strategies.designs.vertical.study import VerticalStudy

_FACT = "patient groups"

type _Kind = Literal["identifiers", "row_counts", "contents", "positions"]


class Group(BaseModel, frozen=True):
    """Patients whom a run sums over.

    dictionary: a digest of how the study turns cells into values.
    identifiers, row_counts, contents, positions: the names of its sets of hashes. The first two
        are empty if it has no `id_column`.
    """

    id_column: str
    columns: str
    dictionary: str
    identifiers: str
    row_counts: str
    contents: str
    positions: str


class _Record(BaseModel):
    """A group, with the study and the day of the first run that summed over it."""

    study: str
    day: str
    group: Group


_RECORDS = TypeAdapter(list[_Record])


class _Overlap(NamedTuple):
    """How many members two sets share, and how many each has alone."""

    shared: int
    only_now: int
    only_earlier: int

    @property
    def added_or_removed(self) -> int:
        """The members that are in only one of the sets."""
        return self.only_now + self.only_earlier

    @property
    def changed(self) -> int:
        """The fewest patients who explain it, since one who changes leaves a member in each set."""
        return max(self.only_now, self.only_earlier)


@dataclass
class EarlierPatients:
    """Compares one study's rows with what the store has recorded, and adds them to it."""

    store: Store
    study: Study
    rows: Rows
    min_cell: int

    def __post_init__(self) -> None:
        self._records = _RECORDS.validate_json(self.store.fact(_FACT) or "[]")
        self._groups: dict[str, Group] = {}
        self._sets: dict[str, Array] = {}

    def require_distinct(self) -> None:
        """Raise RefusedError if a new group differs from a recorded one by a few patients."""
        if self._is_exempt or not self._records:
            return
        for who, group in self._current_groups().items():
            if self._is_recorded(group, "contents"):
                continue
            for record in self._records:
                for kind, patients in self._differences(group, record.group):
                    if 0 < patients < self.min_cell and not self._is_recorded(group, kind):
                        raise self._refusal(who, patients, record)

    def record(self) -> None:
        """Add this run's groups to the store, within a transaction that the caller has begun."""
        if self._is_exempt:
            return
        recorded = {record.group for record in self._records}
        day = datetime.now(UTC).date()
        new_groups = [group for group in self._current_groups().values() if group not in recorded]
        if new_groups:
            for name, hashes in self._sets.items():
                self.store.add_patient_set(name, hashes.tobytes())
            self._records += [
                _Record(study=self.study.name, day=str(day), group=group) for group in new_groups
            ]
            self.store.set_fact(_FACT, _RECORDS.dump_json(self._records).decode())

    @property
    def _is_exempt(self) -> bool:
        """A private study's noise hides any one patient, and a vertical study sends no sums."""
        return self.study.noised or isinstance(self.study, VerticalStudy)

    def _is_recorded(self, group: Group, kind: _Kind) -> bool:
        """Whether an earlier run had this very set, which the steward then need not agree to."""
        return any(getattr(record.group, kind) == getattr(group, kind) for record in self._records)

    def _current_groups(self) -> dict[str, Group]:
        """This run's groups, by what the steward would call them."""
        if not self._groups:
            test = self.rows.test
            sets = PatientSets(self.study, self.rows, self.store.secret)
            members = {"patients": np.ones(len(test), bool)}
            if test.any():
                members |= {"training patients": ~test, "test patients": test}
            self._groups = {
                who: self._group(sets, chosen) for who, chosen in members.items() if chosen.any()
            }
        return self._groups

    def _group(self, sets: PatientSets, chosen: Array) -> Group:
        dictionary = self.study.model_dump_json(
            include={"id", "missing", "outcome", "features", "cohort"}, exclude_defaults=True
        )
        return Group(
            id_column=sets.id_column,
            columns=hashlib.sha256(sets.columns.encode()).hexdigest(),
            dictionary=hashlib.sha256(dictionary.encode()).hexdigest(),
            identifiers=self._named(sets.identifiers(chosen)) if sets.id_column else "",
            row_counts=self._named(sets.row_counts(chosen)) if sets.id_column else "",
            contents=self._named(sets.contents(chosen)),
            positions=self._named(sets.positions(chosen)),
        )

    def _named(self, hashes: Array) -> str:
        """Name a set of hashes by its digest, and hold it for `record`."""
        name = hashlib.sha256(hashes.data).hexdigest()
        self._sets[name] = hashes
        return name

    def _differences(self, now: Group, earlier: Group) -> Iterator[tuple[_Kind, int]]:
        """Each kind of set that can be compared, and the patients by whom the groups differ."""
        same_identifiers = bool(now.id_column) and now.id_column == earlier.id_column
        if same_identifiers:
            patients = self._overlap(now.identifiers, earlier.identifiers).added_or_removed
            yield "identifiers", patients
            if 0 < patients < self.min_cell:
                return
            if not patients:
                yield "row_counts", self._overlap(now.row_counts, earlier.row_counts).changed
        if now.columns == earlier.columns:
            contents = self._overlap(now.contents, earlier.contents)
            yield "contents", contents.changed
            if now.dictionary == earlier.dictionary and contents.shared > contents.changed:
                return
        if not same_identifiers:
            yield "positions", self._overlap(now.positions, earlier.positions).added_or_removed

    def _overlap(self, now: str, earlier: str) -> _Overlap:
        hashes = self._sets[now]
        if now == earlier:
            return _Overlap(len(hashes), 0, 0)
        earlier_hashes: Array = np.frombuffer(self.store.patient_set(earlier), "<u8")
        # The sets are sorted, so a shared hash is at the place where it would be inserted.
        candidates: Array = earlier_hashes.take(earlier_hashes.searchsorted(hashes), mode="clip")
        shared = int(np.count_nonzero(candidates == hashes))
        return _Overlap(shared, len(hashes) - shared, len(earlier_hashes) - shared)

    def _refusal(self, who: str, patients: int, earlier: _Record) -> RefusedError:
        return RefusedError(
            Refusal.NEARLY_SAME_PATIENTS,
            f"This study's {who} differ by only {patients} (added, removed or with other values) "
            f'from those for whom this site answered in the study "{earlier.study}" on '
            f"{earlier.day}. By subtracting one run's totals from the other's, the coordinator or "
            "another site could read their rows. Use the same patients as then, or wait until "
            f"at least {self.min_cell} differ. If you agree to the run as it is, start the client "
            "with --new-run.",
        )
