"""Finds each occurrence of each of a cohort's named events."""

from fedcohort_client.cohort import sql
from fedcohort_client.cohort.database import Database
from fedcohort_client.cohort.lab_results import Units
from fedcohort_core.cohort.definition import Cohort, Death, Diagnosis, Encounter, Lab

POSITIVE = {"positive", "pos", "detected", "true"}
NEGATIVE = {"negative", "neg", "not detected", "false"}
# A result such as "<6.5" meets a threshold only if every value that it allows would.
AT_LEAST = "converted >= study_number AND coalesce(comparator, '>') IN ('>', '>=')"
BELOW = """CASE coalesce(comparator, '<=') WHEN '<=' THEN converted < study_number
    WHEN '<' THEN converted <= study_number ELSE false END"""


def find(database: Database, cohort: Cohort, units: Units) -> None:
    """Make the table `events(event, id, time)`."""
    names = ", ".join(map(sql.text, cohort.events))
    database.execute(f'CREATE TABLE events (event ENUM ({names}), id INT, "time" TIMESTAMP)')
    for name, event in cohort.events.items():
        rows = _lab_rows(event, units) if isinstance(event, Lab) else _rows(name, event)
        database.execute(f'INSERT INTO events SELECT {sql.text(name)}, id, "time" FROM ({rows})')


def _rows(name: str, event: Diagnosis | Encounter | Death) -> str:
    """Write the query for an event's occurrences, in which a repeated row counts once."""
    if isinstance(event, Death):
        return 'SELECT id, death AS "time" FROM fates WHERE death IS NOT NULL'
    conditions = [sql.one_of("kind", event.kinds) if event.kinds else "true"]
    if isinstance(event, Encounter):
        moment = '"time"'
        if event.at == "end":
            moment = "ended"
            conditions.append("ended IS NOT NULL AND NOT is_open")
        return f"""SELECT DISTINCT id, encounter_id, {moment} AS "time" FROM encounters
            WHERE {" AND ".join(conditions)}"""
    conditions.append(f"event = {sql.text(name)}")
    if event.primary:
        conditions.append('"primary"')
    return f'SELECT DISTINCT id, "time" FROM coded WHERE {" AND ".join(conditions)}'


def _lab_rows(event: Lab, units: Units) -> str:
    """Write the query for the results that meet all of the event's conditions."""
    select = 'SELECT id, "time", loinc, number, comparator, words, unit'
    queries = []
    if event.equals or not (event.at_least or event.below):
        is_the_test = sql.one_of("loinc", event.loinc)
        queries.append(f"{select} FROM results WHERE {is_the_test} AND {says(event)}")
    for thresholds, condition in ((event.at_least, AT_LEAST), (event.below, BELOW)):
        if thresholds:
            converted = units.in_accepted(event.loinc, thresholds)
            queries.append(f"{select} FROM ({converted}) WHERE {condition}")
    return f'SELECT DISTINCT id, "time" FROM ({" INTERSECT ".join(queries)})'


def says(event: Lab) -> str:
    """Write the SQL for whether a result is one of the event's words, or a synonym."""
    if not event.equals:
        return "true"
    words = {word.lower() for word in event.equals}
    for synonyms in (POSITIVE, NEGATIVE):
        if synonyms & words:
            words |= synonyms
    number_as_text = (
        r"CASE WHEN comparator IS NULL THEN regexp_replace(number::TEXT, '\.0$', '') END"
    )
    conditions = (
        sql.one_of(column, sorted(words)) for column in ("words", "meaning", number_as_text)
    )
    return f"coalesce({' OR '.join(conditions)}, false)"
