"""What both ends of a gRPC stream agree on."""

from flwr.app import Message

from fedcohort_core.protocol.envelope import head_of
from fedcohort_core.protocol.plan import plan
from fedcohort_core.protocol.refusals import Refusal
from fedcohort_core.study.study import Study

SERVICE = "fedcohort.Grid"
METHOD = "Connect"
CLIENT_KEY = "fedcohort-client"
_SLACK = 2**25

KEEPALIVE = [
    # Often enough for a firewall that drops idle connections; the timeout finds a frozen peer.
    ("grpc.keepalive_time_ms", 4_000),
    ("grpc.keepalive_timeout_ms", 15_000),
    ("grpc.http2.ping_timeout_ms", 15_000),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.max_ping_strikes", 0),
]


def message_limit(study: Study) -> int:
    """A size in bytes that no message of the study reaches.

    A request is at most a few replies' worth.
    """
    largest_reply = max(release.size for release in plan(study).values())
    return max(12 * largest_reply + _SLACK, study.largest_letter)


def is_last(message: Message, reply: Message) -> bool:
    """Whether the stream ends with this reply: the run is over, or the site's steward must act."""
    if reply.has_error():
        return any(reply.error.code == refusal and refusal.needs_steward for refusal in Refusal)
    return head_of(message)["kind"] == "Finish"
