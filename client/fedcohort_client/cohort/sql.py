"""Quotes users' text, so that inside SQL it stays text."""

from collections.abc import Iterable


def text(value: object) -> str:
    """Quote a value as a string literal."""
    return "'" + str(value).replace("\0", "").replace("'", "''") + "'"


def name(identifier: str) -> str:
    """Quote the name of a column or a table."""
    return '"' + identifier.replace("\0", "").replace('"', '""') + '"'


def one_of(column: str, values: Iterable[object]) -> str:
    """Write the SQL for whether a column has one of the values, of which there may be none."""
    listed = ", ".join(map(text, values))
    return f"{column} IN ({listed})" if listed else "false"
