"""The parts from which outcomes, models and designs build the report."""

import csv
import io
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fedcohort_core.spreadsheets import FIGURES, FORMULA


@dataclass(frozen=True)
class Table:
    """A table of the report, with its cells as they are printed.

    labels: how many columns name a row, and so repeat when a wide table is cut into parts.
    terms: each row's key in the results, which only the CSV file has.
    """

    header: list[str]
    rows: list[list[str]]
    labels: int = 1
    terms: list[str] | None = None

    def __bool__(self) -> bool:
        return bool(self.rows)

    def parts(self, width: int = 6) -> Iterator[Table]:
        """The table cut into narrower ones, of about equal widths of up to `width` figures."""
        columns = len(self.header) - self.labels
        size = math.ceil(columns / math.ceil(columns / width))
        for start in range(self.labels, len(self.header), size):
            lines = [
                row[: self.labels] + row[start : start + size] for row in [self.header, *self.rows]
            ]
            yield Table(lines[0], lines[1:], self.labels)

    def csv(self) -> str:
        """The table as CSV with a byte-order mark, by which spreadsheets know UTF-8."""
        text = io.StringIO()
        lines = [self.header, *self.rows]
        if self.terms:
            lines = [[key, *line] for key, line in zip(["Term", *self.terms], lines, strict=True)]
        csv.writer(text).writerows(map(_inert, line) for line in lines)
        return "\ufeff" + text.getvalue()


def _inert(cell: str) -> str:
    """An apostrophe before a cell that a spreadsheet would run as a formula."""
    return f"'{cell}" if re.match(FORMULA, cell) and not re.match(FIGURES, cell) else cell


@dataclass(frozen=True)
class NamedTable:
    """A table that is written to tables/NAME.csv and, unless `on_page` is false, shown.

    An empty table is neither.
    """

    name: str
    table: Table
    on_page: bool = True


@dataclass(frozen=True)
class Drawing:
    """A figure that is shown, and written to figures/NAME.svg. Without an SVG it is neither."""

    name: str
    svg: str | None
    caption: str


@dataclass(frozen=True)
class Paragraph:
    """Text on the page. is_note: whether it is in small print, under a table or a figure.

    is_markup: whether it is HTML, in which case it must hold no user's text.
    """

    text: str
    is_note: bool = False
    is_markup: bool = False


def note(*sentences: str) -> Paragraph:
    """A note of those sentences, of which some may be empty."""
    return Paragraph(" ".join(filter(None, sentences)), is_note=True)


type Block = NamedTable | Drawing | Paragraph


@dataclass(frozen=True)
class Section:
    """A heading with what stands under it.

    anchor: its id in the page. link: its name among the links at the top, if it has one there.
    level: 2 for a main section, and 3 for one that belongs to the last main section.
    """

    title: str
    blocks: Sequence[Block]
    anchor: str = ""
    link: str = ""
    level: int = 3


def main_section(title: str, anchor: str, blocks: Sequence[Block] = ()) -> Section:
    """A section that the links at the top lead to by its title."""
    return Section(title, blocks, anchor, link=title, level=2)


class Summary(NamedTuple):
    """What the terminal shows of a run: a table of its models and arms, and lines under it.

    The table's first figure is the headline metric, with its interval.
    """

    table: Table
    lines: list[str]
