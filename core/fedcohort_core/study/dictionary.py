"""The shared dictionary: what each column means. Sites encode from it, never from their data."""

import re
from collections.abc import Mapping
from itertools import pairwise
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, PlainValidator, model_validator

from fedcohort_core.settings import Settings


def _cell_value(value: Any) -> str | int | float:
    if not isinstance(value, str | int | float) or value != value:
        raise ValueError("each value must be text, a number, true or false.")
    return value


Value = Annotated[Any, PlainValidator(_cell_value)]


def spelling(value: object) -> str | float:
    """Reduce a cell to what it is compared by.

    Letter case and outer spaces don't count, and 1, 1.0 and TRUE are all the same number.
    """
    text = " ".join(str(value).split()).casefold()
    if text in ("false", "true"):
        return float(text == "true")
    # A code as a spreadsheet with decimal commas shows it, such as 1,00.
    with_point = re.sub(r"^(-?\d+),(\d{1,2})$", r"\1.\2", text) if "," in text else text
    try:
        number = float(with_point)
    except ValueError:
        return text
    return number if abs(number) < 2**53 and "_" not in text else text


def label(value: object) -> str:
    """Write a value as text, with true and false as TOML spells them."""
    return str(value).lower() if isinstance(value, bool) else str(value)


def _increasing(points: list[float]) -> list[float]:
    if any(later <= earlier for earlier, later in pairwise(points)):
        raise ValueError("the values must increase.")
    return points


Cuts = Annotated[list[float], Field(min_length=1, max_length=99), AfterValidator(_increasing)]

Wording = Annotated[str, Field(min_length=1, max_length=200)]


def bands(cuts: list[float]) -> list[str]:
    """Name the intervals between cuts. A cut belongs to the interval above it."""
    middle = [f"{low:.12g} to <{high:.12g}" for low, high in pairwise(cuts)]
    return [f"<{cuts[0]:.12g}", *middle, f"{cuts[-1]:.12g}+"]


class Number(Settings):
    """A numeric feature, which enters a model as it is, in bins or as a spline."""

    type: Literal["number"]
    range: list[float] = Field(
        min_length=2, max_length=2, description="The lowest and highest value."
    )
    bins: Cuts | int | None = Field(
        None, description="Cut points, each in the band above it; or a number of quantile bins."
    )
    spline: Cuts | int | None = Field(
        None, description="Knots of a restricted cubic spline; or 3 to 7, placed at quantiles."
    )
    fill: float | None = Field(
        None, description="In a private study, what stands for a missing value."
    )
    missing: list[Value] = Field(
        [], description='Further cells that mean "missing" in this column.'
    )
    invalid: Literal["error", "missing"] = Field(
        "error", description="What text, or a value out of range, counts as."
    )
    label: Wording | None = Field(None, description="What the report calls it.")
    unit: Wording | None = Field(None, description="For the report. It converts nothing.")

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        lowest, highest = self.range
        if not -1e100 < lowest <= highest < 1e100:
            raise ValueError("range must be [lowest, highest], within -1e100 to 1e100.")
        if self.fill is not None and not lowest <= self.fill <= highest:
            raise ValueError("fill must be within the range.")
        for points in (self.bins, self.spline):
            if isinstance(points, list) and not lowest <= points[0] <= points[-1] <= highest:
                raise ValueError("bins and spline must be within the range.")
        if self.bins is not None and self.spline is not None:
            raise ValueError("choose bins or spline, not both.")
        if isinstance(self.bins, int) and not 2 <= self.bins <= 100:
            raise ValueError("bins must be 2 to 100, or a list of cut points.")
        knots = len(self.spline) if isinstance(self.spline, list) else self.spline
        if knots is not None and not 3 <= knots <= 7:
            raise ValueError("a spline has 3 to 7 knots.")
        return self


class Category(Settings):
    """A feature that takes one of a list of levels."""

    type: Literal["category"]
    levels: list[Value] = Field(min_length=1, description="Its values. The first is the reference.")
    fill: Value | None = Field(
        None, description="In a private study, the level for a missing value."
    )
    missing: list[Value] = Field(
        [], description='Further cells that mean "missing" in this column.'
    )
    invalid: Literal["error", "missing"] = Field(
        "error", description="What an unknown level counts as."
    )
    label: Wording | None = Field(None, description="What the report calls it.")
    unit: Wording | None = Field(None, description="For the report. It converts nothing.")

    @model_validator(mode="after")
    def _distinct(self) -> Self:
        require_distinct(self.levels + self.missing, "levels and missing")
        if self.fill is not None and self.fill not in self.levels:
            raise ValueError("fill must be one of the levels.")
        return self


Feature = Annotated[Number | Category, Field(discriminator="type")]
type Features = Mapping[str, Number | Category]


Values = Annotated[list[Value], Field(min_length=1)]


class Preprocessing(Settings):
    """The [preprocessing] table: missing values, outliers and interactions."""

    incomplete_rows: Literal["keep", "drop"] = Field(
        "keep", description="For a row that lacks a feature or the outcome."
    )
    max_missing: float = Field(
        1, ge=0, le=1, description="Drop a feature missing in more than this share of rows."
    )
    outliers: Annotated[Cuts, Field(min_length=2, max_length=2)] | None = Field(
        None, description="Two percentiles, such as [0.5, 99.5], beyond which numbers are cut."
    )
    outlier_action: Literal["clip", "missing"] = Field(
        "clip", description="Clip an outlier, or impute it."
    )
    impute: Literal["mean", "knn"] = Field(
        "mean", description='"knn" fills training rows from their neighbours at the same site.'
    )
    neighbours: int = Field(5, ge=1, le=50, description='How many, for "knn".')
    missing_indicators: bool = Field(
        False, description="Add a 0/1 term for each feature's being missing."
    )
    interactions: list[Annotated[list[str], Field(min_length=2, max_length=2)]] = Field(
        [], description="Pairs of features. A spline enters by its linear term."
    )

    @model_validator(mode="after")
    def _coherent(self) -> Self:
        if self.outliers and not 0 < self.outliers[0] < 50 < self.outliers[-1] < 100:
            raise ValueError("outliers must be a low and a high percentile, such as [0.5, 99.5].")
        handles_missing = self.max_missing < 1 or self.impute == "knn" or self.missing_indicators
        if self.incomplete_rows == "drop" and handles_missing:
            raise ValueError(
                'incomplete_rows = "drop" leaves nothing missing, so remove max_missing, impute '
                "and missing_indicators. Leave a sparse feature out of the study instead."
            )
        return self


def require_distinct(values: list[Any], where: str) -> None:
    """Raise ValueError if two of the values would be read from the same cell."""
    seen = set()
    for value in values:
        # Two texts such as the codes "250.1" and "250.10" may both be levels.
        key = value.strip().casefold() if isinstance(value, str) else label(spelling(value))
        if key in seen:
            raise ValueError(f"{value!r} is listed twice in {where}.")
        seen.update({key, label(value)})
