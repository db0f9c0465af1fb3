"""Gathering the sites of a run, and having them agree fresh mask keys."""

import logging
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from cryptography import x509
from flwr.app import Message
from flwr.serverapp import Grid

from fedcohort_core.errors import FedcohortError
from fedcohort_core.protocol import envelope
from fedcohort_core.protocol.flower_internals import NODE_UNAVAILABLE
from fedcohort_core.protocol.handshake import Finish, Greeting, Hello, Roster, SharedKey
from fedcohort_core.protocol.kit import name_of
from fedcohort_core.protocol.refusals import Refusal, RefusedError
from fedcohort_server.queue_grid import log

_POLL_SECONDS = 0.01
_RETRY_SECONDS = 2.0
_FAREWELL_SECONDS = 30.0
# Codes up to this are Flower's own, and mean that a message was not delivered or answered.
_LAST_FLOWER_CODE = 10


@dataclass(frozen=True)
class Federation:
    """Who is in a run.

    admits: whether a certificate that the authority signed is still good.
    watch: called while waiting; it may raise to give up.
    """

    sites: list[str]
    authority: bytes
    admits: Callable[[x509.Certificate], bool]
    watch: Callable[[], None] = field(default=lambda: None)


class _Arrival(NamedTuple):
    """A site's verified greeting, and the node that it came from."""

    node: int
    greeting: Greeting


