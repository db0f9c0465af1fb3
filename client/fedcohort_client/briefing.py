"""What `check` and `audit` tell a steward: what a study would send out, and what has left."""

from collections import Counter
from collections.abc import Iterable, Iterator

import numpy as np

from fedcohort_client.policy import Policy
from fedcohort_client.state import ledger
from fedcohort_client.state.audit import Entry
from fedcohort_client.state.store import Store
from fedcohort_core.arrays import Array
from fedcohort_core.cohort.definition import UNMAPPED, Cohort
from fedcohort_core.protocol.plan import Release, plan
from fedcohort_core.protocol.request import Request
from fedcohort_core.site.rows import Rows
from fedcohort_core.study.study import Study
from fedcohort_strategies.designs.vertical.requests import JointResults, Overlap
from fedcohort_strategies.designs.vertical.study import VerticalStudy

_FORMS = {"sum": "masked", "each": "in the clear", "relay": "sealed"}


def describe_rows(study: Study, rows: Rows) -> Iterator[str]:
    """Describe a site's rows: how many there are, their outcomes and their missing values."""
    yield f"The data fits the study: {len(rows):,} rows of {rows.patients:,} patients."
    yield from describe_counts(rows.counts)
    if study.cohort and rows.attrition.size:
        yield from describe_attrition(study.cohort, rows.attrition[0])
    if not study.has_enough_cases(rows):
        yield "This site has fewer cases than the study's min_cases, and would be left out."
    if rows.excluded:
        yield f"The study drops {rows.excluded:,} other rows, which are incomplete."
    counts = np.bincount(rows.outcome, minlength=len(study.outcome.groups))
    classes = (
        f"{name} {count:,}" for name, count in zip(study.outcome.groups, counts, strict=True)
    )
    yield f'Rows by "{study.outcome.column}": {", ".join(classes)}.'
    missing_shares = np.isnan(rows.values).sum(axis=0) / max(len(rows), 1)
    gaps = [
        f"{name} {share:.1%}"
        for name, share in zip(study.features, missing_shares, strict=True)
        if share
    ]
    if gaps:
        yield f"Missing values: {', '.join(gaps)}."


def describe_party(study: VerticalStudy, party: str, rows: Rows, policy: Policy) -> Iterator[str]:
    """Describe a party's rows, and all that a vertical study can send out of its site."""
    yield f"The data fits the party {party}: {len(rows):,} rows of {rows.patients:,} patients."
    is_holder = party == study.holder
    other_party = study.partner if is_holder else study.holder
    yield f'\nAll that the study "{study.name}" can send out of this site.'
    yield f"\nSealed for {other_party}, which learns:"
    yield "  about how many patients this site has, and which of them it has too"
    yield from (f"  {disclosure}" for disclosure in study.disclosures(party))
    yield f"\nIn the clear, and withheld if it rests on fewer than {policy.min_cell} patients:"
    yield f"  {Overlap.sends}"
    if is_holder:
        yield f"  {JointResults.sends}"


def describe_counts(counts: dict[str, int]) -> Iterator[str]:
    """List what was counted while the data was read, one count a line."""
    return (f"{count:>10,} {what}" for what, count in counts.items())


def describe_attrition(cohort: Cohort, counts: Array) -> Iterator[str]:
    """List the patients whom each step of a cohort removed, and the rows that weren't mapped."""
    for step, removed in zip(cohort.steps, counts, strict=False):
        yield f"{removed:>10,.0f} patients removed by {step}"
    for kind, rows in zip(UNMAPPED, counts[len(cohort.steps) :], strict=True):
        yield f"{rows:>10,.0f} rows with {kind.replace('_', ' ')}"


def describe_plan(study: Study, policy: Policy) -> Iterator[str]:
    """Describe all that a study can send out of a site, activity by activity."""
    yield f'All that the study "{study.name}" can send out of this site:'
    activities: dict[str, dict[type[Request], list[Release]]] = {}
    for release in plan(study).values():
        stage = release.stage
        testing = stage.model and not stage.fits_model
        activity = f"Testing {stage.model}" if testing else stage.activity
        activities.setdefault(activity, {}).setdefault(release.request, []).append(release)
    for activity, requests in activities.items():
        yield f"\n{activity}"
        for releases in requests.values():
            yield from _describe_releases(releases)
    if study.validation.leave_one_site_out:
        yield "\nEach site of the run adds one replicate to the sizes above."
    for exposure in study.exposures:
        yield f"\nThe coordinator can work out this site's own model or sums, by {exposure}."
    yield "\nMasked: the coordinator can read only the total over all sites."
    yield from study.guarantees(policy.min_cell)
    yield (
        "Besides these, the site sends its certificate, a public key, its min_cell, receipts, "
        "and a fixed code\nif it refuses or fails. No row, identifier or cell value is sent."
    )


def _describe_releases(releases: list[Release]) -> Iterator[str]:
    """Sum up an activity's releases of one request in a line, unless they hold no number."""
    request = releases[0].request
    size = max(release.size for release in releases)
    times = sum(release.times for release in releases)
    if size:
        how_often = "once" if times == 1 else f"up to {times:,} times"
        numbers = "1 number" if size == 1 else f"up to {size:,} numbers"
        yield f"  {_FORMS[request.release]:<12}  {request.sends} ({numbers}, {how_often})"


def describe_audit(entries: Iterable[Entry]) -> Iterator[str]:
    """Summarise an audit log: for each run, the messages and bytes of each kind that left.

    Raises BrokenChainError, after the summary of all entries before the break.
    """
    sends = {kind.wire_name: kind.sends for kind in _subclasses(Request) if hasattr(kind, "sends")}
    counts: dict[tuple[str, str], Counter[tuple[str, str]]] = {}
    sizes: Counter[tuple[str, str, str, str]] = Counter()
    first_times: dict[tuple[str, str], str] = {}
    last_times: dict[tuple[str, str], str] = {}
    rosters: dict[tuple[str, str], dict[str, None]] = {}
    try:
        for entry in entries:
            run = entry.study, entry.run
            counts.setdefault(run, Counter())[entry.form, entry.kind] += 1
            sizes[*run, entry.form, entry.kind] += entry.size
            first_times.setdefault(run, entry.time)
            last_times[run] = entry.time
            if entry.kind == "Roster":
                rosters.setdefault(run, {})[entry.detail] = None
    finally:
        for (study, run_id), kinds in counts.items():
            first = _to_the_second(first_times[study, run_id])
            last = _to_the_second(last_times[study, run_id])
            yield f'Study "{study}", run {run_id or "not joined"}, {first} to {last} UTC'
            for roster in rosters.get((study, run_id), ()):
                yield f"  Sites: {roster}"
            for (form, kind), count in sorted(kinds.items()):
                size = sizes[study, run_id, form, kind]
                content = f": {sends[kind]}" if kind in sends else ""
                yield f"  {form:<8}{count:>7,} sent{size:>14,} bytes  {kind}{content}"


def _to_the_second(iso_time: str) -> str:
    return iso_time[:19].replace("T", " ")


def _subclasses(kind: type[Request]) -> Iterator[type[Request]]:
    for subclass in kind.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)


def describe_ledger(store: Store) -> Iterator[str]:
    """List the privacy that each run has spent at a site, and the total."""
    for charge in ledger.charges(store):
        cost = f"epsilon {charge.epsilon:g}, delta {charge.delta:g}"
        yield f'Study "{charge.study}", run {charge.run}: {cost}.'
    if ledger.charges(store):
        epsilon, delta = ledger.spent(store)
        yield f"Privacy spent in all: epsilon {epsilon:g}, delta {delta:g}."
