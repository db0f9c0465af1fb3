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

_FEDERATION = 2


class SecureSumGrid(Grid):
    """The federation as a single node.

    Its reply to a "sum" request is the total, and to an "each" request the sites' arrays stacked
    in the order of their names. If a site drops out, all agree new keys and are asked again.
    """

    def __init__(self, grid: Grid, federation: Federation, plan: Plan, hello: Hello) -> None:
        self._grid, self.plan = grid, plan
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
        return [_FEDERATION]

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        answers = {str(next(self._ids)): answer for answer in self.send_and_receive(messages)}
        self._answers.update(answers)
        return list(answers)

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        return [self._answers.pop(key) for key in message_ids if key in self._answers]

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        """No timeout applies: a site is waited for, never skipped."""
        return [envelope.reply(m, arrays.to_bytes(self._answer(m))) for m in messages]

    def ask_one(self, request: Request, node: int, activity: str) -> Message | None:
        """One site's own reply, or None if it must be waited for."""
        (message,) = envelope.address(request, [node])
        envelope.stamp(message, self.roll.keying)
        (reply,) = self._grid.send_and_receive([message])
        if not self.roll.answered(reply, f"{activity}: "):
            return None
        self.roll.progressed()
        return reply

    def _answer(self, message: Message) -> Arrays:
        asked = Envelope.read(message)
        release = self.plan[asked.stage, asked.kind]
        while True:
            self.roll.agree_keys()
            if (answer := self._attempt(message, release)) is not None:
                self.roll.progressed()
                return answer
            self.roll.keying = ""

    def _attempt(self, message: Message, release: Release) -> Arrays | None:
        roll, summed = self.roll, release.request.release == "sum"
        form = release.request.words
        envelope.stamp(message, roll.keying)
        kind = message.metadata.message_type
        messages = [Message(message.content, node, kind) for node in roll.nodes]
        total, clear, heard = np.zeros(release.size if summed else 0, form.dtype), {}, set()
        for reply in self._grid.send_and_receive(messages):
            if roll.answered(reply, f"{release.stage.activity}: "):
                site = roll.nodes[reply.metadata.src_node_id]
                try:
                    if summed:
                        total += _words(reply, release)
                    else:
                        clear[site] = _values(reply, release)
                except (ValueError, KeyError, SafetensorError) as error:
                    raise FedcohortError(
                        f"{release.stage.activity}: the reply of site {site} was refused: "
                        f"{error if type(error) is ValueError else 'it is of the wrong type'}."
                    ) from None
                heard.add(site)
        if len(heard) < len(self.sites):
            return None
        if summed:
            return secure_sum.from_fixed(total, release.shapes, form)
        return {name: np.stack([clear[s][name] for s in self.sites]) for name in release.shapes}


def _words(reply: Message, release: Release) -> Array:
    body, expected = envelope.body_of(reply), release.bytes
    if len(body) != expected:
        raise ValueError(f"its size is {len(body):,} bytes, and the plan's shape has {expected:,}")
    return np.frombuffer(body, release.request.words.dtype)


def _values(reply: Message, release: Release) -> Arrays:
    values = arrays.from_bytes(envelope.body_of(reply))
    if arrays.shapes_of(values) != release.shapes:
        raise ValueError(f"its shape is not the plan's {release.shapes}")
    if any(array.dtype != np.float64 or np.isinf(array).any() for array in values.values()):
        raise ValueError("it is of the wrong type, or not finite")
    return values
