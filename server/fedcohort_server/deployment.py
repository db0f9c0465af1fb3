"""A coordinator for real hospitals: from a kit, resumable, on gRPC or on Flower's SuperLink."""

import ipaddress
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path

import grpc
from cryptography import x509
from grpc_health.v1 import health_pb2, health_pb2_grpc

from fedcohort_core import files
from fedcohort_core.errors import FedcohortError, InputError
from fedcohort_core.protocol import wire
from fedcohort_core.protocol.kit import MEMBERS, Address, Kit, Members, name_of
from fedcohort_core.settings import read_text
from fedcohort_server import external, run_folder
from fedcohort_server.checkpoints import Checkpoints
from fedcohort_server.coordinator import Coordinator
from fedcohort_server.driver import Progress
from fedcohort_server.grpc_grid import GrpcGrid
from fedcohort_server.queue_grid import log
from fedcohort_server.roll_call import Federation
from fedcohort_strategies.studies import study_from_toml


@contextmanager
def deployed(
    study_file: Path,
    kit_folder: Path,
    out: Path,
    sites: list[str] | None = None,
    predict: str | None = None,
) -> Iterator[Coordinator]:
    """Claim the run's folder, and give the coordinator that begins or resumes the run there.

    sites: those of the kit to run with, if not all. predict: a vertical study's saved model.
    """
    text = read_text(study_file)
    study = study_from_toml(text, str(study_file))
    kit = Kit.read(kit_folder, "coordinator")
    saved = external.saved_model(study, study_file.parent)
    kit_sites = _members(kit_folder).sites
    sites = study.roster(list(kit_sites)) or sites
    if predict:
        study = study.predicting(predict)
    if unknown := [site for site in sites or [] if site not in kit_sites]:
        raise InputError(f"The kit has no site {unknown[0]}. It has {', '.join(kit_sites)}.")
    if not kit_sites:
        raise InputError(f"The kit {kit_folder} has no sites. Add some with provision.")
    with run_folder.claimed(out):
        if not Checkpoints.exist(out):
            run_folder.refuse_if_finished(out)
            run_folder.refuse_foreign_study(out, text)
        published = run_folder.is_finished(out)
        checkpoints = Checkpoints(out, study, sorted(set(sites or kit_sites)), published=published)
        roster = checkpoints.record.sites
        has_lost_a_site = not set(roster) <= set(kit_sites)
        asks_for_other_sites = sites and set(sites) != {*roster, *checkpoints.record.ineligible}
        if has_lost_a_site or asks_for_other_sites:
            raise InputError(
                f"The run in {out} began with the sites {', '.join(roster)}, and can only go on "
                "with them all. To run with others, choose another --out."
            )
        if checkpoints.record.fixed:
            log.info("Resuming the run in %s.", out)
        files.write(out / run_folder.STUDY, text)

        def admits(certificate: x509.Certificate) -> bool:
            return name_of(certificate) in roster and _members(kit_folder).admits(certificate)

        federation = Federation(roster, kit.authority, admits)
        yield Coordinator(
            study.with_site_count(len(roster)), text, federation, out, checkpoints, saved=saved
        )


def serve(
    study_file: Path,
    kit_folder: Path,
    out: Path,
    *,
    sites: list[str] | None = None,
    listen: str | None = None,
    progress: Progress | None = None,
    predict: str | None = None,
) -> None:
    """Coordinate a study over gRPC until it ends. listen: the address, if not the kit's port."""
    with deployed(study_file, kit_folder, out, sites, predict) as coordinator:
        coordinator.progress = progress
        kit = Kit.read(kit_folder, "coordinator")
        limit = wire.message_limit(coordinator.study)
        listen = listen or _listen_address(kit.address)
        with GrpcGrid(kit, listen, coordinator.federation.admits, limit) as grid:
            log.info("Listening on %s.", listen)
            coordinator.run_on(grid)


def check_health(kit_folder: Path) -> None:
    """Ask the coordinator for the standard gRPC health check, with its own kit."""
    kit = Kit.read(kit_folder, "coordinator")
    credentials = grpc.ssl_channel_credentials(kit.authority, kit.key, kit.certificate)
    with grpc.secure_channel(f"dns:///{kit.address}", credentials) as channel:
        try:
            health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=5)
        except grpc.RpcError as error:
            message = f"The coordinator at {kit.address} does not answer: {error.details()}"
            raise FedcohortError(message) from None


def _listen_address(address: Address) -> str:
    """Choose where to listen: every interface, unless the kits only ever dial this machine."""
    if address.host == "localhost":
        return f"127.0.0.1:{address.port}"
    try:
        if ipaddress.ip_address(address.host).is_loopback:
            return str(address)
    except ValueError:
        pass
    return f"[::]:{address.port}"


def _members(kit_folder: Path) -> Members:
    """Read the members as they are now, so that a revocation holds from the next message."""
    path = kit_folder / MEMBERS
    status = path.stat() if path.exists() else None
    version = (status.st_mtime_ns, status.st_ino) if status else None
    return _read_members(path, version)


@lru_cache(maxsize=1)
def _read_members(path: Path, _version: object) -> Members:
    return Members.read(path)
