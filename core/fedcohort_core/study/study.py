"""The study file, and what a design must supply to run one."""

import hashlib
import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, cached_property, partial
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

import numpy as np
from pydantic import (
    BeforeValidator,
    Field,
    PrivateAttr,
    SerializeAsAny,
    TypeAdapter,
    field_validator,
    model_validator,
)

from fedcohort_core.arrays import Array
from fedcohort_core.cohort import expansion
from fedcohort_core.cohort.definition import Cohort
from fedcohort_core.errors import InputError
from fedcohort_core.settings import Settings, parse_by_type
from fedcohort_core.study.dictionary import Feature, Preprocessing, Value
from fedcohort_core.study.encoding import Encoding
from fedcohort_core.study.model import Model
from fedcohort_core.study.outcome import Outcome
from fedcohort_core.study.privacy import Privacy
from fedcohort_core.study.validation import Report, Subgroup, Validation, subgroups_of

if TYPE_CHECKING:
    from fedcohort_core.protocol.history import History
    from fedcohort_core.protocol.method import Method
    from fedcohort_core.protocol.plan import Release
    from fedcohort_core.results.report import StudyReport
    from fedcohort_core.results.results import Results, Totals
    from fedcohort_core.saved.saved_model import SavedModel
    from fedcohort_core.site.rows import Rows
    from fedcohort_core.study.encoding import Scaling


MAX_TERMS = 5_000
MAX_SUBGROUPS = 100

type Arm = Literal["federated", "local", "pooled", "personalised", "left_out"]


