"""The messages that open and close a run. None holds a patient's value.

The coordinator says `Hello`. Each site that holds the same study answers with a `Greeting`, which
carries a fresh mask key under its kit's signature. The `Roster` shows all greetings to all sites.
The roster's first site answers it with a `SharedKey`, which the coordinator passes on unread.
"""

import hashlib
import json

from cryptography import x509
from pydantic import BaseModel, ConfigDict, Field

from fedcohort_core.protocol.kit import Kit, verify_certificate, verify_signature
from fedcohort_core.protocol.secure_sum import MAX_SITES


class _Control(BaseModel):
    """A message of the handshake, which cannot be changed and has no fields but its own."""

    model_config = ConfigDict(extra="forbid", frozen=True)


class Hello(_Control):
    """The coordinator's invitation to a run.

    study: the coordinator's copy, only to compare.
    """

    run: str = Field(pattern="^[0-9a-f]{16}$")
    study: str


class Greeting(_Control):
    """A site's signed answer to `Hello`: who it is, its public mask key, and its terms.

    eligible: whether the site has the study's fewest cases.
    patients: those among whom other sites can hide, rounded down. It is 0 if they are fewer than
        `min_cell`, and in a private or a vertical study.
    """

    certificate: str
    mask_key: str = Field(pattern="^[0-9a-f]{64}$")
    min_cell: int = Field(ge=1)
    eligible: bool
    patients: int = Field(ge=0)
    signature: str

    @classmethod
    def sign(
        cls,
        kit: Kit,
        hello: Hello,
        mask_key: bytes,
        min_cell: int,
        eligible: bool = True,
        patients: int = 0,
    ) -> Greeting:
        """Make a greeting, signed with the kit's key for this run and study alone."""
        statement = _statement(hello, mask_key.hex(), min_cell, eligible, patients)
        return cls(
            certificate=kit.certificate.decode(),
            mask_key=mask_key.hex(),
            min_cell=min_cell,
            eligible=eligible,
            patients=patients,
            signature=kit.sign(statement).hex(),
        )

    def verify(self, authority: bytes, hello: Hello) -> x509.Certificate:
        """Return the signer's certificate. Raises ValueError unless a site signed for this run."""
        certificate = verify_certificate(self.certificate.encode(), authority, "site")
        statement = _statement(hello, self.mask_key, self.min_cell, self.eligible, self.patients)
        verify_signature(certificate, bytes.fromhex(self.signature), statement)
        return certificate


class Roster(_Control):
    """Every site's greeting, from which each site learns the others' mask keys."""

    greetings: list[Greeting] = Field(max_length=MAX_SITES)

    @property
    def keying(self) -> str:
        """A name for this set of mask keys."""
        keys = sorted(greeting.mask_key for greeting in self.greetings)
        return hashlib.sha256("".join(keys).encode()).hexdigest()[:32]


class SharedKey(_Control):
    """The key that all sites have and the coordinator lacks, sealed for each site by its name."""

    sealed: dict[str, str] = Field(max_length=MAX_SITES)


class Finish(_Control):
    """The coordinator's word that a run is over."""

    run: str


def _statement(hello: Hello, *facts: object) -> bytes:
    return json.dumps(["fedcohort greeting", hello.run, hello.study, *facts]).encode()
