"""Turns a run's patients into sets of keyed 64-bit hashes, to compare with another run's."""

import hmac
import json

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from fedcohort_core.arrays import Array
from fedcohort_core.site.rows import Rows
from fedcohort_core.study.study import Study

_SLAB_ROWS = 2**13


class PatientSets:
    """Hashes a site's patients in each of the ways by which another run could know them.

    Each method takes [row] flags that choose whole patients, and returns sorted hashes.
    """

    def __init__(self, study: Study, rows: Rows, secret: bytes) -> None:
        self._rows = rows
        self._secret = secret
        self.id_column = (study.id or "").strip().casefold() if rows.identifier.size else ""
        names = [name.strip().casefold() for name in study.features]
        self.columns = json.dumps([sorted(names), study.outcome.column.strip().casefold()])
        self._row_hashes = _row_hashes(rows, np.argsort(names))

    def identifiers(self, chosen: Array) -> Array:
        """Hash each chosen patient's identifier."""
        return self._keyed(self._identifiers(chosen), self.id_column)

    def row_counts(self, chosen: Array) -> Array:
        """Hash each chosen patient's identifier together with their number of rows.

        Where every patient has one row it equals `identifiers`, and so is stored only once.
        """
        further_rows = np.bincount(self._rows.patient)[self._rows.by_patient(chosen)] - 1
        return self._keyed(self._identifiers(chosen), self.id_column, further_rows)

    def contents(self, chosen: Array) -> Array:
        """Hash each chosen patient's values and outcomes. Equal patients are numbered apart."""
        totals = np.zeros(self._rows.patients, np.uint64)
        np.add.at(totals, self._rows.patient, self._row_hashes)
        totals = np.sort(totals[self._rows.by_patient(chosen)])
        equals_before = np.arange(len(totals)) - totals.searchsorted(totals)
        return self._keyed(totals, self.columns, equals_before)

    def positions(self, chosen: Array) -> Array:
        """Hash each chosen row's place in the export."""
        position = self._rows.position
        places = position[chosen] if position.size else np.flatnonzero(chosen)
        return self._keyed(places, "")

    def _identifiers(self, chosen: Array) -> Array:
        identifiers = np.zeros(self._rows.patients, np.uint64)
        identifiers[self._rows.patient] = self._rows.identifier
        return np.asarray(identifiers[self._rows.by_patient(chosen)])

    def _keyed(self, words: Array, label: str, numbers: Array | int = 0) -> Array:
        """Hash each 64-bit word with its number, under a key that the label picks."""
        key = hmac.digest(self._secret, json.dumps(["patient sets", label]).encode(), "sha256")
        blocks = np.empty((len(words), 2), "<u8")
        blocks[:, 0] = words
        blocks[:, 1] = numbers
        # One AES block for each member: a pseudorandom function, not an encryption.
        hashes = Cipher(algorithms.AES(key), modes.ECB()).encryptor().update(blocks.tobytes())
        first_halves = np.frombuffer(hashes, "<u8")[::2]
        return np.sort(first_halves)


def _row_hashes(rows: Rows, feature_order: Array) -> Array:
    """Hash each row's outcome and values, whatever order the study lists the features in."""
    hashes = _mixed(rows.outcome.astype(np.uint64) + 1)
    for start in range(0, len(rows), _SLAB_ROWS):
        slab = slice(start, start + _SLAB_ROWS)
        # Adding zero and replacing NaN leave each value with only one pattern of bits.
        values = np.ascontiguousarray(rows.values[slab].T, dtype=float) + 0.0
        values[np.isnan(values)] = np.inf
        for column in values.view(np.uint64)[feature_order]:
            hashes[slab] = _mixed(hashes[slab] ^ column)
    return hashes


def _mixed(words: Array) -> Array:
    """Apply the finaliser of SplitMix64, through which every bit of a word moves every other."""
    words = (words ^ (words >> 30)) * 0xBF58476D1CE4E5B9
    words = (words ^ (words >> 27)) * 0x94D049BB133111EB
    return np.asarray(words ^ (words >> 31))
