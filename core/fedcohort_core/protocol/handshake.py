"""The messages that open and close a run. None holds a patient's value.

The coordinator says `Hello`. Each site that holds the same study answers with a `Greeting`, which
carries a fresh mask key, signed by its kit and by its own identity. The `Roster` shows all
greetings to all sites. Its first site answers with a `SharedKey`, which the coordinator passes on
unread.
"""

import hashlib
import json

from cryptography import x509
from pydantic import BaseModel, ConfigDict, Field

from fedcohort_core.protocol.identity import Identity, verify_identity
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

    identity: the public key of the site's own identity.
    eligible: whether the site has the study's fewest cases.
    patients: those among whom other sites can hide, rounded down. It is 0 if they are fewer than
        `min_cell`, and in a private or a vertical study.
    """

    certificate: str
    identity: str = Field(pattern="^[0-9a-f]{64}$")
    mask_key: str = Field(pattern="^[0-9a-f]{64}$")
    min_cell: int = Field(ge=1)
    eligible: bool
    patients: int = Field(ge=0)
    signature: str
    identity_signature: str

    @classmethod
    def sign(
        cls,
        kit: Kit,
        identity: Identity,
        hello: Hello,
        mask_key: bytes,
        min_cell: int,
        eligible: bool = True,
        patients: int = 0,
    ) -> Greeting:
        """Make a greeting, signed by the kit and the identity for this run and study alone."""
        unsigned = cls(
            certificate=kit.certificate.decode(),
            identity=identity.public_key,
            mask_key=mask_key.hex(),
            min_cell=min_cell,
            eligible=eligible,
            patients=patients,
            signature="",
            identity_signature="",
        )
        statement = unsigned.statement(hello)
        signatures = {
            "signature": kit.sign(statement).hex(),
            "identity_signature": identity.sign(statement).hex(),
        }
        return unsigned.model_copy(update=signatures)

    def statement(self, hello: Hello) -> bytes:
        """What both signatures cover: the run, the study, and all else in the greeting."""
        facts = self.model_dump(exclude={"signature", "identity_signature"})
        return json.dumps(["fedcohort greeting", hello.run, hello.study, facts]).encode()

    def verify(self, authority: bytes, hello: Hello) -> x509.Certificate:
        """Return the signer's certificate. Raises ValueError unless a site signed for this run."""
        certificate = verify_certificate(self.certificate.encode(), authority, "site")
        statement = self.statement(hello)
        verify_signature(certificate, bytes.fromhex(self.signature), statement)
        verify_identity(self.identity, bytes.fromhex(self.identity_signature), statement)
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
