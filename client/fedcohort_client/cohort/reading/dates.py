"""The SQL macro `moment`, which reads a date: an ISO one, or any spelling that leaves no doubt.

A time is read from the clock as it is written, whatever zone follows it.
"""

from typing import Literal

from fedcohort_client.cohort import sql
from fedcohort_client.cohort.database import Database
from fedcohort_core.errors import InputError

type Order = Literal["day", "month"]
"""Which of the two comes first."""

# DuckDB would take PM for the name of a zone, and ignore it.
_ISO = r"""CASE WHEN t >= '18' AND t < '3' AND t LIKE '____-%'
        AND NOT (ends_with(t, 'M') OR ends_with(t, 'm') OR ends_with(t, '.')) THEN try_cast(
    CASE WHEN strlen(t) <= 19 THEN t
        ELSE regexp_replace(t, '(:\d\d(\.\d+)?) ?(Z|UTC|[+-]\d\d(:?\d\d)?)$', '\1') END
    AS TIMESTAMP) END"""
_PLAIN = (
    "%Y-%m-%d",
    "%Y/%m/%d",
    "%Y%m%d",
    "%Y%m%d.0",
    "%Y.%m.%d",
    "%d.%m.%Y",
    "%d-%b-%Y",
    "%d%b%Y",
    "%d %b %Y",
    "%d %B %Y",
    "%b %d, %Y",
    "%B %d, %Y",
)
_DAY_FIRST, _MONTH_FIRST = ("%d/%m/%Y", "%d-%m-%Y"), ("%m/%d/%Y", "%m-%d-%Y")
_TIMES = (
    "",
    " %H:%M",
    " %H:%M:%S",
    " %H:%M:%S.%f",
    "T%H:%M:%S",
    ":%H:%M:%S",
    " %I:%M %p",
    " %I:%M:%S %p",
)


def read_iso(database: Database) -> None:
    database.execute(f"CREATE OR REPLACE MACRO moment(t) AS {_ISO}")


def read_others_too(
    database: Database, texts: str, file: object, earlier: Order | None
) -> Order | None:
    """texts: a query for one file's dates that aren't ISO, as t. They settle day against month.

    earlier: what the file's other dates have shown. Returns what is known of it now.
    """
    day, month = (f"{_parsed(order)} IS NOT NULL" for order in (_DAY_FIRST, _MONTH_FIRST))
    ((days, months, example),) = database.rows(
        f"SELECT bool_or({day} AND NOT {month}), bool_or({month} AND NOT {day}), "
        f"min(t) FILTER ({_parsed(_DAY_FIRST)} <> {_parsed(_MONTH_FIRST)}) "
        f"FROM (SELECT DISTINCT t FROM ({texts}))"
    )
    days, months = days or earlier == "day", months or earlier == "month"
    if days and months:
        raise InputError(f"{file}: some dates have the day first, and others the month.")
    if example and not (days or months):
        raise InputError(
            f'{file}: nothing shows whether dates such as "{example}" have the day or the month '
            "first. Export them as year-month-day."
        )
    formats = *_PLAIN, *(_DAY_FIRST if days else _MONTH_FIRST)
    database.execute(f"CREATE OR REPLACE MACRO moment(t) AS coalesce({_ISO}, {_parsed(formats)})")
    if days:
        return "day"
    return "month" if months else None


def _parsed(formats: tuple[str, ...]) -> str:
    """A year of two digits would be read as one of the first century, and so isn't read."""
    listed = ", ".join(sql.text(date + time) for date in formats for time in _TIMES)
    found = f"try_strptime(t, [{listed}])"
    return f"(CASE WHEN year({found}) BETWEEN 1800 AND 2999 THEN {found} END)"
