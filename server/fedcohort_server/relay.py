"""Passing sealed letters between the two parties of a vertical study.

The coordinator keeps nothing of the conversation. After a break it has the parties agree new keys,
and they go on from their own bookmarks.
"""

import itertools
import time
from dataclasses import dataclass, field

import numpy as np
from safetensors import SafetensorError

from fedcohort_core import arrays
from fedcohort_core.arrays import Array
from fedcohort_core.errors import FedcohortError
from fedcohort_core.protocol import envelope
from fedcohort_core.protocol.stages import Stage
from fedcohort_server.checkpoints import StageCost
from fedcohort_server.driver import Driver
from fedcohort_strategies.designs.vertical.requests import Turn
from fedcohort_strategies.designs.vertical.study import VerticalStudy

STAGE = Stage("letters", range(0))
_SAVE_EVERY_SECONDS = 1.0
TURNS, SECONDS, BYTES = range(3)


@dataclass(frozen=True)
class Traffic:
    """spent: [each model and last the alignment, TURNS, SECONDS, or BYTES of each party]"""

    spent: Array


@dataclass
class Relay:
    study: VerticalStudy
    driver: Driver
    traffic: Traffic = field(init=False)

    def run(self) -> Array:
        """Until both parties are done. Returns what that took, as in `Traffic`."""
        roll, checkpoints = self.driver.grid.roll, self.driver.checkpoints
        saved = checkpoints and checkpoints.load(STAGE, Traffic)
        self.traffic = saved[0] if saved else Traffic(np.zeros((len(self.study.models) + 1, 4)))
        roll.agree_keys()
        while not self._converse():
            roll.keying = ""
            roll.agree_keys()
        return self.traffic.spent

    def _converse(self) -> bool:
        """False if it broke off."""
        study, grid, spent = self.study, self.driver.grid, self.traffic.spent
        nodes = {study.party(site): node for node, site in grid.roll.nodes.items()}
        letter, done, model, due = np.empty(0, np.uint8), [False, False], -1, 0.0
        for turn in itertools.count():
            party, start = (study.holder, study.partner)[turn % 2], time.perf_counter()
            stage = self._stage(model)
            self.driver.progress(stage, int(spent[model, TURNS]), None)
            request = Turn(stage=STAGE.name, round=turn, letter=letter)
            if (reply := grid.ask_one(request, nodes[party], stage.activity)) is None:
                return False
            try:
                found = arrays.from_bytes(envelope.body_of(reply))
                letter, done[turn % 2] = found["letter"], bool(found["done"])
                model = range(-1, len(study.models))[int(found["model"]) + 1]
            except ValueError, KeyError, IndexError, TypeError, SafetensorError:
                raise FedcohortError(f"The reply of site {party} is of the wrong type.") from None
            now = time.perf_counter()
            spent[model, [TURNS, SECONDS, BYTES + turn % 2]] += 1, now - start, letter.size
            if self.driver.checkpoints and (now > due or all(done)):
                self.driver.checkpoints.save(STAGE, self.traffic, StageCost())
                due = now + _SAVE_EVERY_SECONDS
            if all(done):
                break
        for at in range(-1, model + 1):
            self.driver.progress(self._stage(at), int(spent[at, TURNS]), int(spent[at, TURNS]))
        return True

    def _stage(self, model: int) -> Stage:
        if model < 0:
            return Stage("alignment", range(0))
        return Stage("training", range(0), list(self.study.models)[model])
