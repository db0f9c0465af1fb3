"""Any method as a Flower strategy. The coordinator runs every method through these hooks."""

import logging
from collections.abc import Iterable

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

from fedcohort_core.arrays import Record, from_bytes
from fedcohort_core.protocol import envelope
from fedcohort_core.protocol.method import Method


class MethodStrategy[State: Record](Strategy):
    """One of Flower's rounds is one exchange of the method. Once it is done, a round is empty.

    The grid must be a `SecureSumGrid`, which turns the sites' replies into one. The strategy
    holds the method's state, and ignores the arrays that Flower hands it, since copying a state
    in and out of them would take longer than a small model's round.
    request: the next one, or None when the method is done.
    """

    def __init__(self, method: Method[State], state: State) -> None:
        self.method = method
        self.state = state
        self.request = method.ask(state)

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        return envelope.address(self.request, list(grid.get_node_ids())) if self.request else []

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        for total in replies:
            self.state = self.method.tell(self.state, from_bytes(envelope.body_of(total)))
            self.method.check(self.state)
            self.request = self.method.ask(self.state)
        return None, None

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """There is nothing to send, since evaluation is a method of its own."""
        return []

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> None:
        return None

    def summary(self) -> None:
        method = self.method
        logging.getLogger("flwr").info("Stage %s of %s", method.stage.name, method.study.name)
