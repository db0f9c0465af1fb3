"""Reads Parquet files, loading only the wanted columns."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet

from fedcohort_client.tables import typed
from fedcohort_client.tables.table import Table, Wanted
from fedcohort_core.errors import InputError


def read(path: Path, wanted: Wanted) -> Table:
    """Read the wanted columns of a Parquet file, without its empty rows."""
    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            header = file.schema_arrow.names
            rows = file.metadata.num_rows
            wanted.require_within_limits(rows, len(header))
            positions, absent = wanted.locate(header)
            columns = typed.readable(
                positions, lambda position: typed.plain(_stored(file, header[position])), wanted
            )
            used = set(positions.values())
            unused = [name for position, name in enumerate(header) if position not in used]
            is_blank = typed.blank_rows(chain(columns.values(), _undecoded(file, unused)), rows)
            return typed.without(is_blank, columns, wanted, absent)
    except pa.ArrowException as error:
        raise InputError(f"{wanted.name} cannot be read as Parquet: {error}") from None


def _stored(file: Any, name: str) -> Any:
    try:
        table = file.read([name])
    except (pa.ArrowException, OSError) as error:
        raise typed.UnreadableColumnError(
            f"it cannot be read: {str(error).strip(' .\n')}."
        ) from None
    # Arrow takes "a.b" to mean the field b of a column a as well, so there may be two.
    return table.column(table.column_names.index(name))


def _undecoded(file: Any, names: list[str]) -> Iterator[Any]:
    """Yield the unused columns, passing over any that is damaged.

    They serve only to tell an empty row from a patient's.
    """
    # pandas stores an index under such a name, and it is never empty.
    for name in (name for name in names if not name.startswith("__index_level")):
        with suppress(typed.UnreadableColumnError):
            yield typed.undecoded(_stored(file, name))
