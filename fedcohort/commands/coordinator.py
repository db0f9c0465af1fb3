"""Commands for the investigator who runs a federation of real hospitals."""

import logging
from pathlib import Path
from typing import Annotated

from typer import Option

from fedcohort.commands import RunFolder, StudyFile, named_files
from fedcohort_core.errors import InputError

OwnKit = Annotated[Path, Option(metavar="KITS/coordinator", help="The coordinator's kit.")]


def provision(
    out: Annotated[Path, Option(metavar="KITS", help="The folder of kits.")],
    host: Annotated[str | None, Option(help="The name or address that the sites dial.")] = None,
    port: Annotated[int | None, Option(min=1, max=65535, help="The port that they dial.")] = None,
    sites: Annotated[str, Option(metavar="A,B,C", help="Sites to make kits for.")] = "",
    sign: Annotated[
        list[str] | None, Option(metavar="NAME=FILE", help="Admit a site that made its own key.")
    ] = None,
    renew: Annotated[str, Option(metavar="A,B", help='Sites, or "coordinator", to renew.')] = "",
    revoke: Annotated[str, Option(metavar="A,B", help="Sites to refuse from now on.")] = "",
    days: Annotated[int, Option(min=1, max=3650, help="How long a certificate lasts.")] = 730,
) -> None:
    """Make the kits of a federation; or add, renew or revoke a site."""
    from fedcohort.provisioning import COORDINATOR, Kits, check_names

    kits = Kits(out, days)
    requests = named_files("--sign", sign or [])
    check_names([*_names(sites), *requests])
    if not (_names(sites) or requests or _names(renew) or _names(revoke)):
        raise InputError("Give --sites, --sign, --renew or --revoke.")
    if not kits.exist:
        if not (host and port) or renew or revoke:
            raise InputError(
                f"{out} has no kits yet. To make them, give --host, --port and --sites."
            )
        print(kits.found(host, port))
    elif COORDINATOR not in _names(renew):
        address = kits.address
        other_host = (host or address.host).lower() != address.host
        other_port = port and port != address.port
        if other_host or other_port:
            raise InputError(f"The kits in {out} dial {address}. To move, add --renew coordinator.")
    for name in _names(revoke):
        print(kits.revoke(name))
    for name in _names(renew):
        print(kits.renew(name, host, port))
    for name in _names(sites):
        print(kits.add(name))
    for name, request in requests.items():
        print(kits.sign(name, request))
    if warning := kits.size_warning():
        print(warning)


def server(
    study: StudyFile,
    kit: OwnKit,
    out: RunFolder,
    sites: Annotated[str, Option(metavar="A,B", help="Only these of the kit's sites.")] = "",
    listen: Annotated[
        str | None, Option(metavar="ADDRESS:PORT", help="Where to listen, if not the kit's port.")
    ] = None,
    predict: Annotated[
        str | None, Option(metavar="NAME", help="Have a vertical study's parties apply this model.")
    ] = None,
) -> None:
    """Coordinate a study. After a crash, the same command resumes it."""
    from fedcohort import terminal
    from fedcohort_server import deployment, run_folder

    terminal.show_messages(logging.INFO, timed=True)
    with terminal.progress_bars() as progress:
        deployment.serve(
            study, kit, out, sites=_names(sites), listen=listen, progress=progress, predict=predict
        )
    if predict:
        _, results = run_folder.read(out)
        terminal.show([f"The risks are with {results.holder}."])
    else:
        terminal.show_results(out)


def health(kit: OwnKit) -> None:
    """Exit with 0 if the coordinator answers gRPC's health check."""
    from fedcohort_server import deployment

    deployment.check_health(kit)
    print("The coordinator is serving.")


def _names(listed: str) -> list[str]:
    return [name.strip() for name in listed.split(",") if name.strip()]
