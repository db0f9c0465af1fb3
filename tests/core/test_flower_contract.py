"""What fedcohort assumes of Flower beyond its public API."""

import subprocess
import sys

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Error, Message, MetricRecord, RecordDict
from flwr.common.serde import message_to_proto

from fedcohort_core.protocol import flower_internals
from fedcohort_server.queue_grid import InProcessGrid


def message():
    flower_internals.start()
    records = {"a": ArrayRecord([np.eye(2)]), "c": ConfigRecord({"k": 1}), "m": MetricRecord()}
    return Message(RecordDict(records), 7, "query")


def test_the_bytes_on_the_wire_are_flowers_own():
    for sent in (message(), Message(Error(3, "why"), reply_to=message())):
        data = flower_internals.serialise(sent)
        assert data == message_to_proto(sent).SerializeToString()
        assert flower_internals.serialise(flower_internals.deserialise(data)) == data


def test_a_reply_names_the_message_and_the_node():
    grid = InProcessGrid({"A": lambda asked: Message(asked.content, reply_to=asked)})
    (node,) = grid.get_nodes()
    ids = grid.push_messages([grid.create_message(RecordDict(), "query", node.node_id, "")])
    (reply,) = grid.pull_messages(ids)
    assert (reply.metadata.reply_to_message_id, reply.metadata.src_node_id) == (*ids, node.node_id)
    assert node.name == "A"


def test_importing_either_app_switches_telemetry_off():
    for app in ("fedcohort_client.app", "fedcohort_server.app"):
        code = f"import {app}, flwr.supercore.telemetry as t; print(t.FLWR_TELEMETRY_ENABLED)"
        assert subprocess.check_output([sys.executable, "-c", code], env={}).strip() == b"0"
