"""Places diagnoses, results and deaths in time, against the visits in which they happened."""

from fedcohort_client.cohort.database import Database

# OMOP's conventions allow records for this long after a death, as bills and results come late.
_DAYS_AFTER_DEATH = 60


def place_in_time(database: Database) -> None:
    """Mend the times of the tables `all_*`, and make `fates(id, death, ...)`."""
    _mend_ends(database)
    _date_diagnoses(database)
    _move_to_the_days_visit(database)
    _find_fates(database)


def _mend_ends(database: Database) -> None:
    """Move an end before its start to the start if on the same day, or else make it unknown."""
    backwards = 'SELECT countif(ended::DATE < "time"::DATE) FROM all_encounters'
    database.count_in("encounters", "ends before the start, which count as unknown", backwards)
    database.execute(
        """UPDATE all_encounters SET ended = CASE WHEN ended::DATE = "time"::DATE THEN "time" END
        WHERE ended < "time" """
    )


def _date_diagnoses(database: Database) -> None:
    """Date an undated diagnosis at its visit's end, and none of a stay's before the stay."""
    if database.number('SELECT countif("time" IS NULL) FROM all_diagnoses'):
        database.execute(
            """UPDATE all_diagnoses d SET "time" = e.closed FROM (
                SELECT id, encounter_id, max(
                    CASE WHEN kind = 'inpatient' THEN ended ELSE coalesce(ended, "time") END
                ) AS closed FROM all_encounters GROUP BY ALL) e
            WHERE d."time" IS NULL AND d.id = e.id AND d.encounter_id = e.encounter_id"""
        )
    database.execute(
        """UPDATE all_diagnoses d SET "time" = e.began FROM (
            SELECT id, encounter_id, min("time") AS began, bool_or(kind = 'inpatient') AS is_stay
            FROM all_encounters WHERE kind = 'inpatient' OR NOT is_day("time") GROUP BY ALL) e
        WHERE d.id = e.id AND d.encounter_id = e.encounter_id AND d."time" < began
            AND (is_stay OR d."time" = began::DATE)"""
    )


def _move_to_the_days_visit(database: Database) -> None:
    """Move what has only a date to that day's admission, or else to its first visit."""
    database.execute(
        """CREATE TABLE first_visits AS
        SELECT id, "time"::DATE::TIMESTAMP AS midnight,
            coalesce(min("time") FILTER (kind = 'inpatient'), min("time")) AS began
        FROM all_encounters WHERE NOT is_day("time") GROUP BY ALL"""
    )
    for table in ("all_diagnoses", "all_labs"):
        database.execute(
            f"""UPDATE {table} entry SET "time" = began FROM first_visits visit
            WHERE entry.id = visit.id AND entry."time" = midnight"""
        )
    database.execute("DROP TABLE first_visits")


def _find_fates(database: Database) -> None:
    """Make `fates`, with each patient's first and last visit, death and doubtful dates.

    A death with no time of day comes after all else on that day.
    """
    database.execute(
        f"""CREATE TABLE fates AS
        SELECT id, first_encounter, last_encounter, death,
            coalesce(year(first_encounter) < year(birth), false) AS is_birth_in_doubt,
            coalesce(
                is_unclear OR death::DATE < birth
                OR last_start::DATE > death::DATE + {_DAYS_AFTER_DEATH}, false
            ) AS is_death_in_doubt
        FROM patients
        LEFT JOIN (
            SELECT id, min("time") AS first_encounter, max("time") AS last_start,
                max(greatest("time", ended)) AS last_encounter
            FROM all_encounters WHERE "time" IS NOT NULL GROUP BY ALL) USING (id)
        LEFT JOIN (
            SELECT id,
                coalesce(
                    min("time") FILTER (NOT is_day("time")), min("time") + INTERVAL 86399 SECOND
                ) AS death,
                coalesce(max("time")::DATE - min("time")::DATE > 1, true) AS is_unclear
            FROM all_deaths GROUP BY ALL) USING (id)"""
    )
    database.count(
        "patients with a visit in a year before their birth",
        "SELECT countif(is_birth_in_doubt) FROM fates",
    )
    database.count(
        "patients whose date of death is unknown, given two ways, or long before a visit",
        "SELECT countif(is_death_in_doubt) FROM fates",
    )
