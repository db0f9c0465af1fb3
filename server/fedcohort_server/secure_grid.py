"""Secure sums over any Flower grid. Strategies see one checked answer, and never a mask."""

import itertools
from collections.abc import Iterable

import numpy as np
from flwr.app import Message, RecordDict
from flwr.serverapp import Grid
from safetensors import SafetensorError

from fedcohort_core import arrays
from fedcohort_core.arrays import Array, Arrays
from fedcohort_core.errors import FedcohortError
from fedcohort_core.protocol import envelope, secure_sum
from fedcohort_core.protocol.envelope import Envelope
from fedcohort_core.protocol.flower_internals import Run
from fedcohort_core.protocol.handshake import Hello
from fedcohort_core.protocol.plan import Plan, Release
from fedcohort_core.protocol.request import Request
from fedcohort_server.roll_call import Federation, RollCall

_FEDERATION_NODE = 2


class SecureSumGrid(Grid):
    """The federation as a single node.

    Its reply to a "sum" request is the total, and to an "each" request the sites' arrays stacked
    in the order of their names. If a site drops out, all agree new keys and are asked again.
    """

    def __init__(self, grid: Grid, federation: Federation, plan: Plan, hello: Hello) -> None:
        self._grid = grid
        self.plan = plan
        self.sites = sorted(federation.sites)
        self.roll = RollCall(grid, federation, hello)
        self._ids = itertools.count(1)
        self._answers: dict[str, Message] = {}

    @property
    def run(self) -> Run:
        return self._grid.run

    def set_run(self, run: Run) -> None:
        self._grid.set_run(run)

    def create_message(
        self,
        content: RecordDict,
        message_type: str,
        dst_node_id: int,
        group_id: str,
        ttl: float | None = None,
    ) -> Message:
        return self._grid.create_message(content, message_type, dst_node_id, group_id, ttl)

    def get_node_ids(self) -> list[int]:
        return [_FEDERATION_NODE]

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        answers = {str(next(self._ids)): answer for answer in self.send_and_receive(messages)}
        self._answers.update(answers)
        return list(answers)

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        return [self._answers.pop(key) for key in message_ids if key in self._answers]

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        """Answer each message for the federation. A site is waited for, whatever the timeout."""
        return [
            envelope.reply(message, arrays.to_bytes(self._answer(message))) for message in messages
        ]

    def ask_one(self, request: Request, node: int, activity: str) -> Message | None:
        """Ask one site for its own reply. Returns None if the site must be waited for."""
        (message,) = envelope.address(request, [node])
        envelope.stamp(message, self.roll.keying)
        (reply,) = self._grid.send_and_receive([message])
        if not self.roll.answered(reply, f"{activity}: "):
            return None
        self.roll.progressed()
        return reply

    def _answer(self, message: Message) -> Arrays:
        """Ask all sites, under fresh keys each time, until all answer one attempt."""
        asked = Envelope.read(message)
        release = self.plan[asked.stage, asked.kind]
        while True:
            self.roll.agree_keys()
            if (answer := self._attempt(message, release)) is not None:
                self.roll.progressed()
                return answer
            self.roll.keying = ""

    def _attempt(self, message: Message, release: Release) -> Arrays | None:
        """Ask all sites once, and combine their replies. Returns None if any did not answer."""
        roll = self.roll
        is_sum = release.request.release == "sum"
        form = release.request.words
        envelope.stamp(message, roll.keying)
        message_type = message.metadata.message_type
        messages = [Message(message.content, node, message_type) for node in roll.nodes]
        total = np.zeros(release.size if is_sum else 0, form.dtype)
        clear_answers = {}
        histories = {}
        for reply in self._grid.send_and_receive(messages):
            if not roll.answered(reply, f"{release.stage.activity}: "):
                continue
            site = roll.nodes[reply.metadata.src_node_id]
            try:
                if is_sum:
                    total += _words(reply, release)
                else:
                    clear_answers[site] = _values(reply, release)
                histories[site] = envelope.history_of(reply)
            except (ValueError, KeyError, SafetensorError) as error:
                raise FedcohortError(
                    f"{release.stage.activity}: the reply of site {site} was refused: "
                    f"{error if type(error) is ValueError else 'it is of the wrong type'}."
                ) from None
        if len(histories) < len(self.sites):
            return None
        if is_sum:
            _require_one_history(histories, release)
            return secure_sum.from_fixed(total, release.shapes, form)
        return {
            name: np.stack([clear_answers[site][name] for site in self.sites])
            for name in release.shapes
        }


def _require_one_history(histories: dict[str, object], release: Release) -> None:
    """Raise unless all sites have answered the same requests, without which a total is noise."""
    first_site = min(histories)
    if others := sorted(site for site in histories if histories[site] != histories[first_site]):
        raise FedcohortError(
            f"{release.stage.activity}: {', '.join(others)} answered other requests in this run "
            f"than {first_site}, so the masks do not cancel. A site may have lost its state, or "
            "joined another run meanwhile. Start a new run with another --out."
        )


def _words(reply: Message, release: Release) -> Array:
    """Read a masked reply's words. Raises ValueError unless they are of the planned size."""
    body = envelope.body_of(reply)
    expected = release.bytes
    if len(body) != expected:
        raise ValueError(f"its size is {len(body):,} bytes, and the plan's shape has {expected:,}")
    return np.frombuffer(body, release.request.words.dtype)


def _values(reply: Message, release: Release) -> Arrays:
    """Read a clear reply's arrays. Raises ValueError unless they are as planned."""
    values = arrays.from_bytes(envelope.body_of(reply))
    if arrays.shapes_of(values) != release.shapes:
        raise ValueError(f"its shape is not the plan's {release.shapes}")
    if any(array.dtype != np.float64 or np.isinf(array).any() for array in values.values()):
        raise ValueError("it is of the wrong type, or not finite")
    return values
