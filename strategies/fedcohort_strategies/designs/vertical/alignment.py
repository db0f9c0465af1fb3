"""Finding the common patients. Each party learns them, and about how many the other has.

A key is what the parties match rows by: a patient's identifier, and any visit.
"""

import random
import secrets
from dataclasses import dataclass
from functools import cached_property
from itertools import compress

import numpy as np

from fedcohort_core import arrays
from fedcohort_core.arrays import Array
from fedcohort_core.protocol.refusals import Refusal, RefusedError
from fedcohort_strategies.designs.vertical.conversation import Line, Part
from fedcohort_strategies.designs.vertical.encryption import psi
from fedcohort_strategies.designs.vertical.party import SEPARATOR

# A party's keys are filled up to a multiple of this many.
_KEYS_A_BUCKET = 50
_MAX_DIGITS = 64


@dataclass(frozen=True)
class Alignment:
    """The keys that the parties have in common, and which of this party's rows have them.

    keys: in the same order at both parties. key: [row], its place among those, or -1.
    """

    keys: list[str]
    key: Array

    @classmethod
    def of(cls, common_keys: list[str], row_keys: list[str]) -> Alignment:
        """Put the common keys in order, and find each row's key among them."""
        place_of = {key: place for place, key in enumerate(sorted(common_keys))}
        row_places = np.array([place_of.get(key, -1) for key in row_keys], dtype=int)
        return cls(list(place_of), row_places)

    @cached_property
    def patient(self) -> Array:
        """The patient of each common key, numbered from 0."""
        number_of: dict[str, int] = {}
        numbers = [number_of.setdefault(_identifier(key), len(number_of)) for key in self.keys]
        return np.array(numbers, dtype=int)

    @property
    def patients(self) -> int:
        """The number of patients in common."""
        return int(self.patient.max(initial=-1)) + 1

    def rows_of(self, keys: Array) -> tuple[Array, Array]:
        """Find this party's rows for batches of keys, of which each may have several rows.

        keys: [replicate, slot], with -1 for none.
        Returns the rows and the slot of each, [replicate, row], with -1 past the last.
        """
        sorted_rows, key_starts, rows_a_key = self._rows_by_key
        rows_a_slot = np.where(keys >= 0, rows_a_key[keys], 0)
        most_rows = max(int(rows_a_slot.sum(axis=1).max()), 1)
        rows = np.full((len(keys), most_rows), -1)
        slots = np.full((len(keys), most_rows), -1)
        for replicate, counts in enumerate(rows_a_slot):
            slot = np.repeat(np.arange(len(counts)), counts)
            slot_starts = counts.cumsum() - counts
            place_in_slot = np.arange(len(slot)) - slot_starts[slot]
            key = keys[replicate, slot]
            rows[replicate, : len(slot)] = sorted_rows[key_starts[key] + place_in_slot]
            slots[replicate, : len(slot)] = slot
        return rows, slots

    @cached_property
    def _rows_by_key(self) -> tuple[Array, Array, Array]:
        """The rows sorted by key, and [key] where each one's rows start and how many they are."""
        sorted_rows = np.argsort(self.key, kind="stable")
        # The first count is of the rows with no common key, which also sort first.
        counts = np.bincount(self.key + 1, minlength=len(self.keys) + 1)
        return sorted_rows, counts.cumsum()[:-1], counts[1:]


def as_holder(line: Line, row_keys: list[str]) -> Part[Alignment]:
    """The holder's part in the intersection: it compares the twice-blinded keys of both."""
    blinder = psi.Blinder()
    keys = _shuffled(row_keys)
    line.say(arrays.named(blinded=blinder.blind(keys), lengths=_lengths(row_keys)))
    reply = yield from line.hear()
    key_of_point = dict(zip(psi.listed(reply["twice"]), keys, strict=True))
    partner_points = psi.listed(blinder.blind_again(reply["blinded"]))
    matches = [point in key_of_point for point in partner_points]
    line.say({"matches": np.array(matches, dtype=bool)})
    common_keys = [key_of_point[point] for point in compress(partner_points, matches)]
    return Alignment.of(common_keys, row_keys)


def as_partner(line: Line, row_keys: list[str]) -> Part[Alignment]:
    """The partner's part in the intersection: it blinds both sets, and is told its matches."""
    blinder = psi.Blinder()
    keys = _shuffled(row_keys)
    letter = yield from line.hear()
    holder_lengths = letter["lengths"]
    partner_lengths = _lengths(row_keys)
    if _lost_zeros(holder_lengths, partner_lengths) or _lost_zeros(partner_lengths, holder_lengths):
        raise RefusedError(
            Refusal.LEADING_ZEROS,
            "One party's identifiers are numbers with leading zeros, and the other's have none.",
        )
    line.say({"twice": blinder.blind_again(letter["blinded"]), "blinded": blinder.blind(keys)})
    reply = yield from line.hear()
    common_keys = list(compress(keys, reply["matches"]))
    return Alignment.of(common_keys, row_keys)


def _identifier(key: str) -> str:
    identifier, _, _ = key.partition(SEPARATOR)
    return identifier


def _shuffled(keys: list[str]) -> list[str]:
    """The distinct keys and some decoys, in a random order.

    Without decoys, a letter's size would give the coordinator the exact count.
    """
    distinct = list(set(keys))
    decoy_count = -len(distinct) % _KEYS_A_BUCKET
    distinct += [SEPARATOR + secrets.token_hex() for _ in range(decoy_count)]
    random.SystemRandom().shuffle(distinct)
    return distinct


def _lengths(keys: list[str]) -> Array:
    """Flag the lengths that occur among the identifiers, if all of them are numbers.

    Returns [without or with leading zeros, count of the other digits].
    """
    identifiers = {_identifier(key) for key in keys}
    occurs = np.zeros((2, _MAX_DIGITS), dtype=bool)
    if all(number.isdigit() and len(number) < _MAX_DIGITS for number in identifiers):
        for number in identifiers:
            is_padded = len(number) > 1 and number[0] == "0"
            occurs[int(is_padded), len(number.lstrip("0"))] = True
    return occurs


def _lost_zeros(lengths: Array, other_lengths: Array) -> bool:
    """Whether the other has no leading zero, but numbers so short that the one always pads them."""
    bare, padded = lengths
    other_bare, other_padded = other_lengths
    always_padded = padded & ~bare
    return not other_padded.any() and bool((other_bare & always_padded).any())
