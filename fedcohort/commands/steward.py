"""Commands for a hospital's data steward."""

import logging
from contextlib import closing
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fedcohort.commands import DataFile, Device, MappingFile, StudyFile, Weights, use_weights
from fedcohort_core.errors import InputError


def enrol(
    name: Annotated[str, Option(help="The site's name in the federation.")],
    kit: Annotated[Path, Option(metavar="DIR", help="The folder that will be its kit.")],
) -> None:
    """Make a site's own key, and a request for the investigator to sign."""
    from fedcohort import provisioning

    request = provisioning.enrol(name, kit)
    print(f"Send {request} to the investigator. Copy the files that come back into {kit}.")


def check(
    study: StudyFile,
    data: DataFile,
    kit: Annotated[Path | None, Option(metavar="DIR", help="Check a kit and its policy.")] = None,
    state: Annotated[
        Path | None, Option(metavar="DIR", help="The client's, if not the kit.")
    ] = None,
    mapping: MappingFile = None,
) -> None:
    """Show every problem in a site's data, and all that the study would send out."""
    from fedcohort.terminal import show
    from fedcohort_client import briefing
    from fedcohort_client.policy import Policy, read_policy
    from fedcohort_client.sources import read_rows
    from fedcohort_client.state import ledger
    from fedcohort_client.state.earlier_patients import EarlierPatients
    from fedcohort_client.state.store import FILE, Store
    from fedcohort_client.tables.mapping import read_mapping
    from fedcohort_client.vertical.party_rows import guess_party
    from fedcohort_core.protocol.kit import Kit
    from fedcohort_strategies.designs.vertical.study import VerticalStudy
    from fedcohort_strategies.studies import read_study

    parsed = read_study(study)
    policy = read_policy(kit) if kit else Policy()
    site_mapping = read_mapping(mapping, kit)
    site_kit = Kit.read(kit, "site") if kit else None
    if site_kit:
        show([f"The kit is valid: {site_kit.name}, dialling {site_kit.address}."])
    if isinstance(parsed, VerticalStudy):
        parsed.require_extra()
        party = parsed.party(site_kit.name) if site_kit else guess_party(parsed, data, site_mapping)
        rows = read_rows(parsed, data, site=party, mapping=site_mapping)
        show(briefing.describe_party(parsed, party, rows, policy))
    else:
        rows = read_rows(parsed, data, mapping=site_mapping)
        show([*briefing.describe_rows(parsed, rows), ""])
        show(briefing.describe_plan(parsed, policy))
    spent = None
    if (folder := state or kit) and (folder / FILE).exists():
        with closing(Store.read_only(folder)) as store:
            show(briefing.describe_ledger(store))
            spent = ledger.spent(store)
            EarlierPatients(store, parsed, rows, policy.min_cell).require_distinct()
    if site_kit:
        policy.require(parsed, site_kit.name, spent)


def cohort(
    study: StudyFile,
    records: Annotated[
        str, Argument(metavar="FOLDER", help="Raw records, or a postgresql:// address.")
    ],
    out: Annotated[Path, Option(metavar="FILE", help="The table of one row a patient.")],
    trace: Annotated[
        Path | None, Option(metavar="FILE", help="Every patient's entry and exclusion.")
    ] = None,
    mapping: MappingFile = None,
) -> None:
    """Make a study's cohort from OMOP, MIMIC-IV, FHIR or plain records. It stays at the site."""
    from fedcohort.terminal import show
    from fedcohort_client import briefing
    from fedcohort_client.cohort.build import attrition, build
    from fedcohort_client.table_output import require_writable, write_table
    from fedcohort_client.tables.mapping import read_mapping
    from fedcohort_strategies.studies import read_study

    if (definition := read_study(study).cohort) is None:
        raise InputError(f"{study} has no [cohort] table.")
    source = records if records.startswith(("postgresql://", "postgres://")) else Path(records)
    if trace and trace.resolve() == out.resolve():
        raise InputError("--out and --trace must be different files.")
    for path in filter(None, (out, trace)):
        require_writable(path, source)
    built = build(definition, source, mapping=read_mapping(mapping))
    write_table(out, built.table)
    if trace:
        write_table(trace, built.trace.select(["patient_id", "entry_date", "excluded_by"]))
    show(briefing.describe_counts(built.counts))
    show(["", *briefing.describe_attrition(definition, attrition(definition, built.trace)[0]), ""])
    included = len(built.table)
    cases = int(built.table["outcome"].to_numpy().sum())
    screened = len(built.trace)
    show([f"Kept {included:,} of {screened:,} patients, {cases:,} with the outcome, in {out}."])
    show(f"{reason} So check and client refuse it." for reason in built.lacking)
    if not included:
        show(["The cohort is empty: the rules above removed every patient."])


def client(
    kit: Annotated[Path, Option(metavar="KITS/SITE", help="This site's kit.")],
    study: Annotated[Path, Option(metavar="FILE", help="This site's copy of the study file.")],
    data: Annotated[Path, Option(metavar="FILE", help="This site's table or records.")],
    once: Annotated[bool, Option("--once", help="Exit when the study ends.")] = False,
    state: Annotated[
        Path | None, Option(metavar="DIR", help="For the audit log and results. [default: the kit]")
    ] = None,
    new_run: Annotated[
        bool, Option("--new-run", help="Agree to a run with slightly other patients or sites.")
    ] = False,
    roster: Annotated[
        str | None, Option(metavar="CODE", help="Trust the sites whose code you have compared.")
    ] = None,
    predict: Annotated[
        Path | None, Option(metavar="DIR", help="Apply this party's share of a vertical model.")
    ] = None,
    mapping: MappingFile = None,
    weights: Weights = None,
    device: Device = None,
) -> None:
    """Take part in a study as a hospital. It only dials out."""
    from fedcohort import terminal
    from fedcohort_client import connection
    from fedcohort_client.hospital import Hospital
    from fedcohort_core import devices

    terminal.show_messages(logging.INFO, timed=True)
    use_weights(weights)
    hospital = Hospital.open(
        kit, study, data, state, new_run, mapping=mapping, predict=predict, roster=roster
    )
    with devices.using(device):
        connection.attend(hospital, data, once=once)


def audit(
    state: Annotated[Path, Argument(metavar="STATE", help="A client's kit or --state folder.")],
    entries: Annotated[bool, Option("--entries", help="Print every entry as JSON.")] = False,
) -> None:
    """Summarise what has left a site. Exits with 1 if the log's hash chain is broken."""
    import sqlite3

    from fedcohort.terminal import show
    from fedcohort_client import briefing
    from fedcohort_client.state.audit import BrokenChainError
    from fedcohort_client.state.store import Store

    try:
        with closing(Store.read_only(state)) as store:
            if entries:
                for entry in store.entries():
                    print(entry.model_dump_json())
            else:
                show(briefing.describe_audit(store.entries()))
                show(["Bytes include each message's header. A report counts only its numbers."])
                show(briefing.describe_ledger(store))
                show([f"The audit chain verifies. Its last hash is {store.head}."])
    except sqlite3.Error as error:
        raise BrokenChainError(f"The audit log in {state} cannot be read: {error}.") from None
