"""Finds the columns that `init --features` names in a table's header."""

import re
from collections.abc import Iterator
from difflib import get_close_matches

from fedcohort_client.tables.mapping import column_key
from fedcohort_client.tables.table import Table
from fedcohort_core.errors import InputError


def named_features(lists: list[str], table: Table, non_features: dict[str, str]) -> list[str]:
    """Return the named columns as the table spells them, each once and in the order given.

    lists: each use of the option, as comma-separated names.
    non_features: the columns that other options name, by their role, such as "outcome".

    Raises one InputError for all the names that are unknown or have another role.
    """
    headers = {
        column_key(name): name for name in (*table.columns, *table.repeated, *table.unreadable)
    }
    roles = {column_key(name): role for role, name in non_features.items()}
    names = {column_key(name): name for text in lists for name in _split(text, headers)}
    if not names:
        raise InputError("--features names no column. Give a list such as age,sex.")
    problems = []
    for key, name in names.items():
        if key in roles:
            problems.append(f'"{name}" is the {roles[key]}. Take it out of --features.')
        elif key not in headers:
            problems.append(f'{table.name} has no column "{name}".{_hint(key, headers, table)}')
    if problems:
        raise InputError("\n".join(problems))
    return [headers[key] for key in names]


def _split(text: str, headers: dict[str, str]) -> Iterator[str]:
    """Split a list at its commas, except those within a header. The longest header wins."""
    pieces = text.split(",")
    most_pieces = 1 + max(key.count(",") for key in headers)
    while pieces:
        for length in range(min(most_pieces, len(pieces)), 0, -1):
            name = ",".join(pieces[:length]).strip()
            # A list that is pasted from a CSV file's first line may have its quotes.
            if column_key(name) not in headers:
                name = name.strip('"')
            if column_key(name) in headers:
                break
        del pieces[:length]
        if name:
            yield name


def _hint(key: str, headers: dict[str, str], table: Table) -> str:
    """Suggest the column that an unknown name may have meant."""
    for name in headers.values():
        name_in_export = table.mapping.of(name).name
        if name_in_export and column_key(name_in_export) == key:
            return f' The mapping renames it "{name}".'
    pieces = re.split(r"[;\s]+", key)
    if len(pieces) > 1 and all(piece in headers for piece in pieces):
        return " Separate the names by commas, as in age,sex."
    nearest = get_close_matches(key, headers, n=1)
    return f' Did you mean "{headers[nearest[0]]}"?' if nearest else ""
