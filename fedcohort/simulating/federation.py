"""Wiring a simulation's coordinator to its sites, with throw-away certificates."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from fedcohort.authority import Authority
from fedcohort.simulating import simulated_sites
from fedcohort.simulating.simulated_sites import pooled_weights
from fedcohort.simulating.workers import Launcher
from fedcohort_client.app import Responder
from fedcohort_core.protocol import wire
from fedcohort_core.protocol.kit import Address, Kit
from fedcohort_core.protocol.refusals import Refusal, RefusedError
from fedcohort_core.results.results import TradeoffPoint
from fedcohort_core.saved.saved_model import SavedModel
from fedcohort_core.site.rows import Rows
from fedcohort_core.study.study import Study
from fedcohort_server.conduct import Findings
from fedcohort_server.coordinator import Coordinator
from fedcohort_server.driver import Progress
from fedcohort_server.grpc_grid import GrpcGrid
from fedcohort_server.queue_grid import InProcessGrid
from fedcohort_server.roll_call import Federation
from fedcohort_strategies.designs.vertical.study import VerticalStudy

_LOOPBACK = Address(format=1, host="127.0.0.1", port=0)


def run(
    study: Study,
    study_text: str,
    sites: Mapping[str, Rows],
    out: Path | None = None,
    launcher: Launcher | None = None,
    progress: Progress | None = None,
    tradeoff: list[TradeoffPoint] | None = None,
    homes: Path | None = None,
    saved: SavedModel | None = None,
) -> Findings:
    """Run a study on these sites' rows: in processes if there is a launcher, or else in this one.

    homes: where the sites keep their own results, if those are wanted.
    """
    study = study.with_site_count(len(sites), simulated=True)
    authority = Authority.new()
    kits = {name: authority.kit(name, "site", _LOOPBACK) for name in sites}
    federation = Federation(sorted(sites), authority.pem, admits=lambda _: True)
    coordinator = Coordinator(
        study, study_text, federation, out, progress=progress, tradeoff=tradeoff, saved=saved
    )
    if launcher:
        coordinator_kit = authority.kit("coordinator", "coordinator", _LOOPBACK)
        _in_processes(coordinator, coordinator_kit, kits, sites, homes, launcher)
    else:
        _in_this_process(coordinator, kits, sites, homes)
    assert coordinator.findings
    return coordinator.findings


def _add_pooled_arms(
    coordinator: Coordinator,
    sites: Mapping[str, Any],
    start: Callable[[Callable[[], Any]], Callable[[], Any]],
) -> None:
    """Start training the arms that need all sites' rows, and tell the coordinator where they are.

    start: takes a job, and returns the way to its result.
    """
    study = coordinator.study
    if not study.has_pooled_arm:
        return
    if isinstance(study, VerticalStudy):
        from fedcohort.simulating.vertical_simulation import clear_arms

        arms = start(partial(clear_arms, study, sites))
        coordinator.pooled = lambda model: arms()[model]
    else:
        weights = start(partial(simulated_sites.train_pooled, study, sites))
        coordinator.pooled = lambda model: pooled_weights(weights(), model)


def _in_this_process(
    coordinator: Coordinator, kits: Mapping[str, Kit], sites: Mapping[str, Rows], homes: Path | None
) -> None:
    """Run the coordinator with every site answering in this process."""
    study = coordinator.study
    _add_pooled_arms(coordinator, sites, cache)
    responders = {
        name: Responder(simulated_sites.hospital(study, kits[name], sites[name], homes))
        for name in sites
    }
    try:
        coordinator.run_on(InProcessGrid(responders))
    except RefusedError as error:
        # Here there is no steward but the caller.
        causes = [
            responder.gate.refused for responder in responders.values() if responder.gate.refused
        ]
        if error.refusal is Refusal.FAILED and causes:
            raise RefusedError(error.refusal, f"{error} {causes[0]}") from causes[0].__cause__
        raise
    finally:
        for responder in responders.values():
            responder.hospital.store.close()


def _in_processes(
    coordinator: Coordinator,
    coordinator_kit: Kit,
    kits: Mapping[str, Kit],
    sites: Mapping[str, Rows],
    homes: Path | None,
    launcher: Launcher,
) -> None:
    """Run the coordinator over gRPC on the loopback address, with a process for each site."""
    study = coordinator.study
    federation = coordinator.federation
    limit = wire.message_limit(study)
    debug = logging.getLogger("fedcohort").isEnabledFor(logging.DEBUG)
    with GrpcGrid(coordinator_kit, str(_LOOPBACK), federation.admits, limit) as grid:
        address = _LOOPBACK.model_copy(update={"port": grid.port})
        attend = partial(simulated_sites.attend, level=logging.DEBUG if debug else logging.WARNING)
        workers = []
        for name, rows in sites.items():
            kit = replace(kits[name], address=address)
            workers.append(launcher.start(f"site {name}", partial(attend, study, kit, rows, homes)))

        def watch() -> None:
            for worker in workers:
                worker.check()

        def start(job: Callable[[], Any]) -> Callable[[], Any]:
            worker = launcher.start("the pooled models", partial(simulated_sites.when_idle, job))
            return worker.result

        _add_pooled_arms(coordinator, sites, start)
        coordinator.federation = replace(federation, watch=watch)
        coordinator.run_on(grid)
