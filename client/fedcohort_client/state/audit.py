"""The audit log is a chain: each entry's hash covers the last, so none can change unnoticed."""

import hashlib
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from typing import Literal

from pydantic import BaseModel, Field

from fedcohort_core.errors import FedcohortError

GENESIS = "0" * 64


class Entry(BaseModel):
    """One line of the audit log, for something that the site sent, refused or recorded.

    form: "masked", "sealed" and "clear" are releases. "control" holds nothing about patients.
    digest: SHA-256 of the bytes that left. keying: the mask keys in use.
    """

    time: str = Field(default_factory=lambda: datetime.now(UTC).isoformat(timespec="milliseconds"))
    study: str
    run: str
    kind: str
    form: Literal["masked", "sealed", "clear", "control", "refused"]
    stage: str = ""
    round: int = 0
    shape: dict[str, tuple[int, ...]] = {}
    size: int = 0
    digest: str = ""
    keying: str = ""
    noisy: bool = False
    detail: str = ""


class BrokenChainError(FedcohortError):
    """An entry of the audit log was changed or removed."""


def link(previous: str, entry: str) -> str:
    """Hash an entry's text together with the hash of the entry before it."""
    return hashlib.sha256((previous + entry).encode()).hexdigest()


def verified(rows: Iterable[tuple[int, str, str]], head: str) -> Iterator[Entry]:
    """Yield each entry once its hash is checked, or raise BrokenChainError.

    rows: (number, entry, hash) in order.
    head: the hash with which the chain should end.
    """
    previous = GENESIS
    count = 0
    for count, (number, entry, digest) in enumerate(rows, start=1):
        previous = link(previous, str(entry))
        if number != count or previous != digest:
            raise BrokenChainError(
                f"The audit chain is broken at entry {count}: it was changed or removed."
            )
        yield Entry.model_validate_json(entry)
    if previous != head:
        raise BrokenChainError(f"The audit chain is broken: entries after {count} were removed.")
