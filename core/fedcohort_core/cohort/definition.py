"""The [cohort] table says how a site's raw records become one row a patient."""

from collections.abc import Iterator
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from fedcohort_core.settings import Settings

Kind = Literal["inpatient", "outpatient", "emergency"]
Names = Annotated[list[str], Field(min_length=1)]
Days = Annotated[int, Field(ge=0, le=100_000)]
Code = Annotated[str, Field(pattern=r"^[A-Za-z0-9.]+(-[A-Za-z0-9.]+)?$")]
# The steps that can exclude a patient from any cohort.
NO_ENTRY = "entry"
CONTRADICTORY = "contradictory_dates"
EARLIER = "earlier_outcome"
COMPETING = "competing"
FOLLOW_UP = "follow_up"
UNMAPPED = "unmapped_codes", "unmapped_units"


class Diagnosis(Settings):
    """An event that is a diagnosis with one of these codes.

    ICD codes match by prefix, or by a range of prefixes such as "630-679".
    """

    type: Literal["diagnosis"]
    icd9: list[Code] = []
    icd10: list[Code] = []
    snomed: list[str] = []
    kinds: list[Kind] = []
    primary: bool = False


class Lab(Settings):
    """An event that is a result of one of these tests, and meets all the conditions given.

    at_least, below: a threshold for each unit that is accepted.
    equals: results in words.
    """

    type: Literal["lab"]
    loinc: Names
    at_least: dict[str, float] = {}
    below: dict[str, float] = {}
    equals: list[str] = []


class Encounter(Settings):
    """An event that is the start or the end of a visit."""

    type: Literal["encounter"]
    kinds: list[Kind] = []
    at: Literal["start", "end"] = "start"


class Death(Settings):
    """An event that is the patient's death."""

    type: Literal["death"]


class Near(Settings):
    """Asks for another event at most so many calendar days, or hours, before or after."""

    events: Names
    days: Days | None = None
    hours: Days | None = None

    @model_validator(mode="after")
    def _one_unit(self) -> Self:
        if (self.days is None) == (self.hours is None):
            raise ValueError("give either days or hours.")
        return self


class Criterion(Settings):
    """One way to enter the cohort.

    It is met at the `count`-th of these events on different days, all `within_days` of each other.
    """

    events: Names
    count: int = Field(1, ge=1, le=1_000)
    within_days: Days = 100_000
    near: Near | None = None


class Mask(Settings):
    """Evidence is ignored during an episode of these events, and around its last one."""

    events: Names
    before_days: Days = 0
    after_days: Days = 0
    gap_days: Days = 365


class Entry(Settings):
    """Says when a patient enters the cohort: as soon as any of its criteria is met."""

    any: dict[str, Criterion] = Field(min_length=1)
    mask: Mask | None = None


class Index(Settings):
    """The time of prediction, which is this long after entry."""

    days: Days = 0
    hours: Days = 0


class AgeRule(Settings):
    """A rule that keeps the patients whose age in completed years is within bounds."""

    type: Literal["age"]
    at: Literal["first_encounter", "entry", "index"] = "index"
    at_least: int = 0
    at_most: int = 200


class CountRule(Settings):
    """A rule that keeps the patients whose number of these events is within bounds."""

    type: Literal["count"]
    events: Names
    when: Literal["ever", "before_index"] = "before_index"
    lookback_days: Days = 100_000
    at_least: int = 0
    at_most: int = 2**31


class Endpoint(Settings):
    """The outcome: one of these events from the index on. Days are counted `since`.

    competing: events that exclude a patient before the index, and a non-case up to
        `horizon_days`, or at any time if there is no horizon.
    follow_up_days: a non-case needs a contact as late as this, or one of `settled_by` after entry.
    """

    events: Names
    since: Literal["entry", "index"] = "index"
    horizon_days: Days | None = None
    follow_up_days: Days | None = None
    competing: list[str] = []
    settled_by: list[str] = []

    @property
    def known_after(self) -> int:
        """The days for which a patient must be followed to count as a non-case."""
        return (self.horizon_days or 0) if self.follow_up_days is None else self.follow_up_days


class Windowed(Settings):
    """A feature that is read from a window of time.

    The window runs from `lookback_days` before the index or the entry, up to but not including it.
    """

    until: Literal["index", "entry"] = "index"
    lookback_days: float = Field(100_000, gt=0, le=100_000)


class Demographic(Settings):
    """A feature that is the patient's age at the index, or their sex."""

    type: Literal["age", "sex"]


class History(Windowed):
    """A feature that says whether, or how often, these events happened in the window."""

    type: Literal["history", "count"]
    events: Names


class Measurement(Windowed):
    """A feature that is the first or the last result of these tests in the window.

    units: the factor that takes each accepted unit to that of `range`.
    """

    type: Literal["lab"]
    loinc: Names
    units: dict[str, float] = Field(min_length=1)
    range: list[float] = Field(min_length=2, max_length=2)
    pick: Literal["first", "last"] = "last"


class Ccs(Windowed):
    """A feature for each category of diagnoses in the Clinical Classifications Software.

    without: the categories to leave out.
    """

    type: Literal["ccs"]
    without: list[int] = []


Event = Annotated[Diagnosis | Lab | Encounter | Death, Field(discriminator="type")]
Rule = Annotated[AgeRule | CountRule, Field(discriminator="type")]
Source = Annotated[Demographic | History | Measurement | Ccs, Field(discriminator="type")]


class Cohort(Settings):
    """A study's definition of who is included, their outcome and their features."""

    events: dict[str, Event] = Field(min_length=1, max_length=500)
    entry: Entry
    index: Index = Index()
    rules: dict[str, Rule] = {}
    outcome: Endpoint
    features: dict[str, Source] = Field(min_length=1)
    min_cases: int = Field(0, ge=0)
    unknown_units: Literal["error", "count"] = "error"

    @property
    def steps(self) -> list[str]:
        """The names of the steps that can exclude a patient, in order."""
        return [NO_ENTRY, CONTRADICTORY, *self.rules, EARLIER, COMPETING, FOLLOW_UP]

    @property
    def used_events(self) -> list[Diagnosis | Lab | Encounter | Death]:
        """The events that the entry, the outcome, a rule or a feature names."""
        return [self.events[name] for name in dict.fromkeys(self._named())]

    @property
    def loinc(self) -> list[str]:
        """The codes of the tests whose results the cohort reads."""
        codes: set[str] = set()
        for reader in (*self.events.values(), *self.features.values()):
            if isinstance(reader, Lab | Measurement):
                codes.update(reader.loinc)
        return sorted(codes)

    @model_validator(mode="after")
    def _coherent(self) -> Self:
        if unknown := [name for name in self._named() if name not in self.events]:
            raise ValueError(f'"{unknown[0]}" is not among the events {", ".join(self.events)}.')
        if len({*self.steps, *UNMAPPED}) < len(self.steps) + len(UNMAPPED):
            raise ValueError(f"a rule may not be called {NO_ENTRY}, {EARLIER} or the like.")
        if {"patient_id", "index_date", "outcome"} & self.features.keys():
            raise ValueError("a feature may not be called patient_id, index_date or outcome.")
        return self

    def _named(self) -> Iterator[str]:
        """Yield an event's name each time that another part of the cohort uses it."""
        criteria = self.entry.any.values()
        parts = (
            *criteria,
            *(criterion.near for criterion in criteria),
            self.entry.mask,
            self.outcome,
            *self.rules.values(),
            *self.features.values(),
        )
        for part in parts:
            yield from getattr(part, "events", ())
        yield from self.outcome.competing
        yield from self.outcome.settled_by
