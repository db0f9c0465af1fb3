"""A coordinator that puts its own messages to a bench's sites."""

from fedcohort_core.protocol import envelope
from fedcohort_core.protocol.handshake import Greeting
from fedcohort_core.protocol.refusals import Refusal


def put(bench, question, **head):
    """The refusal with which site A meets a question, or None if it answers."""
    (message,) = envelope.address(question, [2])
    envelope.stamp(message, bench.grid.roll.keying)
    message.content["head"].update(head)
    reply = bench.sites["A"](message)
    assert not reply.has_error() or reply.error.reason == "A"
    return Refusal(reply.error.code) if reply.has_error() else None


def rekey(bench):
    bench.grid.roll.keying = ""
    bench.grid.roll.agree_keys()


def greetings(bench, names, hello=None):
    (message,) = envelope.address(hello or bench.hello, [2])
    return [Greeting.model_validate_json(envelope.body_of(bench.sites[n](message))) for n in names]
