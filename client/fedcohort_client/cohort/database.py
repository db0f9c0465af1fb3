"""Wraps the DuckDB connection in which a cohort is built."""

from typing import Any

import pyarrow as pa
from duckdb import DuckDBPyConnection


class Database:
    """A DuckDB connection, with the counts that the steward is shown.

    counts: rows read and set aside, by what they are.
    names: the file or resource behind each typed table.
    """

    def __init__(self, connection: DuckDBPyConnection) -> None:
        self.connection = connection
        self.counts: dict[str, int] = {}
        self.names: dict[str, str] = {}

    def execute(self, statements: str) -> None:
        """Run statements that give no result."""
        self.connection.execute(statements)

    def rows(self, query: str) -> list[Any]:
        """Run a query, and return its rows as tuples."""
        return self.connection.execute(query).fetchall()

    def arrow(self, query: str) -> Any:
        """Run a query, and return its result as an Arrow table."""
        return pa.table(self.connection.sql(query))

    def number(self, query: str) -> int:
        """Run a query for one whole number, taking NULL as zero."""
        ((number,),) = self.rows(query)
        return int(number or 0)

    def add_table(self, name: str, columns: dict[str, Any]) -> None:
        """Let queries read these Arrow or NumPy arrays as a table."""
        self.connection.register(name, pa.table(columns))

    def count(self, what: str, query: str) -> None:
        """Note the number that a query gives, for the steward to see, unless it is zero."""
        if number := self.number(query):
            self.counts[what] = number

    def count_in(self, table: str, what: str, query: str) -> None:
        """Note a count under the name of the file that is behind a typed table."""
        self.count(f"{self.names[table]}: {what}", query)
