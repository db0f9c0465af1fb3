"""Gathering the sites of a run, and having them agree fresh mask keys."""

import logging
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field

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


class RollCall:
    """nodes: each site's node, in the order of their names. keying: their mask keys, if agreed."""

    def __init__(self, grid: Grid, federation: Federation, hello: Hello) -> None:
        self._grid, self._federation, self._hello = grid, federation, hello
        self._retry_at: dict[int, float] = {}
        self._said: dict[object, str] = {}
        self.nodes: dict[int, str] = {}
        self.keying = ""
        self.min_cell = 0

    def agree_keys(self) -> None:
        """Wait for every site, however long it takes: a sum without one would expose its part."""
        while not self.keying:
            greetings = self._gather()
            self.nodes = {node: site for site, (node, _) in sorted(greetings.items())}
            roster = Roster(greetings=[greeting for _, greeting in greetings.values()])
            replies = self._ask_all(roster)
            if replies and self._ask_all(self._shared_key(replies)):
                self.keying = roster.keying
                self.min_cell = max(greeting.min_cell for greeting in roster.greetings)

    def ineligible(self) -> list[str]:
        """Wait for every site, and name those with too few cases."""
        greetings = self._gather()
        self.nodes = {node: site for site, (node, _) in greetings.items()}
        leaving = sorted(site for site, (_, greeting) in greetings.items() if not greeting.eligible)
        if leaving:
            log.warning("Left out, with too few cases: %s.", ", ".join(leaving))
        return leaving

    def answered(self, reply: Message, activity: str = "") -> bool:
        """False if the site must be waited for. Raises if waiting would not help."""
        if not reply.has_error():
            return True
        node, code = reply.metadata.src_node_id, reply.error.code
        site = self._name(reply)
        if code in set(Refusal):
            refusal = Refusal(code)
            if not (refusal.passes or refusal.needs_steward):
                raise RefusedError(refusal, f"{activity}Site {site} {refusal.reason}.")
            if refusal is not Refusal.STALE_KEYS:
                self._say(site, f"Site {site} {refusal.reason}.")
                self._retry_at[node] = time.monotonic() + _RETRY_SECONDS
        elif code <= 10:
            self._say(site, f"Lost the link to {site}.")
            if code != NODE_UNAVAILABLE:
                self._retry_at[node] = time.monotonic() + _RETRY_SECONDS
        else:
            raise FedcohortError(f"{activity}Site {site} sent a reply that cannot be read.")
        return False

    def progressed(self) -> None:
        """An exchange went through, so an earlier trouble would be news again."""
        self._said.clear()

    def farewell(self, awaited: Iterable[str], told: Callable[[str], None]) -> None:
        """Tell the sites that the run is over. The results don't wait for one that has gone."""
        awaited, deadline = set(awaited), time.monotonic() + _FAREWELL_SECONDS
        while awaited and (left := deadline - time.monotonic()) > 0:
            names = self._names()
            nodes = [
                node for node in self._due() if names.get(node, next(iter(awaited))) in awaited
            ]
            messages = envelope.address(Finish(run=self._hello.run), nodes)
            for reply in self._grid.send_and_receive(messages, timeout=left) if nodes else ():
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
        answers = {self.nodes[r.metadata.src_node_id]: r for r in replies if self.answered(r)}
        return answers if len(answers) == len(self.nodes) else {}

    def _shared_key(self, replies: dict[str, Message]) -> SharedKey:
        first = min(replies)
        try:
            return SharedKey.model_validate_json(envelope.body_of(replies[first]))
        except ValueError, KeyError:
            raise FedcohortError(f"Site {first} sent a reply that cannot be read.") from None

    def _signed_off(self, reply: Message) -> str:
        return envelope.body_of(reply).decode(errors="replace")

    def _gather(self) -> dict[str, tuple[int, Greeting]]:
        greetings: dict[str, tuple[int, Greeting]] = {}
        while True:
            present = set(self._grid.get_node_ids())
            greetings = {site: found for site, found in greetings.items() if found[0] in present}
            greeted = {node for node, _ in greetings.values()}
            if nodes := [node for node in self._due() if node not in greeted]:
                for reply in list(
                    self._grid.send_and_receive(envelope.address(self._hello, nodes))
                ):
                    if self.answered(reply):
                        self._hear(reply, greetings)
            awaited = [site for site in self._federation.sites if site not in greetings]
            if not awaited:
                self._say("roll", f"All {len(greetings)} sites have joined.", logging.INFO)
                return greetings
            joined = f"Joined: {', '.join(sorted(greetings))}. " if greetings else ""
            self._say("roll", f"{joined}Waiting for {', '.join(awaited)}.", logging.INFO)
            self._pause()

    def _hear(self, reply: Message, greetings: dict[str, tuple[int, Greeting]]) -> None:
        node, federation = reply.metadata.src_node_id, self._federation
        try:
            greeting = Greeting.model_validate_json(envelope.body_of(reply))
            certificate = greeting.verify(federation.authority, self._hello)
            site = name_of(certificate)
            if site not in federation.sites and not greeting.eligible:
                self._retry_at[node] = float("inf")
                return
            if site not in federation.sites or not federation.admits(certificate):
                raise ValueError(f"the certificate of {site} is revoked, or not of this run")
            if site in greetings:
                raise ValueError(f"it is a second client under the name {site}")
            greetings[site] = node, greeting
        except (ValueError, KeyError) as error:
            self._say(node, f"Refused the greeting of {self._name(reply)}: {error}.")
            self._retry_at[node] = float("inf")

    def _due(self) -> list[int]:
        now = time.monotonic()
        return [node for node in self._grid.get_node_ids() if self._retry_at.get(node, 0) <= now]

    def _names(self) -> dict[int, str]:
        return self.nodes | {n.node_id: n.name for n in self._grid.get_nodes() if n.name}

    def _name(self, reply: Message) -> str:
        """From a greeting or a TLS certificate if possible; else as the site itself gives it."""
        node = reply.metadata.src_node_id
        known = self._names()
        claimed = reply.error.reason if reply.has_error() else None
        return known.get(node) or (claimed if claimed in self._federation.sites else f"node {node}")

    def _pause(self) -> None:
        self._federation.watch()
        time.sleep(_POLL_SECONDS)

    def _say(self, topic: object, news: str, level: int = logging.WARNING) -> None:
        if self._said.get(topic) != news:
            self._said[topic] = news
            log.log(level, "%s", news)
