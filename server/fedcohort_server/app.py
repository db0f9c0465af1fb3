"""The coordinator as a ServerApp for `flwr run`, which takes study, kit and out as run config."""

import logging
from pathlib import Path

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from fedcohort_core.errors import InputError
from fedcohort_server.deployment import deployed
from fedcohort_server.queue_grid import log

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    """Coordinate the study that the run config names, on the SuperLink's grid."""
    log.setLevel(logging.INFO)
    log.handlers = logging.getLogger("flwr").handlers
    if absent := [key for key in ("study", "kit", "out") if not context.run_config.get(key)]:
        raise InputError(f"The --run-config lacks {' and '.join(absent)}.")
    study, kit, out = (Path(str(context.run_config[key])) for key in ("study", "kit", "out"))
    with deployed(study, kit, out) as coordinator:
        coordinator.study.require_supernodes()
        coordinator.main(grid)
    log.info("The run is in %s.", out)
