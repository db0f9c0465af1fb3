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
    """Every message pushed gets one reply in `_inbox`: an error if its node is or goes away."""

    def __init__(self) -> None:
        self._run = flower_internals.start()
        self._ids = itertools.count(1)
        self._inbox: SimpleQueue[Message] = SimpleQueue()
        self._arrived: dict[str, Message] = {}

    @abstractmethod
    def names(self) -> Mapping[int, str]:
        """The nodes that are there now, and the site that each is."""

    @abstractmethod
    def _deliver(self, message: Message) -> None: ...

    @property
    def run(self) -> Run:
        return self._run

    def set_run(self, run: Run) -> None:
        self._run = run

    def create_message(
        self,
        content: RecordDict,
        message_type: str,
        dst_node_id: int,
        group_id: str,
        ttl: float | None = None,
    ) -> Message:
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)

    def get_node_ids(self) -> list[int]:
        return list(self.names())

    def get_nodes(self) -> list[NodeInfo]:
        return [NodeInfo(node_id=node, name=name) for node, name in self.names().items()]

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        ids = []
        for message in messages:
            ids.append(str(next(self._ids)))
            flower_internals.identify(message, ids[-1])
            self._deliver(message)
        return ids

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        while not self._inbox.empty():
            reply = self._inbox.get()
            self._arrived[reply.metadata.reply_to_message_id] = reply
        return [self._arrived.pop(key) for key in message_ids if key in self._arrived]

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterator[Message]:
        messages = list(messages)
        nodes = (message.metadata.dst_node_id for message in messages)
        return self._replies(dict(zip(self.push_messages(messages), nodes, strict=True)), timeout)

    def _replies(self, awaited: dict[str, int], timeout: float | None) -> Iterator[Message]:
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        while awaited and (left := deadline - time.monotonic()) > 0:
            try:
                reply = self._inbox.get(timeout=min(left, _QUIET_SECONDS))
            except Empty:
                busy = [name for node, name in self.names().items() if node in awaited.values()]
                log.info("Still working: %s.", ", ".join(sorted(busy)))
                continue
            if awaited.pop(key := reply.metadata.reply_to_message_id, None) is None:
                self._arrived[key] = reply
            else:
                yield reply


class InProcessGrid(QueueGrid):
    """Sites as functions in this process."""

    def __init__(self, sites: Mapping[str, Callable[[Message], Message]]) -> None:
        super().__init__()
        self._names = dict(enumerate(sites, start=2))
        self._sites = sites

    def names(self) -> Mapping[int, str]:
        return self._names

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterator[Message]:
        """One site at a time, so that only one reply is in memory."""
        for message in messages:
            yield from super().send_and_receive([message], timeout=timeout)

    def _deliver(self, message: Message) -> None:
        self._inbox.put(self._sites[self._names[message.metadata.dst_node_id]](message))
