"""The [validation] and [report] tables of a study."""

import math
from itertools import pairwise
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import Field, model_validator

from fedcohort_core.settings import Settings
from fedcohort_core.study.dictionary import Category, Cuts, Features, Value, bands, label

MAX_REPEATS = 2_000


class Split(Settings):
    """A fixed split into training and test rows, which a column of the data marks."""

    column: str = Field(min_length=1, description="The column that marks the test rows.")
    test: list[Value] = Field(min_length=1, description="Its values for a test row.")


class Bands(Settings):
    """Subgroups that are the intervals between cuts of a numeric feature."""

    feature: str = Field(description="A number.")
    cuts: Cuts = Field(description="Each belongs to the band above it.")


class Validation(Settings):
    """The [validation] table: how models are tested, and what they are compared with."""

    test_fraction: float = Field(
        0.3, gt=0, lt=1, description="Of each site's patients, stratified by outcome."
    )
    split: Split | None = Field(
        None, description="A fixed split instead. The saved model sees no test row."
    )
    repeats: int = Field(
        20,
        ge=1,
        le=MAX_REPEATS,
        description="Random splits. The saved model is refitted on all rows.",
    )
    seed: int = Field(0, ge=0, description="Of splits, batches and first weights.")
    compare: list[Literal["local", "pooled"]] = Field(
        ["local", "pooled"],
        description="Baselines on the same splits. Pooled exists only in simulation.",
    )
    leave_one_site_out: bool = Field(
        False, description="Adds the arm left_out, if each site's policy allows it."
    )
    subgroups: list[str | Bands] = Field(
        [], description="Categories by name, and numbers by their cuts."
    )
    threshold: Annotated[float, Field(gt=0, le=0.99)] | Literal["prevalence"] = Field(
        "prevalence",
        description="The risk from which a patient is flagged. Accuracy always uses 0.5.",
    )

    @model_validator(mode="after")
    def _one_way_to_split(self) -> Self:
        given = self.model_fields_set
        asks_for_repeats = "repeats" in given and self.repeats > 1
        if self.split and ("test_fraction" in given or asks_for_repeats):
            raise ValueError("split fixes the test rows, so remove test_fraction and repeats.")
        return self


class Report(Settings):
    """The [report] table: what the report shows."""

    table_one: bool = Field(True, description="False asks no site for its counts and quartiles.")
    target_accuracy: float | None = Field(
        None,
        gt=0,
        lt=1,
        description="To count rounds to; by default 0.01 below the best model's last.",
    )


class Subgroup(NamedTuple):
    """The rows whose feature, by its position, is at least `low` and below `high`.

    partition: the position of the study's entry that it comes from, with its fellow subgroups.
    """

    name: str
    feature: int
    low: float
    high: float
    partition: int


def subgroups_of(validation: Validation, features: Features) -> list[Subgroup]:
    """List the subgroups that a study names: one for each level or band of each entry."""
    subgroups = []
    for partition, entry in enumerate(validation.subgroups):
        name = entry if isinstance(entry, str) else entry.feature
        if (feature := features.get(name)) is None:
            raise ValueError(f'the subgroup "{name}" is not a feature.')
        if isinstance(feature, Category) and isinstance(entry, str):
            levels = list(map(label, feature.levels))
            edges = [-math.inf, *range(1, len(levels)), math.inf]
        elif isinstance(feature, Category) or isinstance(entry, str):
            raise ValueError(
                f"write a category's subgroups as \"{name}\", and a number's as "
                f'{{ feature = "{name}", cuts = [...] }}.'
            )
        else:
            levels = bands(entry.cuts)
            edges = [-math.inf, *entry.cuts, math.inf]
        position = list(features).index(name)
        for level, (low, high) in zip(levels, pairwise(edges), strict=True):
            subgroups.append(Subgroup(f"{name}={level}", position, low, high, partition))
    return subgroups