class Study(Settings, ABC):
    """A study file. Each design, or kind of study, is a subclass that lists its methods.

    `fedcohort_strategies.studies` reads a file as the design that it calls for.
    outcome_kinds, model_families: those that the design knows, by their `type`.
    """

    outcome_kinds: ClassVar[Mapping[str, type[Outcome]]]
    model_families: ClassVar[Mapping[str, type[Settings]]]

    name: str = Field(min_length=1, max_length=200, description="The report's title.")
    id: str | None = Field(
        None, description="The column of identifiers. A patient's rows never straddle a split."
    )
    missing: list[Value] = Field(
        [], description='Cells that mean "missing", besides the empty one.'
    )
    outcome: SerializeAsAny[Outcome] = Field(description="What to predict.")
    features: dict[str, Feature] = Field(
        min_length=1, description="The dictionary from which every site encodes."
    )
    models: dict[str, SerializeAsAny[Model]] = Field(
        min_length=1,
        max_length=100,
        description="By name. The report's opening answer is about the first.",
    )
    preprocessing: Preprocessing = Field(
        Preprocessing(), description="Fitted on each split's training rows."
    )
    validation: Validation = Field(Validation(), description="How the models are tested.")
    report: Report = Field(Report(), description="What the report asks for.")
    privacy: Privacy | None = Field(None, description="Differential privacy for each patient.")
    cohort: Cohort | None = Field(None, description="How raw records become one row a patient.")
    _sites: int = PrivateAttr(0)
    _simulated: bool = PrivateAttr(False)

    @abstractmethod
    def methods(self) -> list[Method[Any]]:
        """All that the study does, in order. The list depends on no data.

        The plan is these methods' releases, and the coordinator runs them one after another.
        """

    @abstractmethod
    def complete(self, history: History, results: Results) -> None:
        """Add to the results what follows from several methods together, after the last."""

    @abstractmethod
    def report_on(self, results: Results) -> StudyReport:
        """The words, tables and figures that present the results."""

    @abstractmethod
    def draw_roles(self, rows: Rows, secret: bytes, place: int = 0) -> Array:
        """Each row's role in each replicate, as [replicate, row]: a test row, or in which fold.

        place: the site's, in the order of the sites' names.
        """

    @abstractmethod
    def saved_model(self, name: str, parameters: Array, scaling: Scaling) -> SavedModel:
        """The model as it may leave the federation, from the parameters of replicate 0."""

    @property
    @abstractmethod
    def heavy_modules(self) -> list[str]:
        """The modules that take seconds to import, and that a site will need for this study."""

    def arms(self, model: str) -> list[Arm]:
        """The ways of training the model that are tested on the same rows."""
        return ["federated"]

    def totals(self, results: Results) -> Totals | None:
        """How many rows and patients there were in all, as far as the other results tell."""
        return None

    def noise_of(self, release: Release) -> float:
        """The standard deviation of the noise that the exit gate adds to each of its numbers."""
        return 0.0

    @property
    def noised(self) -> bool:
        """Whether the exit gate adds noise to every answer."""
        return False

    @property
    def shares_noise(self) -> bool:
        """Whether each site adds only its part of the noise."""
        return False

    @property
    def exposures(self) -> list[str]:
        """The ways in which this study shows the coordinator one site's own model or sums."""
        return []

    def guarantees(self, min_cell: int) -> list[str]:
        """What `check` tells a steward of the protection of all that is not masked."""
        return [
            f"In the clear: withheld if it rests on fewer than {min_cell} patients.",
            "In the clear too: the number of training patients, rounded down to 5.",
        ]

    @property
    def has_pooled_arm(self) -> bool:
        """Whether a simulation should also train on all sites' rows together."""
        return "pooled" in self.validation.compare

    @property
    def largest_letter(self) -> int:
        """The bytes of the largest message that one site may pass to another."""
        return 0

    def roster(self, available: list[str]) -> list[str] | None:
        """The sites that it must run with, spelt as in `available`; or None if any will do."""
        return None

    def require_extra(self) -> None:
        """Raises InputError if the study needs a package that isn't installed."""

    def require_site(self, site: str) -> None:
        """Raises InputError if this machine cannot take part under that site's name."""

    def require_weights(self, site: str) -> None:
        """Raises InputError if that site lacks pretrained weights that it must download."""

    def require_supernodes(self) -> None:
        """Raises InputError if it cannot run on Flower's SuperLink and SuperNodes."""

    def predicting(self, model: str) -> Self:
        """The study in which the sites together apply a model that they hold in shares."""
        raise InputError("--predict is for vertical studies. Use fedcohort predict instead.")

    def without_privacy(self) -> Study:
        """The nearest study with no noise, to compare with."""
        return self

    def at_epsilons(self, epsilons: Sequence[float]) -> dict[float | None, Study]:
        """The study under each of those budgets in rising order, and last with no privacy."""
        raise InputError("Epsilons are for a horizontal study with [privacy].")

    def with_site_count(self, sites: int, *, simulated: bool | None = None) -> Self:
        """The study as run by that many sites, each of which may be left out in a replicate."""
        study = self.model_copy()
        study._sites = sites
        study._simulated = self._simulated if simulated is None else simulated
        return study

    @property
    def sites(self) -> int:
        """How many sites there are in the run; 0 for a site that trains alone."""
        return self._sites

    @property
    def simulated(self) -> bool:
        """Whether all its sites are on one machine."""
        return self._simulated

    @property
    def drops_rows(self) -> bool:
        """Whether some incomplete rows are left out, and not imputed."""
        return "drop" in (self.preprocessing.incomplete_rows, self.outcome.unknown)

    @cached_property
    def encoding(self) -> Encoding:
        """How its features become the terms of a model."""
        return Encoding(self.features, self.preprocessing)

    @cached_property
    def canonical(self) -> str:
        """The study's meaning as JSON, without the file's comments, layout or restated defaults."""
        return self.model_dump_json(exclude_defaults=True)

    @cached_property
    def digest(self) -> str:
        """The hash by which all ends know that they hold the same study."""
        return hashlib.sha256(self.canonical.encode()).hexdigest()

    @property
    def replicates(self) -> int:
        """How many times each model is fitted.

        Replicate 0 is the saved model. The repeats follow it, and then the left-out sites.
        """
        return self.left_out.stop

    @property
    def tested(self) -> range:
        """The replicates that have test rows: the repeats, or with a fixed split replicate 0."""
        return range(1) if self.validation.split else range(1, 1 + self.validation.repeats)

    @property
    def left_out(self) -> range:
        """The replicate that leaves out each site, in the order of the sites' names."""
        count = self._sites if self.validation.leave_one_site_out else 0
        return range(self.tested.stop, self.tested.stop + count)

    @cached_property
    def subgroups(self) -> list[Subgroup]:
        """The groups of patients in which each model is also tested."""
        return subgroups_of(self.validation, self.features)

    @property
    def columns(self) -> list[str]:
        """The columns that it reads from a site's table."""
        split = self.validation.split
        optional = [self.id, split.column if split else None]
        return [*self.features, self.outcome.column, *filter(None, optional)]

    def has_enough_cases(self, rows: Rows) -> bool:
        """Whether a site with these rows meets the cohort's min_cases."""
        return not self.cohort or int(np.count_nonzero(rows.outcome)) >= self.cohort.min_cases

    @classmethod
    def from_table(cls, table: Mapping[str, Any], source: str) -> Self:
        """A [cohort] supplies whichever of id, outcome and features the study leaves out."""
        if isinstance(table.get("cohort"), Mapping):
            try:
                spelt_out = expansion.with_preset(table["cohort"])
            except ValueError as error:
                raise InputError(f"{source}, cohort: {error}") from None
            cohort = Cohort.from_table(spelt_out, f"{source}, [cohort]")
            table = {**expansion.dictionary(cohort), **table, "cohort": spelt_out}
        return super().from_table(table, source)

    @classmethod
    def from_canonical(cls, table: Mapping[str, Any], source: str) -> Self:
        """The study whose `canonical` form is this table."""
        return cls.from_table(table, source)

    @field_validator("outcome", mode="before")
    @classmethod
    def _outcome_of_its_kind(cls, table: Any) -> Any:
        return parse_by_type(cls.outcome_kinds, table, default="classes")

    @field_validator("models", mode="before")
    @classmethod
    def _models_of_their_families(cls, tables: Any) -> Any:
        if not isinstance(tables, Mapping):
            return tables
        return _by_family(cls).validate_python(tables)

    @model_validator(mode="after")
    def _coherent(self) -> Self:
        if objection := next(self.objections(), None):
            raise ValueError(objection)
        return self

    def objections(self) -> Iterator[str]:
        """Each reason why the tables, though valid one by one, don't make a study."""
        uses = Counter(column.strip().casefold() for column in self.columns)
        for column in self.columns:
            if uses[column.strip().casefold()] > 1:
                yield f'the column "{column}" is used twice among features, outcome, id and split.'
        if len(terms := self.encoding.terms) > MAX_TERMS:
            yield f"the features make {len(terms)} terms; 1 to {MAX_TERMS} are allowed."
        term, times = Counter(["(intercept)", *terms]).most_common(1)[0]
        if times > 1:
            yield f'two terms would both be called "{term}". Rename a feature.'
        folders = Counter(name.casefold() for name in self.models)
        for name in self.models:
            if not re.fullmatch(r"\w[\w-]{0,63}", name) or folders[name.casefold()] > 1:
                yield (
                    f'the model name "{name}" becomes a folder, so it must be distinct and '
                    "made of up to 64 letters, digits, _ and -."
                )


@cache
def _by_family(design: type[Study]) -> TypeAdapter[dict[Any, Any]]:
    """A reader of [models] whose errors name the model that they are in."""
    of_its_family = BeforeValidator(partial(parse_by_type, design.model_families))
    return TypeAdapter(dict[Any, Annotated[Any, of_its_family]])
