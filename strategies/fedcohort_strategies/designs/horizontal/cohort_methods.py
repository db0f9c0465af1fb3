"""A cohort's rules as sentences of the methods section."""

from collections.abc import Iterable, Iterator

from fedcohort_core.cohort.definition import AgeRule, Cohort, CountRule, Criterion
from fedcohort_core.results.results import Results
from fedcohort_core.results.wording import listed, plural
from fedcohort_core.study.study import Study

_MOMENTS = {"first_encounter": "the first encounter", "entry": "entry", "index": "the index"}


def eligibility(study: Study, results: Results) -> str:
    """How the cohort was made from raw records, or nothing if the sites gave tables."""
    if not (cohort := study.cohort):
        return ""
    sentences = [*_entry(cohort), *_outcome(cohort)]
    if cohort.min_cases:
        sentences.append(f"A site needed {plural(cohort.min_cases, 'case')} to take part.")
    if sites_left_out := results.sites_with_too_few_cases:
        sentences.append(f"That left out {listed(sites_left_out, 40)}.")
    return " ".join(sentences)


def _entry(cohort: Cohort) -> Iterator[str]:
    criteria = "; or ".join(map(_criterion, cohort.entry.any.values()))
    yield f"Each site built the cohort from its own records. A patient entered it at {criteria}."
    if mask := cohort.entry.mask:
        yield (
            f"Records did not count towards entry during an episode of {_events(mask.events)}, "
            f"nor from {plural(mask.before_days, 'day')} before its last record to "
            f"{plural(mask.after_days, 'day')} after."
        )
    lengths = {"day": cohort.index.days, "hour": cohort.index.hours}
    delay = listed(plural(length, unit) for unit, length in lengths.items() if length)
    when = f"{delay} after entry" if delay else "at entry"
    yield f"The index, when the prediction is made, was {when}."
    if cohort.rules:
        yield f"We required {listed(map(_rule, cohort.rules.values()), 40)}."


def _criterion(criterion: Criterion) -> str:
    words = f"a record of {_events(criterion.events)}"
    if criterion.count > 1:
        words = f"{criterion.count} records of {_events(criterion.events)} on different days"
        if "within_days" in criterion.model_fields_set:
            words += f" within {plural(criterion.within_days, 'day')}"
    if near := criterion.near:
        if near.hours is not None:
            reach = f"within {plural(near.hours, 'hour')} of"
        else:
            reach = f"within {plural(near.days, 'day')} of" if near.days else "on the day of"
        words += f" {reach} one of {_events(near.events)}"
    return words


def _rule(rule: AgeRule | CountRule) -> str:
    amount = f"at least {rule.at_least:,}"
    if "at_most" in rule.model_fields_set:
        amount = f"{rule.at_least:,} to {rule.at_most:,}" if rule.at_most else "no"
    if isinstance(rule, AgeRule):
        return f"an age of {amount} at {_MOMENTS[rule.at]}"
    when = "at any time" if rule.when == "ever" else "before the index"
    if rule.when != "ever" and "lookback_days" in rule.model_fields_set:
        when = f"in the {plural(rule.lookback_days, 'day')} before the index"
    return f"{amount} records of {_events(rule.events)} {when}"


def _outcome(cohort: Cohort) -> Iterator[str]:
    outcome = cohort.outcome
    since = _MOMENTS[outcome.since]
    horizon = ""
    if outcome.horizon_days is not None:
        horizon = f", within {plural(outcome.horizon_days, 'day')} of {since}"
    yield (
        f"A case had a record of {_events(outcome.events)} from the index on{horizon}, and "
        "patients with an earlier one were excluded."
    )
    if outcome.competing:
        yield (
            f"A record of {_events(outcome.competing)} excluded any patient before the index, "
            "and a non-case at any time."
        )
    if outcome.known_after:
        settled = f", or a record of {_events(outcome.settled_by)}" if outcome.settled_by else ""
        days = plural(outcome.known_after, "day")
        yield f"A non-case needed a contact at least {days} after {since}{settled}."


def _events(events: Iterable[str]) -> str:
    return " or ".join(f'"{event}"' for event in events)
