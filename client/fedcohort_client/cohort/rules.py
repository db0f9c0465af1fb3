"""Works out each patient's entry, index and outcome, and the first step that excludes them."""

from fedcohort_client.cohort import sql
from fedcohort_client.cohort.database import Database
from fedcohort_core.cohort import definition
from fedcohort_core.cohort.definition import AgeRule, Cohort, CountRule, Criterion, Death, Mask


def age_at(time: str) -> str:
    """Write the SQL for a patient's age at a time, in completed years."""
    birthday_is_to_come = f"(month({time}), day({time})) < (month(birth), day(birth))"
    return f"(year({time}) - year(birth) - ({birthday_is_to_come})::INT)"


def apply(database: Database, cohort: Cohort) -> None:
    """Make `trace`, in which every patient has an outcome and perhaps an `excluded_by`."""
    _find_entries(database, cohort)
    _add_observed_until(database)
    tallies = ", ".join(f"{tally} AS {name}" for name, tally in _tallies(cohort).items())
    exclusions = " ".join(
        f"WHEN {condition} THEN {sql.text(step)}" for step, condition in _exclusions(cohort).items()
    )
    database.execute(
        f"""CREATE TABLE trace AS
        SELECT id, patient_id, site, birth, sex, entry, "index", (is_case > 0)::INT AS outcome,
            CASE {exclusions} END AS excluded_by
        FROM timeline JOIN (
            SELECT id, {tallies} FROM timeline LEFT JOIN events USING (id) GROUP BY id
        ) USING (id)"""
    )


def _find_entries(database: Database, cohort: Cohort) -> None:
    """Make `entries`, with each patient's entry, index and last contact."""
    criteria = cohort.entry.any.values()
    evidence_events = []
    for criterion in criteria:
        evidence_events += criterion.events
        if criterion.near:
            evidence_events += criterion.near.events
    database.execute(f"CREATE TABLE evidence AS {_unmasked(evidence_events, cohort.entry.mask)}")
    met = " UNION ALL ".join(f"({_met(criterion)})" for criterion in criteria)
    database.execute(
        f"""CREATE TABLE entries AS
        SELECT *, entry + INTERVAL {cohort.index.days * 24 + cohort.index.hours} HOUR AS "index"
        FROM patients
        LEFT JOIN (SELECT id, min("time") AS entry FROM ({met}) GROUP BY ALL) USING (id)
        JOIN fates USING (id)
        LEFT JOIN (
            SELECT id, max("time") AS last_contact FROM (
                SELECT id, last_encounter AS "time" FROM fates
                UNION ALL SELECT id, "time" FROM diagnoses UNION ALL SELECT id, "time" FROM labs
            ) GROUP BY ALL) USING (id)"""
    )


def _tallies(cohort: Cohort) -> dict[str, str]:
    """Write the SQL for each count of a patient's events that the outcome and the rules need."""
    outcome = cohort.outcome
    in_horizon = "true"
    if outcome.horizon_days is not None:
        in_horizon = f'"time"::DATE <= {sql.name(outcome.since)}::DATE + {outcome.horizon_days}'
    deaths = [name for name, event in cohort.events.items() if isinstance(event, Death)]
    is_death = sql.one_of("event", deaths)
    settling_events = _count(outcome.settled_by, '"time" >= entry')
    # An event that comes after the horizon shows that the patient was followed that far.
    late_events = _count(outcome.events, f"NOT ({in_horizon}) AND (NOT has_periods OR {is_death})")
    tallies = {
        "is_case": _count(outcome.events, f'"time" >= "index" AND {in_horizon}'),
        "earlier": _count([*outcome.events, *outcome.competing], '"time" < "index"'),
        "competes": _count(outcome.competing, in_horizon),
        "settled": f"{settling_events} + {late_events}",
    }
    for number, rule in enumerate(cohort.rules.values()):
        if isinstance(rule, CountRule):
            tallies[f"rule{number}"] = _count(rule.events, _window(rule))
    return tallies


