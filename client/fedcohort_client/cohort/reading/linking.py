"""Gives each row its patient's number, even where a program has respelt the identifier."""

import re

from fedcohort_client.cohort.database import Database
from fedcohort_client.tables import identifiers
from fedcohort_core.errors import InputError


def number_patients(database: Database, file: object) -> None:
    """Make `patients` from `all_patients`, with one numbered row for each identifier."""
    database.execute("DELETE FROM all_patients WHERE patient_id IS NULL AND birth IS NULL")
    database.count_in("patients", "rows", "SELECT count(*) FROM all_patients")
    database.execute(
        """CREATE TABLE patients AS
        SELECT (row_number() OVER (ORDER BY patient_id) - 1)::INT AS id, * FROM (
            SELECT DISTINCT patient_id, birth, sex, site FROM all_patients
            WHERE patient_id IS NOT NULL)"""
    )
    twice = "SELECT patient_id FROM patients GROUP BY ALL HAVING count(*) > 1 ORDER BY ALL LIMIT 1"
    for (patient,) in database.rows(twice):
        raise InputError(f'{file}: the patient "{patient[:40]}" has two rows that disagree.')
    spare = "SELECT count(*) - (SELECT count(*) FROM patients) FROM all_patients"
    database.count_in("patients", "repeated rows, or rows with no identifier", spare)


def with_patient_numbers(rows: str) -> str:
    """Give a query `id` in place of patient_id, which becomes `stranger` if nobody has it."""
    return f"""SELECT * EXCLUDE patient_id, CASE WHEN id IS NULL THEN patient_id END AS stranger
        FROM ({rows}) LEFT JOIN (SELECT patient_id, id FROM patients) USING (patient_id)"""


def link(database: Database, table: str, file: object) -> None:
    """Match what differs only in letter case, refuse what is in doubt, and count the rest."""
    rows = f"all_{table}"
    if database.number(f"SELECT count(stranger) FROM {rows}"):
        _refuse_doubtful(database, rows, file)
        database.execute(
            f"""UPDATE {rows} SET id = patients.id, stranger = NULL FROM patients
            WHERE stranger IS NOT NULL AND lower(stranger) = lower(patient_id)"""
        )
    filled = 'countif(id IS NOT NULL OR stranger IS NOT NULL OR "time" IS NOT NULL)'
    ((total, linked, example),) = database.rows(
        f"SELECT {filled}, count(id), min(stranger) FROM {rows}"
    )
    if total and not linked:
        such_as = f', such as "{example[:40]}",' if example else ""
        raise InputError(
            f"{file}: none of its identifiers{such_as} is a patient's in "
            f"{database.names['patients']}. Export all tables with the same identifiers."
        )
    # Some layouts have their deaths in another table, whose rows are counted already.
    if list(database.names.values()).count(database.names[table]) == 1:
        database.count_in(table, "rows", f"SELECT {total or 0}")
        database.count_in(table, "rows of no known patient", f"SELECT {(total or 0) - linked}")


def _refuse_doubtful(database: Database, rows: str, file: object) -> None:
    """Refuse an unknown identifier that is rounded, or is nearly some patient's."""
    strangers = f"(SELECT DISTINCT stranger FROM {rows} WHERE stranger IS NOT NULL)"
    for (rounded,) in database.rows(
        f"FROM {strangers} WHERE rounded(stranger) IS NOT NULL LIMIT 1"
    ):
        raise InputError(
            f'{file} has {identifiers.ROUNDED}, "{rounded}". {identifiers.EXPORT_AGAIN}'
        )
    loosely = "ltrim(regexp_replace(lower({}), '[\\s.'']', '', 'g'), '0')"
    near_matches = f"""SELECT stranger, min(patient_id), count(*) FROM {strangers} JOIN patients
        ON {loosely.format("stranger")} = {loosely.format("patient_id")} GROUP BY ALL
        HAVING countif(lower(stranger) = lower(patient_id)) <> 1 ORDER BY ALL LIMIT 1"""
    for stranger, patient, _ in database.rows(near_matches):
        advice = identifiers.EXPORT_AGAIN
        if re.fullmatch(r"\d+", stranger + patient):
            digits = max(len(stranger), len(patient))
            advice += f" If all have {digits} digits, a mapping can say id_digits = {digits}."
        raise InputError(
            f'{file} has the identifier "{stranger[:40]}", and {database.names["patients"]} has '
            f'"{patient[:40]}". They may or may not be the same patient. {advice}'
        )
