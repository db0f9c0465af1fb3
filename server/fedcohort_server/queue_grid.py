"""What fedcohort's own grids share: numbering messages, and collecting replies as they arrive."""

import itertools
import logging
import time
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from queue import Empty, SimpleQueue

from flwr.app import Message, RecordDict
from flwr.serverapp import Grid

from fedcohort_core.protocol import flower_internals
from fedcohort_core.protocol.flower_internals import NodeInfo, Run

log = logging.getLogger("fedcohort.server")
_QUIET_SECONDS = 60.0


class QueueGrid(Grid):
    """A Flower `Grid` whose subclass delivers the messages, and puts the replies in a queue.

    Every message pushed gets one reply in `_inbox`: an error if its node is or goes away.
    """

    def __init__(self) -> None:
        self._run = flower_internals.start()
        self._ids = itertools.count(1)
        self._inbox: SimpleQueue[Message] = SimpleQueue()
        self._arrived: dict[str, Message] = {}

    @abstractmethod
    def names(self) -> Mapping[int, str]:
        """The nodes that are there now, and the site that each is."""

    @abstractmethod
    def _deliver(self, message: Message) -> None:
        """Send a message to its node, and see that a reply comes to `_inbox`."""

    @property
    def run(self) -> Run:
        """The run as Flower knows it, which is only a placeholder here."""
        return self._run

    def set_run(self, run: Run) -> None:
        """Replace Flower's record of the run."""
        self._run = run

    def create_message(
        self,
        content: RecordDict,
        message_type: str,
        dst_node_id: int,
        group_id: str,
        ttl: float | None = None,
    ) -> Message:
        """Make a message for one node."""
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)

    def get_node_ids(self) -> list[int]:
        """The nodes that are there now."""
        return list(self.names())

    def get_nodes(self) -> list[NodeInfo]:
        """The nodes that are there now, each with its site's name."""
        return [NodeInfo(node_id=node, name=name) for node, name in self.names().items()]

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        """Number the messages and send them, and return their ids."""
        message_ids = []
        for message in messages:
            message_id = str(next(self._ids))
            flower_internals.identify(message, message_id)
            self._deliver(message)
            message_ids.append(message_id)
        return message_ids

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        """Take the replies to those messages that have arrived, without waiting for the rest."""
        while not self._inbox.empty():
            reply = self._inbox.get()
            self._arrived[reply.metadata.reply_to_message_id] = reply
        return [
            self._arrived.pop(message_id)
            for message_id in message_ids
            if message_id in self._arrived
        ]

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterator[Message]:
        """Send the messages now, and return an iterator of their replies as they arrive."""
        messages = list(messages)
        nodes = (message.metadata.dst_node_id for message in messages)
        message_ids = self.push_messages(messages)
        awaited = dict(zip(message_ids, nodes, strict=True))
        return self._replies(awaited, timeout)

    def _replies(self, awaited: dict[str, int], timeout: float | None) -> Iterator[Message]:
        """Yield the awaited replies, and set any other aside. awaited: nodes by message id."""
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        while awaited and (seconds_left := deadline - time.monotonic()) > 0:
            try:
                reply = self._inbox.get(timeout=min(seconds_left, _QUIET_SECONDS))
            except Empty:
                busy = [name for node, name in self.names().items() if node in awaited.values()]
                log.info("Still working: %s.", ", ".join(sorted(busy)))
                continue
            message_id = reply.metadata.reply_to_message_id
            if message_id in awaited:
                del awaited[message_id]
                yield reply
            else:
                self._arrived[message_id] = reply


class InProcessGrid(QueueGrid):
    """A grid whose sites are functions in this process, from a message to its reply."""

    def __init__(self, sites: Mapping[str, Callable[[Message], Message]]) -> None:
        super().__init__()
        self._names = dict(enumerate(sites, start=2))
        self._sites = sites

    def names(self) -> Mapping[int, str]:
        """Every site under its node, since none ever goes away."""
        return self._names

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterator[Message]:
        """Ask one site at a time, so that only one reply is in memory."""
        for message in messages:
            yield from super().send_and_receive([message], timeout=timeout)

    def _deliver(self, message: Message) -> None:
        site = self._names[message.metadata.dst_node_id]
        answer = self._sites[site]
        self._inbox.put(answer(message))
