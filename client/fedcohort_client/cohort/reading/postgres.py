"""Copies the wanted columns of OMOP out of PostgreSQL, to be read like any folder."""

from pathlib import Path
from typing import Any

import psycopg
from psycopg import sql

from fedcohort_client.cohort.layouts import OMOP
from fedcohort_core.errors import InputError

_COLUMNS = "SELECT attname FROM pg_attribute WHERE attrelid = to_regclass(%s) AND attnum > 0"


def export(url: str, folder: Path) -> Path:
    """Copy the tables on the connection's search path to a new folder, and return the folder.

    They are all read in one read-only snapshot.
    """
    folder.mkdir()
    try:
        with psycopg.connect(url, connect_timeout=15, client_encoding="utf8") as connection:
            connection.read_only = True
            connection.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
            connection.execute("SET LOCAL datestyle = ISO")
            for table, columns in OMOP.tables.items():
                name = table.rstrip("?")
                wanted = columns.replace("?", "").split()
                present = [column for (column,) in connection.execute(_COLUMNS, [name])]
                if present:
                    copied = [column for column in present if column.lower() in wanted]
                    _copy(connection, name, copied, folder / f"{name}.csv")
                elif not table.endswith("?"):
                    raise InputError(f"The database has no table {name} on its search path.")
    except psycopg.Error as error:
        raise InputError(f"Cannot read the database: {str(error).strip()}") from None
    return folder


def _copy(connection: psycopg.Connection[Any], table: str, columns: list[str], path: Path) -> None:
    query = sql.SQL("COPY (SELECT {} FROM {}) TO STDOUT (FORMAT csv, HEADER)").format(
        sql.SQL(", ").join(map(sql.Identifier, columns)), sql.Identifier(table)
    )
    with connection.cursor().copy(query) as rows, path.open("wb") as file:
        file.writelines(rows)
