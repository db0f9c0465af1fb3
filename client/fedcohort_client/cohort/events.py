"""The table `events(event, id, time)`: each occurrence of each of a cohort's named events."""

from fedcohort_client.cohort import sql
from fedcohort_client.cohort.database import Database
from fedcohort_client.cohort.lab_results import Units
from fedcohort_core.cohort.definition import Cohort, Death, Diagnosis, Encounter, Lab

POSITIVE = {"positive", "pos", "detected", "true"}
NEGATIVE = {"negative", "neg", "not detected", "false"}
# A result such as "<6.5" meets a threshold only if every value that it allows would.
AT_LEAST = "converted >= given AND coalesce(comparator, '>') IN ('>', '>=')"
BELOW = """CASE coalesce(comparator, '<=') WHEN '<=' THEN converted < given
    WHEN '<' THEN converted <= given ELSE false END"""


def find(database: Database, cohort: Cohort, units: Units) -> None:
    names = ", ".join(map(sql.text, cohort.events))
    database.execute(f'CREATE TABLE events (event ENUM ({names}), id INT, "time" TIMESTAMP)')
    for name, event in cohort.events.items():
        rows = _lab_rows(event, units) if isinstance(event, Lab) else _rows(name, event)
        database.execute(f'INSERT INTO events SELECT {sql.text(name)}, id, "time" FROM ({rows})')


def _rows(name: str, event: Diagnosis | Encounter | Death) -> str:
    """A repeated row counts once."""
    if isinstance(event, Death):
        return 'SELECT id, death AS "time" FROM fates WHERE death IS NOT NULL'
    tests = [sql.one_of("kind", event.kinds) if event.kinds else "true"]
    if isinstance(event, Encounter):
        moment = '"time"'
        if event.at == "end":
            moment = "ended"
            tests.append("ended IS NOT NULL AND NOT is_open")
        return f"""SELECT DISTINCT id, encounter_id, {moment} AS "time" FROM encounters
            WHERE {" AND ".join(tests)}"""
    tests.append(f"event = {sql.text(name)}")
    if event.primary:
        tests.append('"primary"')
    return f'SELECT DISTINCT id, "time" FROM coded WHERE {" AND ".join(tests)}'


def _lab_rows(event: Lab, units: Units) -> str:
    """The results that pass each of the event's tests."""
    result = 'SELECT id, "time", loinc, number, comparator, words, unit'
    passing = [f"{result} FROM results WHERE {sql.one_of('loinc', event.loinc)} AND {says(event)}"]
    for thresholds, test in ((event.at_least, AT_LEAST), (event.below, BELOW)):
        if thresholds:
            passing.append(
                f"{result} FROM ({units.in_accepted(event.loinc, thresholds)}) WHERE {test}"
            )
    if passing[1:] and not event.equals:
        del passing[0]
    return f'SELECT DISTINCT id, "time" FROM ({" INTERSECT ".join(passing)})'


def says(event: Lab) -> str:
    """SQL for whether a result is one of the event's words."""
    if not event.equals:
        return "true"
    words = {word.lower() for word in event.equals}
    words = words.union(*(synonyms for synonyms in (POSITIVE, NEGATIVE) if synonyms & words))
    number = r"CASE WHEN comparator IS NULL THEN regexp_replace(number::TEXT, '\.0$', '') END"
    tests = (sql.one_of(column, sorted(words)) for column in ("words", "meaning", number))
    return f"coalesce({' OR '.join(tests)}, false)"
