"""The exit gate: a Flower mod through which every reply leaves.

It lets through only what the site's own copy of the study plans, masks it or applies the
disclosure rules, and logs it durably first. Any failure leaves as a fixed code and nothing else.
"""

import hashlib
import sqlite3
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from flwr.app import Context, Error, Message

from fedcohort_client.gate import history, protection
from fedcohort_client.gate.membership import Membership
from fedcohort_client.hospital import Hospital, log
from fedcohort_client.state.audit import Entry
from fedcohort_core import arrays
from fedcohort_core.errors import InputError
from fedcohort_core.protocol import envelope, secure_sum
from fedcohort_core.protocol.envelope import PROTOCOL, Envelope
from fedcohort_core.protocol.handshake import Finish, Hello, Roster, SharedKey
from fedcohort_core.protocol.plan import Release
from fedcohort_core.protocol.refusals import Refusal, RefusedError

type Handler = Callable[[Message, Context], Message]
# A private study sends these as one code, which a missing kit or study file would give too.
_ABOUT_THE_DATA = Refusal.DATA, Refusal.DATA_CHANGED, Refusal.FAILED


class ExitGate:
    """The Flower mod that checks each request, and protects and logs each reply.

    refused: why the last message got no answer, for the steward.
    """

    def __init__(self, hospital: Callable[[Context], Hospital]) -> None:
        self._hospital = hospital
        self._activity = ""
        self.refused: RefusedError | None = None

    def __call__(self, message: Message, context: Context, handler: Handler) -> Message:
        self.refused = None
        hospital = None
        try:
            hospital = self._hospital(context)
            with hospital.store.transaction():
                body, history_hash = self._answer(
                    hospital, message, lambda: handler(message, context)
                )
            return envelope.reply(message, body, history_hash)
        except Exception as error:
            self.refused = _as_refusal(error)
        refusal = self.refused.refusal
        if hospital and hospital.study.noised and refusal in _ABOUT_THE_DATA:
            refusal = Refusal.SETUP
        if hospital:
            with suppress(sqlite3.Error), hospital.store.transaction():
                _log(hospital, b"", kind=refusal.name, form="refused")
        name = hospital.kit.name if hospital else ""
        return Message(Error(refusal.value, name), reply_to=message)

    def _answer(
        self, hospital: Hospital, message: Message, work: Callable[[], Message]
    ) -> tuple[bytes, bytes]:
        """Make the body of the reply and the hash of its history, or raise.

        work: calls the handler behind the gate.
        """
        asked = Envelope.read(message)
        if asked.protocol != PROTOCOL:
            raise RefusedError(
                Refusal.PROTOCOL,
                f"The coordinator speaks protocol version {asked.protocol}, and this client "
                f"{PROTOCOL}. Install the same release of fedcohort at both ends.",
            )
        hospital.join(Membership(hospital).engagement.sites)
        if asked.kind in ("Hello", "Roster", "SharedKey", "Finish"):
            return self._control(hospital, asked), b""
        membership = Membership(hospital)
        store = hospital.store
        study_digest = hospital.study.digest
        release, round = _planned(hospital, asked)
        # A letter is sealed afresh each time, and its turn is checked against the conversation.
        relayed = release.request.release == "relay"
        exchange = asked.stage if relayed else f"{asked.stage} {asked.kind} {round}"
        # Another version of the protocol asks other questions under the same names.
        key = f"{PROTOCOL} {exchange}"
        digest = b"" if relayed else asked.digest
        earlier = None if relayed else store.answered(study_digest, key)
        earlier_digest, earlier_keying = earlier or (digest, None)
        if earlier_digest != digest:
            raise RefusedError(
                Refusal.NEW_INPUTS,
                f"The coordinator asked for {exchange} again with new inputs, which this site "
                "refuses. If another site's data has changed and you agree to a new run, start "
                "the client with --new-run.",
            )
        # One keying answers an exchange once, so no mask can ever cover two plaintexts.
        if not membership.has_keys(asked.keying) or asked.keying == earlier_keying:
            raise RefusedError(Refusal.STALE_KEYS, "The request needs fresh mask keys.")
        membership.check_data()
        membership.record_patients()
        if hospital.folder:
            self._announce(release)
        if hospital.study.privacy:
            protection.charge(hospital, digest)
        answer_bytes = envelope.body_of(work())
        answer = arrays.from_bytes(answer_bytes)
        is_sum = release.request.release == "sum"
        request = asked.open(release.request) if hospital.study.noised else None
        if relayed:
            assert hospital.correspondence
            history_hash = b""
            body = hospital.correspondence.sealed(answer, round)
        else:
            summand = answer_bytes if is_sum else b""
            history_hash = history.extend(store, study_digest, key, digest, summand)
            body = protection.protect(hospital, release, request, answer, history_hash)
        store.set_answered(study_digest, key, digest, asked.keying)
        if relayed:
            form = "sealed"
        elif is_sum and len(membership.engagement.sites) > 1:
            form = "masked"
        else:
            form = "clear"
        _log(
            hospital,
            body,
            kind=asked.kind,
            form=form,
            stage=asked.stage,
            round=round,
            shape=release.shapes,
            keying=asked.keying,
            noisy=hospital.study.noised,
        )
        hospital.new_run = False
        return body, history_hash

    def _control(self, hospital: Hospital, asked: Envelope) -> bytes:
        """Answer a message of the handshake, or the end of the run."""
        membership = Membership(hospital)
        body = b""
        detail = ""
        if asked.kind == "Hello":
            body = membership.greet(asked.open(Hello)).model_dump_json().encode()
        elif asked.kind == "Roster":
            detail = membership.accept(asked.open(Roster))
            body = membership.deal_shared_key().model_dump_json().encode()
        elif asked.kind == "SharedKey":
            membership.receive_shared_key(asked.open(SharedKey))
        else:
            membership.finish(asked.open(Finish))
            body = hospital.kit.name.encode()
        _log(hospital, body, kind=asked.kind, form="control", detail=detail)
        return body

    def _announce(self, release: Release) -> None:
        if release.stage.activity != self._activity:
            self._activity = release.stage.activity
            log.info("%s.", self._activity)