class RollCall:
    """The coordinator's side of the handshake, and its record of which sites are there.

    nodes: each site's node, in the order of their names.
    keying: the name of their mask keys, or empty until they are agreed.
    min_cell: the largest that any site asks for.
    """

    def __init__(self, grid: Grid, federation: Federation, hello: Hello) -> None:
        self._grid = grid
        self._federation = federation
        self._hello = hello
        self._retry_at: dict[int, float] = {}
        self._said: dict[object, str] = {}
        self.nodes: dict[int, str] = {}
        self.keying = ""
        self.min_cell = 0

    def agree_keys(self) -> None:
        """Have the sites agree mask keys and a shared key, unless they have already.

        It waits for every site, however long it takes: a sum without one would expose its part.
        """
        while not self.keying:
            arrivals = self._gather()
            self.nodes = {arrivals[site].node: site for site in sorted(arrivals)}
            roster = Roster(greetings=[arrival.greeting for arrival in arrivals.values()])
            replies = self._ask_all(roster)
            if replies and self._ask_all(self._shared_key(replies)):
                self.keying = roster.keying
                self.min_cell = max(greeting.min_cell for greeting in roster.greetings)

    def ineligible(self) -> list[str]:
        """Wait for every site, and name those with too few cases."""
        arrivals = self._gather()
        self.nodes = {arrival.node: site for site, arrival in arrivals.items()}
        leaving = [site for site in sorted(arrivals) if not arrivals[site].greeting.eligible]
        if leaving:
            log.warning("Left out, with too few cases: %s.", ", ".join(leaving))
        return leaving

    def answered(self, reply: Message, activity: str = "") -> bool:
        """Whether a reply is an answer, and not an error for which the site must be waited for.

        Raises if waiting would not help. activity: what the error's message begins with.
        """
        if not reply.has_error():
            return True
        node = reply.metadata.src_node_id
        code = reply.error.code
        site = self._name(reply)
        if code in set(Refusal):
            refusal = Refusal(code)
            if not (refusal.passes or refusal.needs_steward):
                raise RefusedError(refusal, f"{activity}Site {site} {refusal.reason}.")
            if refusal is not Refusal.STALE_KEYS:
                self._say(site, f"Site {site} {refusal.reason}.")
                self._retry_at[node] = time.monotonic() + _RETRY_SECONDS
        elif code <= _LAST_FLOWER_CODE:
            self._say(site, f"Lost the link to {site}.")
            if code != NODE_UNAVAILABLE:
                self._retry_at[node] = time.monotonic() + _RETRY_SECONDS
        else:
            raise FedcohortError(f"{activity}Site {site} sent a reply that cannot be read.")
        return False

    def progressed(self) -> None:
        """Note that an exchange went through, so that an earlier trouble would be news again."""
        self._said.clear()

    def farewell(self, awaited: Iterable[str], told: Callable[[str], None]) -> None:
        """Tell the sites that the run is over. The results don't wait for one that has gone.

        told: called with each site's name as it signs off.
        """
        awaited = set(awaited)
        deadline = time.monotonic() + _FAREWELL_SECONDS
        while awaited and (seconds_left := deadline - time.monotonic()) > 0:
            names = self._names()
            # A node with no name yet may be one of those awaited.
            nodes = [node for node in self._due() if node not in names or names[node] in awaited]
            messages = envelope.address(Finish(run=self._hello.run), nodes)
            replies = self._grid.send_and_receive(messages, timeout=seconds_left) if nodes else ()
            for reply in replies:
                with suppress(FedcohortError):
                    if self.answered(reply) and (site := self._signed_off(reply)) in awaited:
                        awaited.remove(site)
                        told(site)
                self._retry_at[reply.metadata.src_node_id] = time.monotonic() + _RETRY_SECONDS
            if awaited:
                self._pause()
        if awaited:
            log.warning("Could not tell %s that the run has ended.", ", ".join(sorted(awaited)))

    def _ask_all(self, question: Roster | SharedKey) -> dict[str, Message]:
        """Each site's reply by its name, or none if any site must be waited for."""
        replies = list(self._grid.send_and_receive(envelope.address(question, list(self.nodes))))
        answers = {
            self.nodes[reply.metadata.src_node_id]: reply
            for reply in replies
            if self.answered(reply)
        }
        return answers if len(answers) == len(self.nodes) else {}

    def _shared_key(self, replies: dict[str, Message]) -> SharedKey:
        """The sealed keys with which the roster's first site answered it."""
        first_site = min(replies)
        try:
            return SharedKey.model_validate_json(envelope.body_of(replies[first_site]))
        except ValueError, KeyError:
            raise FedcohortError(f"Site {first_site} sent a reply that cannot be read.") from None

    def _signed_off(self, reply: Message) -> str:
        """The name of the site, which is all that its reply to `Finish` holds."""
        return envelope.body_of(reply).decode(errors="replace")

    def _gather(self) -> dict[str, _Arrival]:
        """Say `Hello` to each node that appears, until every site has greeted and is there."""
        arrivals: dict[str, _Arrival] = {}
        while True:
            present = set(self._grid.get_node_ids())
            arrivals = {
                site: arrival for site, arrival in arrivals.items() if arrival.node in present
            }
            greeted = {arrival.node for arrival in arrivals.values()}
            newcomers = [node for node in self._due() if node not in greeted]
            if newcomers:
                messages = envelope.address(self._hello, newcomers)
                replies = list(self._grid.send_and_receive(messages))
                for reply in replies:
                    if self.answered(reply):
                        self._hear(reply, arrivals)
            awaited = [site for site in self._federation.sites if site not in arrivals]
            if not awaited:
                self._say("roll", f"All {len(arrivals)} sites have joined.", logging.INFO)
                return arrivals
            joined = f"Joined: {', '.join(sorted(arrivals))}. " if arrivals else ""
            self._say("roll", f"{joined}Waiting for {', '.join(awaited)}.", logging.INFO)
            self._pause()

    def _hear(self, reply: Message, arrivals: dict[str, _Arrival]) -> None:
        """Add a greeting to `arrivals` if it is good, and otherwise never ask that node again."""
        node = reply.metadata.src_node_id
        federation = self._federation
        try:
            greeting = Greeting.model_validate_json(envelope.body_of(reply))
            certificate = greeting.verify(federation.authority, self._hello)
            site = name_of(certificate)
            if site not in federation.sites and not greeting.eligible:
                self._retry_at[node] = float("inf")
                return
            if site not in federation.sites or not federation.admits(certificate):
                raise ValueError(f"the certificate of {site} is revoked, or not of this run")
            if site in arrivals:
                raise ValueError(f"it is a second client under the name {site}")
            arrivals[site] = _Arrival(node, greeting)
        except (ValueError, KeyError) as error:
            self._say(node, f"Refused the greeting of {self._name(reply)}: {error}.")
            self._retry_at[node] = float("inf")

    def _due(self) -> list[int]:
        """The nodes that are there and may be asked now."""
        now = time.monotonic()
        return [node for node in self._grid.get_node_ids() if self._retry_at.get(node, 0) <= now]

    def _names(self) -> dict[int, str]:
        certified = {node.node_id: node.name for node in self._grid.get_nodes() if node.name}
        return self.nodes | certified

    def _name(self, reply: Message) -> str:
        """The sender's name, from a greeting or a TLS certificate if possible, or as it claims."""
        node = reply.metadata.src_node_id
        if known := self._names().get(node):
            return known
        claimed = reply.error.reason if reply.has_error() else None
        return claimed if claimed in self._federation.sites else f"node {node}"

    def _pause(self) -> None:
        self._federation.watch()
        time.sleep(_POLL_SECONDS)

    def _say(self, topic: object, news: str, level: int = logging.WARNING) -> None:
        """Log the news, unless it is what was last said on that topic."""
        if self._said.get(topic) != news:
            self._said[topic] = news
            log.log(level, "%s", news)
