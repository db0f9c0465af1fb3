"""OMOP in PostgreSQL: the wanted columns are copied out, and then read like any folder."""

from pathlib import Path

import psycopg
from psycopg import sql

from fedcohort_client.cohort.layouts import OMOP
from fedcohort_core.errors import InputError

_COLUMNS = "SELECT attname FROM pg_attribute WHERE attrelid = to_regclass(%s) AND attnum > 0"


def export(url: str, folder: Path) -> Path:
    """Tables are found on the connection's search path, in one read-only snapshot."""
    folder.mkdir()
    try:
        with psycopg.connect(url, connect_timeout=15, client_encoding="utf8") as connection:
            connection.read_only = True
            connection.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
            connection.execute("SET LOCAL datestyle = ISO")
            for table, columns in OMOP.tables.items():
                name, wanted = table.rstrip("?"), columns.replace("?", "").split()
                present = [row[0] for row in connection.execute(_COLUMNS, [name])]
                if not present and not table.endswith("?"):
                    raise InputError(f"The database has no table {name} on its search path.")
                if present:
                    listed = sql.SQL(", ").join(
                        sql.Identifier(c) for c in present if c.lower() in wanted
                    )
                    query = sql.SQL("COPY (SELECT {} FROM {}) TO STDOUT (FORMAT csv, HEADER)")
                    with (
                        connection.cursor().copy(
                            query.format(listed, sql.Identifier(name))
                        ) as rows,
                        (folder / f"{name}.csv").open("wb") as file,
                    ):
                        file.writelines(rows)
    except psycopg.Error as error:
        raise InputError(f"Cannot read the database: {str(error).strip()}") from None
    return folder
