"""Parquet, of which only the wanted columns are read."""

from pathlib import Path

import pyarrow as pa
import pyarrow.parquet

from fedcohort_client.tables import typed
from fedcohort_client.tables.table import Table, Wanted
from fedcohort_core.errors import InputError


def read(path: Path, wanted: Wanted) -> Table:
    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            header, rows = file.schema_arrow.names, file.metadata.num_rows
            wanted.require_within_limits(rows, len(header))
            found, absent = wanted.locate(header)
            stored = file.read(list({header[at] for at in found.values()}))
            columns = {name: typed.plain(stored[header[at]], name) for name, at in found.items()}
            # pandas stores an index under such a name, and it is never empty.
            every = (
                file.read([name])[0] for name in header if not name.startswith("__index_level")
            )
            return typed.without(typed.blank_rows(every, rows), columns, wanted, absent)
    except pa.ArrowException as error:
        raise InputError(f"{wanted.name} cannot be read as Parquet: {error}") from None
