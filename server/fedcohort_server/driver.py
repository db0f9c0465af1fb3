"""Running a method to its end, from wherever an earlier attempt left it."""

import time
from collections.abc import Callable

from flwr.app import ArrayRecord, ConfigRecord

from fedcohort_core.arrays import Record
from fedcohort_core.protocol.history import History, StageCost
from fedcohort_core.protocol.method import Method
from fedcohort_core.protocol.stages import Stage
from fedcohort_server.checkpoints import Checkpoints
from fedcohort_server.relay import Relay
from fedcohort_server.secure_grid import SecureSumGrid
from fedcohort_strategies.designs.vertical.methods import Traffic
from fedcohort_strategies.flower import MethodStrategy

# Sites answer a repeated exchange alike, so all that a crash costs is the time since the last save.
_SAVE_EVERY_SECONDS = 0.25
_WORK_PER_SAVE = 20

type Progress = Callable[[Stage, int, int | None], None]
"""Told the stage, the exchanges made in it, and how many there will be if that is known."""


class Driver:
    """Takes methods through their exchanges on a grid, and saves their states on the way."""

    def __init__(
        self, grid: SecureSumGrid, checkpoints: Checkpoints | None, progress: Progress
    ) -> None:
        self.grid = grid
        self.checkpoints = checkpoints
        self.progress = progress

    def new_history(self) -> History:
        """The history of a run in which the sites have agreed keys, and nothing else is done."""
        self.grid.roll.agree_keys()
        return History(self.grid.roll.min_cell, self.grid.sites, self.grid.plan)

    def run[State: Record](self, method: Method[State], history: History) -> State:
        """Take the method to its final state, which it then concludes into the history."""
        state = method.start(history)
        cost = StageCost()
        if self.checkpoints and (saved := self.checkpoints.load(method.stage, type(state))):
            state, cost = saved
        history.costs[method.stage.name] = cost
        if isinstance(state, Traffic):
            Relay(method, state, self).run()
        else:
            state = self._exchange(MethodStrategy(method, state), cost)
        method.conclude(state, history)
        return state

    def _exchange[State: Record](self, strategy: MethodStrategy[State], cost: StageCost) -> State:
        method = strategy.method
        no_arrays = ArrayRecord()
        no_config = ConfigRecord()
        start = time.perf_counter() - cost.seconds
        due = time.perf_counter() + _SAVE_EVERY_SECONDS
        if strategy.request:
            self.progress(method.stage, cost.exchanges, method.expected_exchanges)
        while request := strategy.request:
            round = cost.exchanges + 1
            messages = strategy.configure_train(round, no_arrays, no_config, self.grid)
            strategy.aggregate_train(round, self.grid.send_and_receive(messages))
            cost.asked[request.wire_name] += 1
            is_last = strategy.request is None
            if (traced := method.traced(strategy.state, round, is_last=is_last)) is not None:
                cost.trace[round] = traced
            now = time.perf_counter()
            cost.seconds = now - start
            if self.checkpoints and (now >= due or is_last):
                self.checkpoints.save(method.stage, strategy.state, cost)
                took = time.perf_counter() - now
                due = now + max(_SAVE_EVERY_SECONDS, _WORK_PER_SAVE * took)
            self.progress(method.stage, round, round if is_last else method.expected_exchanges)
        return strategy.state
