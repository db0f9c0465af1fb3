"""Users' text inside SQL stays text."""

from collections.abc import Iterable


def text(value: object) -> str:
    return "'" + str(value).replace("\0", "").replace("'", "''") + "'"


def name(identifier: str) -> str:
    return '"' + identifier.replace("\0", "").replace('"', '""') + '"'


def one_of(column: str, values: Iterable[object]) -> str:
    listed = ", ".join(map(text, values))
    return f"{column} IN ({listed})" if listed else "false"
