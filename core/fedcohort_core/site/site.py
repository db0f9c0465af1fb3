"""What a method's site half works on: one site's rows, their roles, and what it has been told."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from fedcohort_core.arrays import Array, Arrays, pack, unpack
from fedcohort_core.site.neighbours import Neighbours
from fedcohort_core.site.rows import Rows
from fedcohort_core.site.splits import TEST, assign_roles, generator, kept_in_training
from fedcohort_core.study.encoding import Scaling, standardise
from fedcohort_core.study.study import Study
from fedcohort_strategies.dense import balance
from fedcohort_strategies.dense.network import targets

if TYPE_CHECKING:
    from fedcohort_core.site.blinding import Blinding
    from fedcohort_core.site.randomness import Randomness
    from fedcohort_strategies.dense.learner import Learner
    from fedcohort_strategies.designs.private.training.learner import PrivateLearner

MIN_CELL = 10
_SLAB_VALUES = 2**18
_CACHED_VALUES = 2**27


class Memory(Protocol):
    """Arrays that outlive a message. They stay at the site."""

    def __getitem__(self, key: str, /) -> Arrays: ...
    def __setitem__(self, key: str, arrays: Arrays, /) -> None: ...


class Site:
    """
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
        self.study, self.rows, self.secret, self.min_cell = study, rows, secret, min_cell
        self.memory: Memory = {} if memory is None else memory
        self.place, self._parts = place, parts or [0, len(rows)]
        self.drawn_roles = assign_roles(study, rows, secret, place) if roles is None else roles
        self.roles = self.drawn_roles
        with suppress(KeyError):
            untested = self.memory["untested"]["classes"]
            self.roles = kept_in_training(study, rows, self.drawn_roles, untested)
        self.randomness: Randomness | None = None
        self.shared_key = b""
        self._inputs: dict[int, Array] = {}
        self._slots: dict[str, tuple[Hashable, Any]] = {}

    @cached_property
    def truth(self) -> Array:
        """[row, output]"""
        return targets(self.rows.outcome, self.study.outcome.outputs)

    @cached_property
    def shared_terms(self) -> Array | None:
        """[row, term], unless the replicates' terms differ by what they learn from their rows."""
        encoding, values, no_quantiles = self.study.encoding, self.rows.values, np.empty(0)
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
        """[row, term]; NaN is missing. Test rows get no neighbours, as new patients will not.

        mean: [term], as in `Encoding.encode`.
        """
        if self.shared_terms is not None:
            return self.shared_terms[rows]
        training, filled = self.roles[replicate] != TEST, None
        if self.study.preprocessing.impute == "knn" and training[rows].any():
            filled = self._neighbours.fill(training)[rows]
        return self.study.encoding.encode(
            self.rows.values[rows], quantiles[replicate], filled, mean
        )

    def inputs(self, replicate: int, rows: Array | slice = slice(None)) -> Array:
        """[row, term], standardised and imputed."""
        scaling, mean = self.scaling, self.scaling.mean[replicate]
        fill = None if scaling.imputes_built_terms else mean
        terms = self.terms(replicate, scaling.quantiles, rows, fill)
        return standardise(terms, mean, scaling.factor[replicate])

    def kept_inputs(self, replicate: int) -> Array:
        """`inputs` in single precision, kept for as many replicates as a budget allows."""
        if (inputs := self._inputs.get(replicate)) is None:
            inputs = self.inputs(replicate).astype(np.float32)
            if len(self._inputs) * inputs.size < _CACHED_VALUES:
                self._inputs[replicate] = inputs
        return inputs

    def counts(self, model: str) -> Array:
        """[replicate, row]: how often each row counts in training, after any balancing."""
        return self.cached("counts", model, lambda: self._counts(model))

    @cached_property
    def scaling(self) -> Scaling:
        return unpack(Scaling, self.memory["scaling"])

    def adopt(self, scaling: Scaling) -> None:
        self.memory["scaling"] = pack(scaling)
        self.scaling = scaling
        self._inputs.clear()
        self._slots.clear()

    def keep_in_training(self, classes: Array) -> None:
        """classes: [class] flags. It must come before anything is worked out from the roles."""
        if classes.any():
            self.memory["untested"] = {"classes": classes}
            self.roles = kept_in_training(self.study, self.rows, self.drawn_roles, classes)

    def blinding(self, *labels: object) -> Blinding:
        """labels: name the exchange, so that no two share their random numbers."""
        # Imported here because `check` and `predict` have no use for SciPy.
        from fedcohort_core.site.blinding import Blinding

        return Blinding(self.shared_key, *labels, place=self.place, sites=self.study.sites)

    def select(self, model: str, terms: Array) -> None:
        self.memory[f"selected.{model}"] = {"terms": terms}
        self._slots.pop("learner", None)

    def selected(self, model: str) -> Array | None:
        """[replicate, term]: those that the model may use, if it selects features."""
        selects = self.study.models[model].select != "none"
        return self.memory[f"selected.{model}"]["terms"] if selects else None

    @cached_property
    def alone(self) -> Site:
        """The same rows and splits, knowing nothing of the federation."""
        study = self.study.with_site_count(0)
        site = Site(study, self.rows, self.secret, roles=self.roles[: study.replicates])
        site.shared_terms = self.shared_terms
        if study.preprocessing.impute == "knn":
            site._neighbours = self._neighbours
        return site

    def learner(self, model: str) -> Learner:
        # Imported here so that only a site that takes gradient steps pays for importing torch.
        from fedcohort_strategies.dense.learner import Learner

        return self.cached("learner", model, lambda: Learner(self, model))

    def private_learner(self, model: str) -> PrivateLearner:
        from fedcohort_strategies.designs.private.training.learner import PrivateLearner

        return self.cached("private learner", model, lambda: PrivateLearner(self, model))

    def cached[T](self, slot: str, key: Hashable, make: Callable[[], T]) -> T:
        """What `make` returns, kept until the slot is asked for another key."""
        if slot not in self._slots or self._slots[slot][0] != key:
            self._slots.pop(slot, None)
            self._slots[slot] = key, make()
        return self._slots[slot][1]  # type: ignore[no-any-return]

    def slabs(self, width: int = 1) -> Iterator[slice]:
        """The rows in runs that fit the cache, with their terms or `width` other values each."""
        size = max(256, _SLAB_VALUES // max(width, len(self.study.encoding.terms)))
        return (slice(start, start + size) for start in range(0, len(self.rows), size))

    @cached_property
    def _neighbours(self) -> Neighbours:
        return Neighbours(self.study, self.rows, self._parts)

    def _counts(self, model: str) -> Array:
        settings, training = self.study.models[model], self.roles != TEST
        if settings.balance == "none":
            return np.asarray(training)
        counts = np.zeros(training.shape, np.float32)
        for replicate, ratio in enumerate(balance.ratios(settings, self.scaling.classes)):
            outcome = self.rows.outcome[training[replicate]]
            if settings.balance == "weights":
                counts[replicate, training[replicate]] = ratio[outcome]
            else:
                draw = generator(
                    self.secret, self.study.validation.seed, "copies", model, replicate
                )
                counts[replicate, training[replicate]] = balance.copies(outcome, ratio, draw)
        return counts
