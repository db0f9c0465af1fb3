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
    missing = np.isnan(rows.values).sum(axis=0) / max(len(rows), 1)
    gaps = [
        f"{name} {share:.1%}" for name, share in zip(study.features, missing, strict=True) if share
    ]
    if gaps:
        yield f"Missing values: {', '.join(gaps)}."


def describe_party(study: VerticalStudy, party: str, rows: Rows, policy: Policy) -> Iterator[str]:
    yield f"The data fits the party {party}: {len(rows):,} rows of {rows.patients:,} patients."
    holds = party == study.holder
    other = study.partner if holds else study.holder
    yield f'\nAll that the study "{study.name}" can send out of this site.'
    yield f"\nSealed for {other}, which learns:"
    yield "  about how many patients this site has, and which of them it has too"
    yield from (f"  {disclosure}" for disclosure in study.disclosures(party))
    yield f"\nIn the clear, and withheld if it rests on fewer than {policy.min_cell} patients:"
    yield from (f"  {kind.sends}" for kind in (Overlap, JointResults)[: 1 + holds])


def describe_counts(counts: dict[str, int]) -> Iterator[str]:
    return (f"{count:>10,} {what}" for what, count in counts.items())


def describe_attrition(cohort: Cohort, counts: Array) -> Iterator[str]:
    for step, removed in zip(cohort.steps, counts, strict=False):
        yield f"{removed:>10,.0f} patients removed by {step}"
    for kind, rows in zip(UNMAPPED, counts[len(cohort.steps) :], strict=True):
        yield f"{rows:>10,.0f} rows with {kind.replace('_', ' ')}"


def describe_plan(study: Study, policy: Policy) -> Iterator[str]:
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
            yield from _describe(releases)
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


def _describe(releases: list[Release]) -> Iterator[str]:
    request, size = releases[0].request, max(release.size for release in releases)
    times = sum(release.times for release in releases)
    if size:
        often = "once" if times == 1 else f"up to {times:,} times"
        numbers = "1 number" if size == 1 else f"up to {size:,} numbers"
        yield f"  {_FORMS[request.release]:<12}  {request.sends} ({numbers}, {often})"


def describe_audit(entries: Iterable[Entry]) -> Iterator[str]:
    """Raises BrokenChainError, after the summary of all entries before the break."""
    sends = {kind.wire_name: kind.sends for kind in _requests(Request) if hasattr(kind, "sends")}
    counts: dict[tuple[str, str], Counter[tuple[str, str]]] = {}
    sizes: Counter[tuple[str, str, str, str]] = Counter()
    times: dict[tuple[str, str], list[str]] = {}
    try:
        for entry in entries:
            run = entry.study, entry.run
            counts.setdefault(run, Counter())[entry.form, entry.kind] += 1
            sizes[*run, entry.form, entry.kind] += entry.size
            times.setdefault(run, [entry.time, ""])[1] = entry.time
    finally:
        for (study, run_id), kinds in counts.items():
            first, last = (time[:19].replace("T", " ") for time in times[study, run_id])
            yield f'Study "{study}", run {run_id or "not joined"}, {first} to {last} UTC'
            for (form, kind), count in sorted(kinds.items()):
                size = sizes[study, run_id, form, kind]
                what = f": {sends[kind]}" if kind in sends else ""
                yield f"  {form:<8}{count:>7,} sent{size:>14,} bytes  {kind}{what}"


def _requests(kind: type[Request]) -> list[type[Request]]:
    return [found for own in kind.__subclasses__() for found in (own, *_requests(own))]


def describe_ledger(store: Store) -> Iterator[str]:
    for charge in ledger.charges(store):
        cost = f"epsilon {charge.epsilon:g}, delta {charge.delta:g}"
        yield f'Study "{charge.study}", run {charge.run}: {cost}.'
    if ledger.charges(store):
        yield "Privacy spent in all: epsilon {:g}, delta {:g}.".format(*ledger.spent(store))
