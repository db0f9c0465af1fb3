"""Passing sealed letters between the two parties of a vertical study.

The coordinator keeps nothing of the conversation. After a break it has the parties agree new keys,
and they go on from their own bookmarks.
"""

import itertools
import time
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from safetensors import SafetensorError

from fedcohort_core import arrays
from fedcohort_core.errors import FedcohortError
from fedcohort_core.protocol import envelope
from fedcohort_core.protocol.history import StageCost
from fedcohort_core.protocol.method import Method
from fedcohort_core.protocol.stages import Stage
from fedcohort_strategies.designs.vertical.methods import Traffic
from fedcohort_strategies.designs.vertical.requests import Turn
from fedcohort_strategies.designs.vertical.study import VerticalStudy

if TYPE_CHECKING:
    from fedcohort_server.driver import Driver


_SAVE_EVERY_SECONDS = 1.0
# The part of the conversation that comes before the first model.
_ALIGNMENT = -1


class Relay:
    """Gives each party the other's last letter in turn, and counts the traffic in place."""

    def __init__(self, method: Method[Any], traffic: Traffic, driver: Driver) -> None:
        self._study = cast(VerticalStudy, method.study)
        self._stage = method.stage
        self._traffic = traffic
        self._driver = driver

    def run(self) -> None:
        """Relay letters until both parties are done."""
        roll = self._driver.grid.roll
        roll.agree_keys()
        while not self._converse():
            roll.keying = ""
            roll.agree_keys()

    def _converse(self) -> bool:
        """Relay one conversation, and return whether it ended without breaking off."""
        study = self._study
        driver = self._driver
        traffic = self._traffic
        nodes = {study.party(site): node for node, site in driver.grid.roll.nodes.items()}
        parties = [study.holder, study.partner]
        letter = np.empty(0, np.uint8)
        is_done = [False, False]
        part = _ALIGNMENT
        due = 0.0
        for turn in itertools.count():
            side = turn % 2
            start = time.perf_counter()
            stage = self._shown_stage(part)
            driver.progress(stage, int(traffic.turns[part]), None)
            request = Turn(stage=self._stage.name, round=turn, letter=letter)
            reply = driver.grid.ask_one(request, nodes[parties[side]], stage.activity)
            if reply is None:
                return False
            try:
                answer = arrays.from_bytes(envelope.body_of(reply))
                letter = answer["letter"]
                is_done[side] = bool(answer["done"])
                part = range(_ALIGNMENT, len(study.models))[int(answer["model"]) + 1]
            except ValueError, KeyError, IndexError, TypeError, SafetensorError:
                message = f"The reply of site {parties[side]} is of the wrong type."
                raise FedcohortError(message) from None
            now = time.perf_counter()
            traffic.turns[part] += 1
            traffic.seconds[part] += now - start
            traffic.sent[part, side] += letter.size
            if driver.checkpoints and (now > due or all(is_done)):
                driver.checkpoints.save(self._stage, traffic, StageCost())
                due = now + _SAVE_EVERY_SECONDS
            if all(is_done):
                break
        for finished in range(_ALIGNMENT, part + 1):
            turns = int(traffic.turns[finished])
            driver.progress(self._shown_stage(finished), turns, turns)
        return True

    def _shown_stage(self, part: int) -> Stage:
        """What the progress bar says that the parties are doing."""
        if part == _ALIGNMENT:
            return Stage("alignment", "Finding the common patients", range(0))
        model = list(self._study.models)[part]
        return Stage("training", f"Training {model}", range(0), model, fits_model=True)