def _planned(hospital: Hospital, asked: Envelope) -> tuple[Release, int]:
    """Find the plan's release for a request, and its round. Raises RefusedError if unplanned."""
    release = hospital.plan.get((asked.stage, asked.kind))
    with suppress(ValueError):
        if release and (round := asked.round(release.request)) < release.times:
            return release, round
    raise RefusedError(
        Refusal.UNPLANNED,
        f"The coordinator asked for something that this study's plan does not allow: "
        f"{asked.kind[:40]!r} with {asked.fields[:200]!r}. Nothing was sent.",
    )


def _log(hospital: Hospital, body: bytes, **facts: Any) -> None:
    """Add to the audit log an entry for what is about to leave."""
    run = Membership(hospital).engagement.run
    digest = hashlib.sha256(body).hexdigest()
    entry = Entry(study=hospital.study.name, run=run, size=len(body), digest=digest, **facts)
    hospital.store.log(entry)


def _as_refusal(error: Exception) -> RefusedError:
    """Turn any error into a code for the coordinator and a message for the steward."""
    if isinstance(error, RefusedError):
        return error
    if isinstance(error, secure_sum.OutOfRangeError):
        return RefusedError(Refusal.DIVERGED, "The weights diverged, so nothing was sent.")
    if isinstance(error, sqlite3.OperationalError | OSError):
        message = f"Cannot write this site's state ({error}). Nothing leaves until there is room."
        return RefusedError(Refusal.STORAGE, message)
    if isinstance(error, InputError):
        return RefusedError(Refusal.SETUP, str(error))
    refused = RefusedError(Refusal.FAILED, f"Unexpected {type(error).__name__}: {error}")
    refused.__cause__ = error
    return refused
