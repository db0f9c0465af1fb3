"""A site's mapping says how its export spells what the study asks for. It never leaves the site."""

import codecs
import io
import os
from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Self

import pyarrow.compute as pc
from pydantic import Field, field_validator, model_validator

from fedcohort_client.tables import identifiers
from fedcohort_core.errors import InputError
from fedcohort_core.settings import Settings, plain
from fedcohort_core.study.dictionary import Value

FILE = "mapping.toml"


def column_key(name: object) -> str:
    """Return the form in which names are compared, without letter case or spare spaces."""
    return " ".join(str(name).replace("\ufeff", "").split()).casefold()


class Column(Settings):
    """Says how the site has one of the study's columns. Text alone is short for its `name`."""

    name: str | None = Field(None, description="What the export calls it.")
    levels: dict[str, Value] = Field({}, description="The export's spellings, each to the study's.")
    multiply: float = Field(1, description="Converts a number to the study's unit.")
    add: float = Field(0, description="Added after multiplying.")
    missing: list[Value] = Field([], description='Further cells that mean "missing" here.')
    absent: bool = Field(False, description="The site lacks it, so every cell is missing.")

    @property
    def converts(self) -> bool:
        return (self.multiply, self.add) != (1, 0)


class Unit(Settings):
    """Says how to read one of the site's units in raw records. Text alone is short for `unit`."""

    unit: str = Field(description="A unit that the study accepts, or that converts to one.")
    multiply: float = Field(1, gt=0, description="Converts a result to that unit.")
    add: float = Field(0, description="Added after multiplying.")
    loinc: list[str] = Field([], description="The tests that it is for; by default all.")


class SiteMapping(Settings):
    """The content of a site's mapping.toml."""

    encoding: str = Field("utf-8", description='Of a text, SAS, SPSS or Stata file, as "cp1252".')
    header: list[str] | None = Field(None, description="The columns of a file that has no header.")
    footer: int = Field(0, ge=0, le=100, description="Rows at the end of a text or sheet to skip.")
    sheet: str | None = Field(None, description="Of a workbook in which several would fit.")
    decimal: Literal[".", ","] | None = Field(
        None, description="The decimal mark, where 1,234 could be read either way."
    )
    missing: list[Value] = Field([], description='Further cells that mean "missing" in any column.')
    id_digits: int = Field(
        0, ge=0, le=64, description="Restores the leading zeros of identifiers of this length."
    )
    columns: dict[str, Column] = Field({}, description="By the study's name for each.")
    results: dict[str, str] = Field(
        {}, description="For raw records: the site's results in words, each to the study's."
    )
    units: dict[str, list[Unit]] = Field(
        {}, description="For raw records, by the site's spelling: one unit, or a list of them."
    )

    @field_validator("encoding")
    @classmethod
    def _known(cls, encoding: str) -> str:
        try:
            io.TextIOWrapper(io.BytesIO(), encoding)
        except LookupError:
            raise ValueError(
                f'"{encoding}" is not an encoding. Try "cp1252" or "utf-16".'
            ) from None
        return encoding

    @field_validator("columns", mode="before")
    @classmethod
    def _names_alone(cls, columns: Any) -> Any:
        if not isinstance(columns, Mapping):
            return columns
        return {
            key: {"name": entry} if isinstance(entry, str) else entry
            for key, entry in columns.items()
        }

    @field_validator("units", mode="before")
    @classmethod
    def _units_alone(cls, units: Any) -> Any:
        if not isinstance(units, Mapping):
            return units
        in_full = {}
        for site_unit, entry in units.items():
            entries = entry if isinstance(entry, list) else [entry]
            in_full[site_unit] = [
                {"unit": unit} if isinstance(unit, str) else unit for unit in entries
            ]
        return in_full

    @model_validator(mode="after")
    def _each_once(self) -> Self:
        if len(self.columns) > len(self._by_key):
            raise ValueError("a column is mapped twice.")
        return self

    @cached_property
    def _by_key(self) -> dict[str, Column]:
        return {column_key(name): entry for name, entry in self.columns.items()}

    @property
    def is_utf8(self) -> bool:
        return codecs.lookup(self.encoding).name.startswith("utf-8")

    def of(self, column: str) -> Column:
        """Return the entry for one of the study's columns, or else one that changes nothing."""
        return self._by_key.get(column_key(column), _AS_IT_IS)

    def identifiers(self, cells: Any) -> Any:
        """Restore Arrow text to what it was before any program took it for numbers."""
        cells = identifiers.restored(cells)
        if not self.id_digits:
            return cells
        padded = pc.utf8_lpad(cells, self.id_digits, "0")
        return pc.if_else(pc.utf8_is_digit(cells), padded, cells)

    def require_known(self, columns: Iterable[str]) -> None:
        """Refuse an entry that misspells one of the study's columns, or is the wrong way round.

        It would leave its column unconverted, and silently so. Any other column that the study
        lacks is let be, since a kit's mapping serves many studies.
        """
        known = {column_key(name): name for name in columns}
        unmapped = {key: name for key, name in known.items() if key not in self._by_key}
        for name, entry in self.columns.items():
            if column_key(name) in known:
                continue
            nearest = get_close_matches(column_key(name), unmapped, n=1, cutoff=0.7)
            if nearest or column_key(entry.name) in unmapped:
                hint = f'Did you mean "{unmapped[nearest[0]]}"?' if nearest else _DIRECTION
                raise InputError(f'The mapping has "{name}", but the study does not. {hint}')


_AS_IT_IS = Column()
NO_MAPPING = SiteMapping()
_DIRECTION = "The study's name goes on the left, and the export's on the right."
type Given = str | os.PathLike[str] | Mapping[str, Any] | SiteMapping | None


def read_mapping(source: Given, kit: Path | None = None) -> SiteMapping:
    """Read a mapping from a file or a dictionary. With neither, read the kit's if it has one."""
    if isinstance(source, SiteMapping):
        return source
    if isinstance(source, Mapping):
        return SiteMapping.from_table(plain(source), "The mapping")
    if source is None:
        if not kit or not (kit / FILE).exists():
            return NO_MAPPING
        source = kit / FILE
    assert source
    return SiteMapping.read(Path(source))
