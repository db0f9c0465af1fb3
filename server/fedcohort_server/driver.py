"""Running a method to its end, from wherever an earlier attempt left it."""

import time
from collections.abc import Callable

import numpy as np

from fedcohort_core.arrays import Record
from fedcohort_core.protocol import stages
from fedcohort_core.protocol.method import Method, Trainer
from fedcohort_core.protocol.stages import Stage
from fedcohort_server.checkpoints import Checkpoints, StageCost
from fedcohort_server.secure_grid import SecureSumGrid

# Sites answer a repeated exchange alike, so all that a crash costs is the time since the last save.
_SAVE_EVERY_SECONDS = 0.25
_WORK_PER_SAVE = 20

type Progress = Callable[[Stage, int, int | None], None]
"""Told the stage, the exchanges made in it, and how many there will be if that is known."""


class Driver:
    """efforts: by the name of each stage that has been run."""

    def __init__(
        self, grid: SecureSumGrid, checkpoints: Checkpoints | None, progress: Progress
    ) -> None:
        self.grid, self.checkpoints, self.progress = grid, checkpoints, progress
        self.costs: dict[str, StageCost] = {}

    def run[S: Record](self, method: Method[S], state: S) -> S:
        stage, cost = method.stage, StageCost()
        if self.checkpoints and (saved := self.checkpoints.load(stage, type(state))):
            state, cost = saved
        self.costs[stage.name] = cost
        trainer = method if isinstance(method, Trainer) else None
        total, trace = trainer.model.rounds if trainer else None, _tracer(trainer)
        start = time.perf_counter() - cost.seconds
        due = time.perf_counter() + _SAVE_EVERY_SECONDS
        if request := method.ask(state):
            self.progress(stage, cost.exchanges, total)
        while request:
            state = method.exchange(state, request, self.grid)
            cost.asked[request.wire_name] += 1
            request = method.ask(state)
            if trainer:
                trainer.check(state)
                trace(state, cost, request is None)
            now = time.perf_counter()
            cost.seconds = now - start
            if self.checkpoints and (now >= due or not request):
                self.checkpoints.save(stage, state, cost)
                took = time.perf_counter() - now
                due = now + max(_SAVE_EVERY_SECONDS, _WORK_PER_SAVE * took)
            self.progress(stage, cost.exchanges, total if request else cost.exchanges)
        return state


def _tracer[S: Record](trainer: Trainer[S] | None) -> Callable[[S, StageCost, bool], None]:
    """Keeps a few replicates' weights at the traced rounds and the last, for learning curves."""
    if trainer is None or trainer.stage.replicates.start:
        return lambda *_: None
    study, model = trainer.study, trainer.stage.model
    replicates, rounds = (
        stages.learning(study, model).replicates,
        stages.traced_rounds(study, model),
    )

    def trace(state: S, cost: StageCost, last: bool) -> None:
        if replicates and (last or cost.exchanges in rounds):
            cost.trace[cost.exchanges] = trainer.current(state)[replicates].astype(np.float32)

    return trace
