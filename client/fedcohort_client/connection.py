"""A hospital's end of the gRPC runtime: dial out, hold one stream, and dial again if it drops."""

import hashlib
import logging
import socket
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path
from queue import SimpleQueue

import grpc
from filelock import FileLock, Timeout
from threadpoolctl import threadpool_limits

from fedcohort_client.app import Responder
from fedcohort_client.gate.membership import Membership
from fedcohort_client.hospital import Hospital, log
from fedcohort_core.errors import FedcohortError, InputError
from fedcohort_core.protocol import flower_internals, wire
from fedcohort_core.protocol.kit import Address
from fedcohort_core.protocol.refusals import Refusal
from fedcohort_core.protocol.secure_sum import MAX_SITES

_FIRST_PAUSE = 0.05
_LONGEST_PAUSE = 3.0
_TURNED_AWAY = grpc.StatusCode.PERMISSION_DENIED, grpc.StatusCode.ALREADY_EXISTS


def attend(hospital: Hospital, data: Path, *, once: bool) -> None:
    """Run a deployed client. Its kit, study and data are all checked before it dials."""
    folder = hospital.folder
    assert folder
    try:
        with FileLock(folder / ".lock", timeout=0), closing(hospital.store), threadpool_limits(1):
            hospital.policy.require(hospital.study, hospital.kit.name)
            hospital.study.require_weights(hospital.kit.name)
            log.info("Read %s rows from %s.", f"{len(hospital.rows()):,}", data)
            Connection(hospital).serve(once=once)
    except Timeout:
        raise InputError(
            f"A second client was refused: {hospital.kit.name} is already running from {folder}."
        ) from None


class Connection:
    """A hospital's stream to the coordinator, which is dialled again whenever it drops.

    through_proxy: whether to honour the `https_proxy` variable.
    """

    def __init__(self, hospital: Hospital, *, through_proxy: bool = True) -> None:
        self._hospital = hospital
        self._respond = Responder(hospital)
        message_limit = wire.message_limit(hospital.study.with_site_count(MAX_SITES))
        self._options = [
            *wire.KEEPALIVE,
            ("grpc.max_receive_message_length", message_limit),
            ("grpc.enable_http_proxy", int(through_proxy)),
            ("grpc.enable_retries", 0),
            ("grpc.service_config_disable_resolution", 1),
            # Otherwise a new channel inherits the last one's back-off.
            ("grpc.use_local_subchannel_pool", 1),
        ]
        self._last_news = ""
        self._finished = False

    def serve(self, *, once: bool) -> None:
        """Answer the coordinator until a run ends if `once`, and otherwise for ever."""
        store = self._hospital.store
        membership = Membership(self._hospital)
        # A client killed between the end of a run and its own exit has nothing left to wait for.
        self._finished = membership.engagement.phase == "finished"
        while True:
            if self._finished:
                with store.transaction():
                    membership.update(phase="left")
                if once:
                    return
                log.info("Waiting for another run of this study. Press Ctrl-C to stop.")
            self._finished = False
            self._until_finished()

    def _until_finished(self) -> None:
        pause = _FIRST_PAUSE
        while not self._finished:
            try:
                for _ in self._stream():
                    pause = _FIRST_PAUSE
            except grpc.RpcError as error:
                self._explain(error)
            if not self._finished:
                time.sleep(pause)
                pause = min(pause * 1.5, _LONGEST_PAUSE)

    def _stream(self) -> Iterator[None]:
        """Dial, and answer messages until the stream ends. It yields after each answer."""
        kit = self._hospital.kit
        credentials = grpc.ssl_channel_credentials(kit.authority, kit.key, kit.certificate)
        replies: SimpleQueue[bytes | None] = SimpleQueue()
        with grpc.secure_channel(f"dns:///{kit.address}", credentials, self._options) as channel:
            connect: grpc.StreamStreamMultiCallable[bytes, bytes]
            connect = channel.stream_stream(f"/{wire.SERVICE}/{wire.METHOD}")
            call = connect(iter(replies.get, None), metadata=((wire.CLIENT_KEY, self._identity),))
            try:
                for serialised in call:
                    self._say(f"Connected to the coordinator at {kit.address} as {kit.name}.")
                    message = flower_internals.deserialise(serialised)
                    reply = self._respond(message)
                    replies.put(flower_internals.serialise(reply))
                    refused = self._respond.gate.refused
                    if wire.is_last(message, reply):
                        # Closing at once could lose the reply; the coordinator hangs up on it.
                        with suppress(grpc.RpcError):
                            next(call, None)
                        if refused:
                            raise refused
                        self._finished = True
                        return
                    if refused and refused.refusal is not Refusal.STALE_KEYS:
                        unexpected = refused.refusal is Refusal.FAILED
                        log.log(logging.ERROR if unexpected else logging.WARNING, "%s", refused)
                        log.debug("The cause:", exc_info=refused.__cause__)
                    yield
            finally:
                replies.put(None)

    @property
    def _identity(self) -> str:
        """A name that survives a restart, so the coordinator can tell one from a second client."""
        folder = self._hospital.folder
        place = repr((socket.gethostname(), folder and folder.resolve())).encode()
        return hashlib.blake2b(place, key=self._hospital.store.secret, digest_size=16).hexdigest()

    def _explain(self, error: grpc.RpcError) -> None:
        """Raise if dialling again would not help, and otherwise say that there is no connection."""
        address = self._hospital.kit.address
        details = error.details() or ""
        if error.code() in _TURNED_AWAY:
            raise InputError(f"The coordinator refused this client: {details}")
        if error.code() is grpc.StatusCode.RESOURCE_EXHAUSTED:
            raise FedcohortError(f"A message was larger than this study allows: {details}")
        if problem := _tls_problem(details, address):
            raise InputError(problem)
        log.debug("gRPC: %s", details)
        self._say(f"No connection to the coordinator at {address}. Trying until it answers.")

    def _say(self, news: str) -> None:
        if news != self._last_news:
            self._last_news = news
            log.info("%s", news)


def _tls_problem(details: str, address: Address) -> str | None:
    """Say in plain words what is wrong with the coordinator's certificate, if anything is."""
    if "Hostname Verification" in details or "is not in peer certificate" in details:
        return (
            f'The certificate of the coordinator at {address} does not cover the host name "'
            f'{address.host}". Use the name that the kits were made for, or have it added.'
        )
    if "CERTIFICATE_VERIFY_FAILED" not in details:
        return None
    if "expired" in details:
        return f"The certificate of the coordinator at {address} has expired. It must be renewed."
    return (
        f"The server at {address} is not this kit's coordinator: its certificate is from another "
        "federation, or a proxy is intercepting TLS."
    )
