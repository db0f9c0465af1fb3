"""Finding the common patients. Each party learns them, and about how many the other has."""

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

_BUCKET, _DIGITS = 50, 64


@dataclass(frozen=True)
class Alignment:
    """keys: those in common, in the same order at both parties. key: [own row] which, or -1."""

    keys: list[str]
    key: Array

    @classmethod
    def of(cls, common: list[str], own: list[str]) -> Alignment:
        place = {key: at for at, key in enumerate(sorted(common))}
        return cls(list(place), np.array([place.get(key, -1) for key in own], dtype=int))

    @cached_property
    def patient(self) -> Array:
        """[key], numbered from 0."""
        seen: dict[str, int] = {}
        names = (key.partition(SEPARATOR)[0] for key in self.keys)
        return np.array([seen.setdefault(name, len(seen)) for name in names], dtype=int)

    @property
    def patients(self) -> int:
        return int(self.patient.max(initial=-1)) + 1

    def rows_of(self, keys: Array) -> tuple[Array, Array]:
        """keys: [replicate, slot], with -1 for none.

        Returns their own rows and the slot of each, [replicate, row], with -1 past the last.
        """
        order, starts, sizes = self._grouped
        counts = np.where(keys >= 0, sizes[keys], 0)
        rows, slots = np.full((2, len(keys), max(int(counts.sum(axis=1).max()), 1)), -1)
        for line, slot, own, count in zip(rows, slots, keys, counts, strict=True):
            which = np.repeat(np.arange(len(own)), count)
            within = np.arange(len(which)) - (count.cumsum() - count)[which]
            line[: len(which)], slot[: len(which)] = order[starts[own[which]] + within], which
        return rows, slots

    @cached_property
    def _grouped(self) -> tuple[Array, Array, Array]:
        sizes = np.bincount(self.key + 1, minlength=len(self.keys) + 1)
        return np.argsort(self.key, kind="stable"), sizes.cumsum()[:-1], sizes[1:]


def as_holder(line: Line, own: list[str]) -> Part[Alignment]:
    blinder, keys = psi.Blinder(), _shuffled(own)
    line.say(arrays.named(blinded=blinder.blind(keys), lengths=_lengths(own)))
    reply = yield from line.hear()
    ours = dict(zip(psi.listed(reply["twice"]), keys, strict=True))
    theirs = psi.listed(blinder.blind_again(reply["blinded"]))
    line.say({"matches": np.array([point in ours for point in theirs], dtype=bool)})
    return Alignment.of([ours[point] for point in theirs if point in ours], own)


def as_partner(line: Line, own: list[str]) -> Part[Alignment]:
    blinder, keys = psi.Blinder(), _shuffled(own)
    letter = yield from line.hear()
    both = letter["lengths"], _lengths(own)
    if _lost_zeros(*both) or _lost_zeros(*both[::-1]):
        raise RefusedError(
            Refusal.LEADING_ZEROS,
            "One party's identifiers are numbers with leading zeros, and the other's have none.",
        )
    line.say({"twice": blinder.blind_again(letter["blinded"]), "blinded": blinder.blind(keys)})
    return Alignment.of(list(compress(keys, (yield from line.hear())["matches"])), own)


def _shuffled(keys: list[str]) -> list[str]:
    """Filled up with decoys, or a letter's size would give the coordinator the exact count."""
    distinct = list(set(keys))
    distinct += [SEPARATOR + secrets.token_hex() for _ in range(-len(distinct) % _BUCKET)]
    random.SystemRandom().shuffle(distinct)
    return distinct


def _lengths(keys: list[str]) -> Array:
    """[without or with leading zeros, other digits]: which occur, if all are numbers."""
    names = {key.partition(SEPARATOR)[0] for key in keys}
    found = np.zeros((2, _DIGITS), dtype=bool)
    if all(name.isdigit() and len(name) < _DIGITS for name in names):
        for padded, digits in {
            (len(name) > 1 and name[0] == "0", len(name.lstrip("0"))) for name in names
        }:
            found[int(padded), digits] = True
    return found


def _lost_zeros(one: Array, other: Array) -> bool:
    """Whether the other has no leading zero, but numbers so short that the one always pads them."""
    return not other[1].any() and bool((other[0] & one[1] & ~one[0]).any())
