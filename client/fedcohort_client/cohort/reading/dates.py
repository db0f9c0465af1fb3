"""Defines the SQL macro `moment`, which reads an ISO date or any other that leaves no doubt.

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
_DAY_FIRST = "%d/%m/%Y", "%d-%m-%Y"
_MONTH_FIRST = "%m/%d/%Y", "%m-%d-%Y"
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
    """Have `moment` read only ISO dates, which is quick."""
    database.execute(f"CREATE OR REPLACE MACRO moment(t) AS {_ISO}")


def read_others_too(
    database: Database, texts: str, file: object, earlier: Order | None
) -> Order | None:
    """Have `moment` read other spellings too, and return which comes first, if that is known.

    texts: a query for one file's dates that aren't ISO, as t. They settle day against month.
    earlier: what the file's other dates have shown.
    """
    fits_day_first = f"{_parsed(_DAY_FIRST)} IS NOT NULL"
    fits_month_first = f"{_parsed(_MONTH_FIRST)} IS NOT NULL"
    ((shows_day_first, shows_month_first, ambiguous),) = database.rows(
        f"""SELECT bool_or({fits_day_first} AND NOT {fits_month_first}),
            bool_or({fits_month_first} AND NOT {fits_day_first}),
            min(t) FILTER ({_parsed(_DAY_FIRST)} <> {_parsed(_MONTH_FIRST)})
        FROM (SELECT DISTINCT t FROM ({texts}))"""
    )
    is_day_first = shows_day_first or earlier == "day"
    is_month_first = shows_month_first or earlier == "month"
    if is_day_first and is_month_first:
        raise InputError(f"{file}: some dates have the day first, and others the month.")
    if ambiguous and not (is_day_first or is_month_first):
        raise InputError(
            f'{file}: nothing shows whether dates such as "{ambiguous}" have the day or the month '
            "first. Export them as year-month-day."
        )
    formats = _PLAIN + (_DAY_FIRST if is_day_first else _MONTH_FIRST)
    database.execute(f"CREATE OR REPLACE MACRO moment(t) AS coalesce({_ISO}, {_parsed(formats)})")
    if is_day_first:
        return "day"
    return "month" if is_month_first else None


def _parsed(formats: tuple[str, ...]) -> str:
    """Write the SQL that reads t in any of these formats, with or without a time.

    A year of two digits would be read as one of the first century, and so isn't read.
    """
    listed = ", ".join(sql.text(date + time) for date in formats for time in _TIMES)
    timestamp = f"try_strptime(t, [{listed}])"
    return f"(CASE WHEN year({timestamp}) BETWEEN 1800 AND 2999 THEN {timestamp} END)"
