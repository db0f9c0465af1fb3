"""What a method's site half works on: one site's rows, their roles, and what it has been told."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

from fedcohort_core.arrays import Array, Arrays, pack, unpack
from fedcohort_core.site.neighbours import Neighbours
from fedcohort_core.site.rows import Rows
from fedcohort_core.site.splits import TEST, kept_in_training
from fedcohort_core.study.encoding import Scaling, standardise
from fedcohort_core.study.study import Study

if TYPE_CHECKING:
    from fedcohort_core.site.blinding import Blinding
    from fedcohort_core.site.randomness import Randomness

MIN_CELL = 10
_SLAB_VALUES = 2**18
_CACHED_VALUES = 2**27


class Memory(Protocol):
    """Arrays that outlive a message. They stay at the site."""

    def __getitem__(self, key: str, /) -> Arrays: ...
    def __setitem__(self, key: str, arrays: Arrays, /) -> None: ...


class _Cached(NamedTuple):
    """A value, with the key that it was made for."""

    key: Hashable
    value: Any


class Site:
    """One site's rows and splits, with what the run has told it so far.

    place: in the order of the sites' names. drawn_roles: [replicate, row], from the secret
    unless given. roles: the same, but with any class that is too rare to test kept in training.
    parts: where each hospital's rows start, and the end, if this is the pooled site.
    randomness: in a private study, that of the exchange being answered.
    shared_key: the one that all sites have and the coordinator lacks; empty for a site alone.
    """

    def __init__(
        self,
        study: Study,
        rows: Rows,
        secret: bytes,
        *,
        memory: Memory | None = None,
        place: int = 0,
        roles: Array | None = None,
        parts: list[int] | None = None,
        min_cell: int = MIN_CELL,
    ) -> None:
        self.study = study
        self.rows = rows
        self.secret = secret
        self.min_cell = min_cell
        self.memory: Memory = {} if memory is None else memory
        self.place = place
        self._parts = parts or [0, len(rows)]
        self.drawn_roles = study.draw_roles(rows, secret, place) if roles is None else roles
        self.roles = self.drawn_roles
        with suppress(KeyError):
            untested = self.memory["untested"]["classes"]
            self.roles = kept_in_training(study, rows, self.drawn_roles, untested)
        self.randomness: Randomness | None = None
        self.shared_key = b""
        self._inputs: dict[int, Array] = {}
        self._slots: dict[str, _Cached] = {}

    @cached_property
    def truth(self) -> Array:
        """What a model's scores are judged against, as [row, output]."""
        return self.study.outcome.truth(self.rows)

    @cached_property
    def shared_terms(self) -> Array | None:
        """The terms that all replicates share, [row, term]; or None if each builds its own."""
        encoding = self.study.encoding
        values = self.rows.values
        no_quantiles = np.empty(0)
        if encoding.targets or self.study.preprocessing.impute == "knn":
            return None
        if encoding.lacks_a_part(values, no_quantiles).any():
            return None
        return encoding.encode(values, no_quantiles)

    def terms(
        self,
        replicate: int,
        quantiles: Array,
        rows: Array | slice = slice(None),
        mean: Array | None = None,
    ) -> Array:
        """A replicate's terms before standardising, as [row, term], in which NaN is missing.

        Test rows get no neighbours, as new patients will not.
        mean: [term], as in `Encoding.encode`.
        """
        if self.shared_terms is not None:
            return self.shared_terms[rows]
        training = self.roles[replicate] != TEST
        filled = None
        if self.study.preprocessing.impute == "knn" and training[rows].any():
            filled = self._neighbours.fill(training)[rows]
        return self.study.encoding.encode(
            self.rows.values[rows], quantiles[replicate], filled, mean
        )

    def inputs(self, replicate: int, rows: Array | slice = slice(None)) -> Array:
        """What a replicate's model is given: its terms standardised and imputed, [row, term]."""
        scaling = self.scaling
        mean = scaling.mean[replicate]
        fill = None if scaling.imputes_built_terms else mean
        terms = self.terms(replicate, scaling.quantiles, rows, fill)
        return standardise(terms, mean, scaling.factor[replicate])

    def kept_inputs(self, replicate: int) -> Array:
        """A replicate's inputs in single precision, which are cached while a budget lasts."""
        if (inputs := self._inputs.get(replicate)) is None:
            inputs = self.inputs(replicate).astype(np.float32)
            if len(self._inputs) * inputs.size < _CACHED_VALUES:
                self._inputs[replicate] = inputs
        return inputs

    @cached_property
    def scaling(self) -> Scaling:
        """The federation's means and spreads. Raises KeyError until they have been adopted."""
        return unpack(Scaling, self.memory["scaling"])

    def adopt(self, scaling: Scaling) -> None:
        """Take the federation's means and spreads, and drop all that rested on earlier ones."""
        self.memory["scaling"] = pack(scaling)
        self.scaling = scaling
        self._inputs.clear()
        self._slots.clear()

    def keep_in_training(self, classes: Array) -> None:
        """Never test the flagged classes. This must come before anything uses the roles."""
        if classes.any():
            self.memory["untested"] = {"classes": classes}
            self.roles = kept_in_training(self.study, self.rows, self.drawn_roles, classes)

    def blinding(self, *labels: object) -> Blinding:
        """The random numbers that hide counts in the exchange that the labels name."""
        # Imported here because `check` and `predict` have no use for SciPy.
        from fedcohort_core.site.blinding import Blinding

        return Blinding(self.shared_key, *labels, place=self.place, sites=self.study.sites)

    @cached_property
    def alone(self) -> Site:
        """The same rows and splits, knowing nothing of the federation."""
        study = self.study.with_site_count(0)
        site = Site(study, self.rows, self.secret, roles=self.roles[: study.replicates])
        site.shared_terms = self.shared_terms
        if study.preprocessing.impute == "knn":
            site._neighbours = self._neighbours
        return site

    def cached[T](self, slot: str, key: Hashable, make: Callable[[], T]) -> T:
        """Return what `make` makes, and keep it until the slot is asked for another key."""
        if slot in self._slots and self._slots[slot].key != key:
            # First, so that the old value and the new are never both in memory.
            del self._slots[slot]
        if slot not in self._slots:
            self._slots[slot] = _Cached(key, make())
        return self._slots[slot].value  # type: ignore[no-any-return]

    def forget(self, slot: str) -> None:
        """Drop what `cached` keeps in that slot."""
        self._slots.pop(slot, None)

    def slabs(self, width: int = 1) -> Iterator[slice]:
        """The rows in runs that fit the cache, with their terms or `width` other values each."""
        size = max(256, _SLAB_VALUES // max(width, len(self.study.encoding.terms)))
        return (slice(start, start + size) for start in range(0, len(self.rows), size))

    @cached_property
    def _neighbours(self) -> Neighbours:
        return Neighbours(self.study, self.rows, self._parts)
