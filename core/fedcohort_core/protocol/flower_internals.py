"""All that a `Grid` needs from Flower beyond its public API. A contract test pins each use."""

from flwr.app import ArrayRecord, Message, RecordDict
from flwr.common.constant import ErrorCode
from flwr.common.serde import message_from_proto, message_to_proto, recorddict_to_proto
from flwr.common.serde_utils import metadata_to_proto
from flwr.proto.message_pb2 import Message as ProtoMessage
from flwr.proto.node_pb2 import NodeInfo
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity

__all__ = ["NODE_UNAVAILABLE", "NodeInfo", "Run", "deserialise", "identify", "serialise", "start"]

NODE_UNAVAILABLE: int = ErrorCode.NODE_UNAVAILABLE


def start() -> Run:
    """Give this process the identity without which Flower will not make a message."""
    TaskIdentity.run_id = TaskIdentity.node_id = TaskIdentity.task_id = 1
    return Run.create_empty(1)


def identify(message: Message, message_id: str) -> None:
    """Give a message its id, for which Flower has no setter."""
    message.metadata.__dict__["_message_id"] = message_id


def serialise(message: Message) -> bytes:
    """Write a message in Flower's protobuf format.

    The arrays are filled in place, since `message_to_proto` would copy each five times.
    """
    if message.has_error():
        return message_to_proto(message).SerializeToString()
    proto = ProtoMessage(metadata=metadata_to_proto(message.metadata))
    proto.content.SetInParent()
    for key, record in message.content.items():
        if isinstance(record, ArrayRecord):
            items = proto.content.items.add(key=key).array_record.items
            for name, array in record.items():
                value = items.add(key=name).value
                value.dtype = array.dtype
                value.stype = array.stype
                value.data = array.data
                value.shape.extend(array.shape)
        else:
            proto.content.MergeFrom(recorddict_to_proto(RecordDict({key: record})))
    return proto.SerializeToString()


def deserialise(data: bytes) -> Message:
    """Read a message that `serialise` wrote."""
    return message_from_proto(ProtoMessage.FromString(data))
