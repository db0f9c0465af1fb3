"""Requests and replies as the content of Flower messages: a small head and one flat body."""

import hashlib
from dataclasses import dataclass

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MessageType, RecordDict
from pydantic import BaseModel
from pydantic_core import from_json

from fedcohort_core import arrays
from fedcohort_core.protocol.request import Request

PROTOCOL = 2


@dataclass(frozen=True)
class Envelope:
    """A question as it travels, which can be checked against the plan before it is opened.

    kind: the class of the request. stage: its stage, or "" outside the plan.
    fields: its settings, as JSON. body: its arrays.
    keying: the mask keys that the coordinator expects the reply to use.
    """

    kind: str
    stage: str
    fields: str
    body: bytes
    keying: str
    protocol: int

    @classmethod
    def read(cls, message: Message) -> Envelope:
        """Take the envelope out of a message, without parsing its fields or its body."""
        head = head_of(message)
        protocol = head.get("protocol")
        return cls(
            kind=str(head.get("kind", "")),
            stage=str(head.get("stage", "")),
            fields=str(head.get("fields", "")),
            body=body_of(message),
            keying=str(head.get("keying", "")),
            protocol=protocol if isinstance(protocol, int) else 0,
        )

    def open[M: BaseModel](self, kind: type[M]) -> M:
        """Parse and check the content as a question of that kind."""
        if issubclass(kind, Request):
            return kind.model_validate(from_json(self.fields) | arrays.from_bytes(self.body))
        return kind.model_validate_json(self.fields)

    def round(self, kind: type[Request]) -> int:
        """Read the request's round, without reading its arrays.

        Raises ValueError unless the settings are those of `kind`.
        """
        stand_ins = dict.fromkeys(kind.array_fields(), np.empty(0))
        request = kind.model_validate(from_json(self.fields) | stand_ins)
        if request.stage != self.stage:
            raise ValueError("The request names two stages.")
        return request.round

    @property
    def digest(self) -> bytes:
        """A hash of all that is asked, which is the same under any keying."""
        digest = hashlib.sha256(repr((self.kind, self.stage, self.fields)).encode())
        digest.update(self.body)
        return digest.digest()


def address(question: BaseModel, nodes: list[int]) -> list[Message]:
    """Make a message for each node, all with the same question."""
    if isinstance(question, Request):
        kind = question.wire_name
        stage = question.stage
        array_fields = question.array_fields()
        body = arrays.to_bytes({name: getattr(question, name) for name in array_fields})
    else:
        kind = type(question).__name__
        stage = ""
        array_fields = frozenset()
        body = b""
    content = _content(body)
    content["head"] = ConfigRecord(
        {
            "protocol": PROTOCOL,
            "kind": kind,
            "stage": stage,
            "fields": question.model_dump_json(exclude=set(array_fields)),
        }
    )
    return [Message(content, node, MessageType.QUERY) for node in nodes]


def stamp(message: Message, keying: str) -> None:
    """Mark a message with the mask keys that its reply must use."""
    head_of(message)["keying"] = keying


def reply(message: Message, body: bytes, history: bytes = b"") -> Message:
    """Make the reply to a message. history: the hash of the requests that a site has answered."""
    content = _content(body)
    if history:
        content["history"] = ConfigRecord({"hash": history})
    return Message(content, reply_to=message)


def history_of(reply: Message) -> object:
    """The hash of the requests that led to a site's reply, to compare with the other sites'."""
    return _record(reply, "history", ConfigRecord)["hash"]


def head_of(message: Message) -> ConfigRecord:
    """The record of a question's protocol, kind, stage, fields and keying."""
    return _record(message, "head", ConfigRecord)


def body_of(message: Message) -> bytes:
    """The bytes that a question or a reply carries."""
    return _record(message, "body", ArrayRecord)["bytes"].data


def _record[R](message: Message, name: str, kind: type[R]) -> R:
    # Flower's typed views, such as `array_records`, are rebuilt at every use.
    record = message.content[name]
    if not isinstance(record, kind):
        raise KeyError(name)
    return record


def _content(body: bytes) -> RecordDict:
    # Bytes in an Array, since Flower's own runtime splits only Arrays that are large.
    array = Array(dtype="uint8", shape=(len(body),), stype="fedcohort", data=body)
    return RecordDict({"body": ArrayRecord({"bytes": array})})
