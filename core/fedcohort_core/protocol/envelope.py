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
    """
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
        head = head_of(message)
        kind, stage, fields, keying = (str(head.get(key, "")) for key in _TEXTS)
        protocol = head.get("protocol")
        version = protocol if isinstance(protocol, int) else 0
        return cls(kind, stage, fields, body_of(message), keying, version)

    def open[M: BaseModel](self, kind: type[M]) -> M:
        if issubclass(kind, Request):
            return kind.model_validate(from_json(self.fields) | arrays.from_bytes(self.body))
        return kind.model_validate_json(self.fields)

    def round(self, kind: type[Request]) -> int:
        """Raises ValueError unless the settings are those of `kind`. The arrays aren't read."""
        stand_ins = dict.fromkeys(kind.array_fields(), np.empty(0))
        request = kind.model_validate(from_json(self.fields) | stand_ins)
        if request.stage != self.stage:
            raise ValueError("The request names two stages.")
        return request.round

    @property
    def digest(self) -> bytes:
        digest = hashlib.sha256(repr((self.kind, self.stage, self.fields)).encode())
        digest.update(self.body)
        return digest.digest()


_TEXTS = "kind", "stage", "fields", "keying"


def address(question: BaseModel, nodes: list[int]) -> list[Message]:
    """The same question for each node."""
    if isinstance(question, Request):
        kind, names, stage = question.wire_name, question.array_fields(), question.stage
        content = _content(arrays.to_bytes({name: getattr(question, name) for name in names}))
    else:
        kind, names, stage = type(question).__name__, frozenset(), ""
        content = _content(b"")
    content["head"] = ConfigRecord(
        {
            "protocol": PROTOCOL,
            "kind": kind,
            "stage": stage,
            "fields": question.model_dump_json(exclude=set(names)),
        }
    )
    return [Message(content, node, MessageType.QUERY) for node in nodes]


def stamp(message: Message, keying: str) -> None:
    head_of(message)["keying"] = keying


def reply(message: Message, body: bytes) -> Message:
    return Message(_content(body), reply_to=message)


def head_of(message: Message) -> ConfigRecord:
    return _record(message, "head", ConfigRecord)


def body_of(message: Message) -> bytes:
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
