"""Flower's Grid on gRPC: each site dials in, holds one stream, and is known by its certificate."""

import itertools
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Self, cast

import grpc
from cryptography import x509
from flwr.app import Error, Message
from google.protobuf.message import DecodeError
from grpc_health.v1 import health, health_pb2_grpc

from fedcohort_core.errors import InputError
from fedcohort_core.protocol import flower_internals, wire
from fedcohort_core.protocol.flower_internals import NODE_UNAVAILABLE
from fedcohort_core.protocol.kit import Kit, name_of
from fedcohort_core.protocol.secure_sum import MAX_SITES
from fedcohort_server.queue_grid import QueueGrid, log

# The error code of a reply that is no message: above Flower's codes, and below the refusals.
UNREADABLE = 99


@dataclass
class _Link:
    """One site's open stream.

    client: tells a site's restart from a second client.
    outbox: the messages to send; None ends the stream. pending: those unanswered, by message id.
    """

    node: int
    site: str
    client: str
    certificate: x509.Certificate
    cancel: Callable[[], object]
    outbox: SimpleQueue[Message | None] = field(default_factory=SimpleQueue)
    pending: dict[str, Message] = field(default_factory=dict)


class GrpcGrid(QueueGrid):
    """A server with mutual TLS, for use in a `with` block.

    listen: "address:port"; port 0 takes a free one, which `port` then holds.
    admits: whether a certificate that the authority signed belongs to a site now.
    """

    def __init__(
        self, kit: Kit, listen: str, admits: Callable[[x509.Certificate], bool], max_bytes: int
    ) -> None:
        super().__init__()
        self._admits = admits
        self._links: dict[int, _Link] = {}
        self._node_ids = itertools.count(2)
        self._lock = threading.RLock()
        options = [
            *wire.KEEPALIVE,
            ("grpc.http2.min_ping_interval_without_data_ms", 1_000),
            ("grpc.max_receive_message_length", max_bytes),
            # gRPC would otherwise share the port with another coordinator, silently.
            ("grpc.so_reuseport", 0),
        ]
        self._server = grpc.server(ThreadPoolExecutor(MAX_SITES + 16), options=options)
        methods: dict[str, grpc.RpcMethodHandler[bytes, bytes]]
        methods = {wire.METHOD: grpc.stream_stream_rpc_method_handler(self._serve)}
        self._server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(wire.SERVICE, methods)]
        )
        health_pb2_grpc.add_HealthServicer_to_server(health.HealthServicer(), self._server)
        credentials = grpc.ssl_server_credentials(
            [(kit.key, kit.certificate)], kit.authority, require_client_auth=True
        )
        try:
            self.port = self._server.add_secure_port(listen, credentials)
        except RuntimeError:
            raise InputError(
                f"Cannot listen on {listen}: the port is already in use, or the address is not "
                "this machine's."
            ) from None

    def __enter__(self) -> Self:
        self._server.start()
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            for link in list(self._links.values()):
                self._drop(link)
        self._server.stop(grace=0.5).wait()

    def names(self) -> Mapping[int, str]:
        """The nodes that are connected now, and the site that each one's certificate names."""
        with self._lock:
            return {node: link.site for node, link in self._links.items()}

    def _deliver(self, message: Message) -> None:
        with self._lock:
            if link := self._links.get(message.metadata.dst_node_id):
                link.pending[message.metadata.message_id] = message
                link.outbox.put(message)
            else:
                self._fail(message)

    def _serve(self, replies: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[bytes]:
        """Run one site's stream: send each message of its outbox, and wait for the reply."""
        link = self._admit(context)
        try:
            if not context.add_callback(lambda: self._drop(link)):
                return
            for message in iter(link.outbox.get, None):
                if not self._admits(link.certificate):
                    self._turn_away(context, link.site)
                yield flower_internals.serialise(message)
                data = next(replies, None)
                if data is None:
                    return
                reply = _reply_to(message, data)
                with self._lock:
                    if link.pending.pop(message.metadata.message_id, None):
                        self._inbox.put(reply)
                if wire.is_last(message, reply):
                    return
                # Both may be large, and the wait for the next message long.
                del data, reply
        finally:
            self._drop(link)

    def _admit(self, context: grpc.ServicerContext) -> _Link:
        """Give a site that has dialled in a new link, in place of any that the same client had."""
        (pem,) = cast(list[bytes], context.auth_context()["x509_pem_cert"])
        certificate = x509.load_pem_x509_certificate(pem)
        site = name_of(certificate)
        metadata = dict(context.invocation_metadata())
        client = str(metadata.get(wire.CLIENT_KEY, ""))
        if not self._admits(certificate):
            self._turn_away(context, site)
        with self._lock:
            earlier_links = [link for link in self._links.values() if link.site == site]
            for earlier in earlier_links:
                if earlier.client != client:
                    log.warning("Refused a second client under the name %s.", site)
                    context.abort(
                        grpc.StatusCode.ALREADY_EXISTS,
                        f"another client is already connected as {site}. If that one has just "
                        "stopped, try again in half a minute.",
                    )
                self._drop(earlier)
                earlier.cancel()
            link = _Link(next(self._node_ids), site, client, certificate, context.cancel)
            self._links[link.node] = link
        return link

    def _turn_away(self, context: grpc.ServicerContext, site: str) -> None:
        log.warning("Refused %s: its certificate is revoked, or it is not in this run.", site)
        context.abort(
            grpc.StatusCode.PERMISSION_DENIED,
            f"the certificate of {site} has been revoked, or that site is not in this run.",
        )

    def _drop(self, link: _Link) -> None:
        """End a link's stream, and answer each of its pending messages with an error."""
        with self._lock:
            self._links.pop(link.node, None)
            while link.pending:
                _, message = link.pending.popitem()
                self._fail(message)
            link.outbox.put(None)

    def _fail(self, message: Message) -> None:
        self._inbox.put(Message(Error(NODE_UNAVAILABLE), reply_to=message))


def _reply_to(message: Message, data: bytes) -> Message:
    """A site's reply under metadata of our own, so that it cannot pose as another's."""
    try:
        reply = flower_internals.deserialise(data)
        if reply.has_error():
            return Message(reply.error, reply_to=message)
        return Message(reply.content, reply_to=message)
    except DecodeError, ValueError, TypeError:
        return Message(Error(UNREADABLE), reply_to=message)