def _exclusions(cohort: Cohort) -> dict[str, str]:
    """Write the SQL for whether each of the cohort's steps excludes a patient, over the tallies."""
    exclusions = {
        definition.NO_ENTRY: "entry IS NULL",
        definition.CONTRADICTORY: "is_birth_in_doubt",
    }
    if any(isinstance(event, Death) for event in cohort.used_events):
        exclusions[definition.CONTRADICTORY] += " OR is_death_in_doubt"
    for number, (name, rule) in enumerate(cohort.rules.items()):
        value = age_at(sql.name(rule.at)) if isinstance(rule, AgeRule) else f"rule{number}"
        is_within = f"{value} BETWEEN {rule.at_least} AND {rule.at_most}"
        exclusions[name] = f"NOT coalesce({is_within}, false)"
    end_of_follow_up = f"{sql.name(cohort.outcome.since)}::DATE + {cohort.outcome.known_after}"
    is_followed = f"coalesce(observed_until >= {end_of_follow_up}, false)"
    return exclusions | {
        definition.EARLIER: "earlier > 0",
        definition.COMPETING: "is_case = 0 AND competes > 0",
        definition.FOLLOW_UP: f"is_case = 0 AND settled = 0 AND NOT {is_followed}",
    }


def _add_observed_until(database: Database) -> None:
    """Make `timeline`, which is `entries` with the day until which each patient is followed.

    A patient is followed to the end of the unbroken observation period that has their index, or
    else, if the export has no period for them, to their last contact.
    """
    database.execute(
        """CREATE TABLE timeline AS
        WITH marked AS (
            SELECT id, "time", ended, "time" > 1 + max(ended) OVER (
                PARTITION BY id ORDER BY "time", ended
                ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING) AS follows_a_gap
            FROM (SELECT DISTINCT id, "time", ended FROM periods WHERE ended IS NOT NULL)
        ), unbroken AS (
            SELECT id, min("time") AS began, max(ended) AS ended FROM (
                SELECT *, sum(coalesce(follows_a_gap, false)::INT)
                    OVER (PARTITION BY id ORDER BY "time", ended) AS run
                FROM marked)
            GROUP BY id, run
        ), observed AS (
            SELECT id, max(ended) FILTER (began <= "index"::DATE) AS period_end, true AS is_known
            FROM unbroken JOIN entries USING (id) GROUP BY id
        )
        SELECT entries.*, is_known IS NOT NULL AS has_periods,
            CASE WHEN is_known THEN period_end ELSE last_contact::DATE END AS observed_until
        FROM entries LEFT JOIN observed USING (id)"""
    )


def _count(events: list[str], when: str) -> str:
    return f"count(*) FILTER ({sql.one_of('event', events)} AND {when})"


def _window(rule: CountRule) -> str:
    start = f'"index" - INTERVAL {rule.lookback_days} DAY'
    return "true" if rule.when == "ever" else f'"time" < "index" AND "time" >= {start}'


def _unmasked(names: list[str], mask: Mask | None) -> str:
    """Write the query for those events' occurrences, apart from any in a masking episode."""
    evidence = f"SELECT * FROM events e WHERE {sql.one_of('event', names)}"
    if mask is None:
        return evidence
    episodes = f"""
        SELECT id, least(min(day), max(day) - {mask.before_days}) AS opens,
            max(day) + {mask.after_days} AS closes
        FROM (
            SELECT id, day,
                countif(gap > {mask.gap_days}) OVER (PARTITION BY id ORDER BY day) AS episode
            FROM (
                SELECT id, day,
                    coalesce(day - lag(day) OVER (PARTITION BY id ORDER BY day), 0) AS gap
                FROM (SELECT DISTINCT id, "time"::DATE AS day FROM events
                    WHERE {sql.one_of("event", mask.events)})))
        GROUP BY id, episode"""
    within = 'm.id = e.id AND e."time"::DATE BETWEEN opens AND closes'
    return f"{evidence} AND NOT EXISTS (FROM ({episodes}) m WHERE {within})"


def _met(criterion: Criterion) -> str:
    """Write the query for the (id, time) of each moment at which a criterion is met."""
    occurrences = f"FROM evidence e WHERE {sql.one_of('e.event', criterion.events)}"
    if near := criterion.near:
        is_close = f'abs(o."time"::DATE - e."time"::DATE) <= {near.days}'
        if near.hours is not None:
            is_close = f'abs(epoch(o."time") - epoch(e."time")) <= {near.hours * 3600}'
        is_other_event = f"o.id = e.id AND {sql.one_of('o.event', near.events)}"
        occurrences += f" AND EXISTS (FROM evidence o WHERE {is_other_event} AND {is_close})"
    return f"""
        SELECT id, "time" FROM (
            SELECT id, e."time"::DATE AS day, min(e."time") AS "time"
            {occurrences} GROUP BY id, day)
        QUALIFY day - lag(day, {criterion.count - 1}) OVER (PARTITION BY id ORDER BY day)
            <= {criterion.within_days}"""
