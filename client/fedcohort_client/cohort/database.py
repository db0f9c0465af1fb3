"""The DuckDB connection in which a cohort is built, with the counts that the steward is shown."""

from typing import Any

import pyarrow as pa
from duckdb import DuckDBPyConnection


class Database:
    """counts: rows read and set aside, by what they are. names: the source of each typed table."""

    def __init__(self, connection: DuckDBPyConnection) -> None:
        self.connection = connection
        self.counts: dict[str, int] = {}
        self.names: dict[str, str] = {}

    def execute(self, statements: str) -> None:
        self.connection.execute(statements)

    def rows(self, query: str) -> list[Any]:
        return self.connection.execute(query).fetchall()

    def arrow(self, query: str) -> Any:
        return pa.table(self.connection.sql(query))

    def number(self, query: str) -> int:
        ((number,),) = self.rows(query)
        return int(number or 0)

    def add_table(self, name: str, columns: dict[str, Any]) -> None:
        """columns: Arrow or NumPy arrays."""
        self.connection.register(name, pa.table(columns))

    def count(self, what: str, query: str) -> None:
        """A count of zero isn't shown."""
        if number := self.number(query):
            self.counts[what] = number

    def count_in(self, table: str, what: str, query: str) -> None:
        self.count(f"{self.names[table]}: {what}", query)
