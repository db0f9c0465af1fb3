"""A kit: who a party is, how it proves that, and where its coordinator listens."""

from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import Literal, Self

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import NameOID
from pydantic import Field

from fedcohort_core.errors import InputError
from fedcohort_core.settings import Settings, read_text

type Role = Literal["site", "coordinator"]
ADDRESS = "kit.toml"
AUTHORITY = "authority.pem"
CERTIFICATE = "certificate.pem"
KEY = "key.pem"
MEMBERS = "sites.toml"
_SIGNATURE = ec.ECDSA(hashes.SHA256())


class Address(Settings):
    """The host and port on which the coordinator listens."""

    format: Literal[1]
    host: str = Field(min_length=1)
    port: int = Field(ge=0, le=65535)

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class Members(Settings):
    """The coordinator's list of sites, each with the serial numbers of its certificates."""

    format: Literal[1]
    sites: dict[str, list[str]]

    def admits(self, certificate: x509.Certificate) -> bool:
        """Whether the certificate is on the list, under the site that it names."""
        return serial(certificate) in self.sites.get(name_of(certificate), [])


@dataclass(frozen=True)
class Kit:
    """A party's credentials, and its coordinator's address.

    authority: the certificate of the federation's authority. certificate, key: the party's own.
    All three are PEM.
    """

    address: Address
    authority: bytes
    certificate: bytes
    key: bytes

    @classmethod
    def read(cls, folder: Path, role: Role) -> Self:
        """Read and check a kit, since a failed handshake would say little."""
        if not (folder / ADDRESS).is_file():
            raise InputError(f"{folder} is not a kit: it has no {ADDRESS}.")
        kit = cls(
            address=Address.read(folder / ADDRESS),
            authority=read_text(folder / AUTHORITY).encode(),
            certificate=read_text(folder / CERTIFICATE).encode(),
            key=read_text(folder / KEY).encode(),
        )
        try:
            certificate = verify_certificate(kit.certificate, kit.authority, role)
            if certificate.public_key() != kit._private_key.public_key():
                raise ValueError(f"its {KEY} does not belong to its {CERTIFICATE}")
        except ValueError as error:
            raise InputError(f"The kit {folder} cannot be used: {error}.") from None
        return kit

    @cached_property
    def name(self) -> str:
        """The party's name, as its certificate gives it."""
        return name_of(x509.load_pem_x509_certificate(self.certificate))

    @cached_property
    def _private_key(self) -> ec.EllipticCurvePrivateKey:
        return load_key(self.key)

    def sign(self, statement: bytes) -> bytes:
        """Sign a statement with the party's key, for `verify_signature` to check."""
        return self._private_key.sign(statement, _SIGNATURE)


def load_key(pem: bytes) -> ec.EllipticCurvePrivateKey:
    """Read an elliptic-curve private key. Raises ValueError, with the reason, if it is not one."""
    try:
        key = serialization.load_pem_private_key(pem, password=None)
    except ValueError, TypeError:
        raise ValueError("the private key is damaged or has a password") from None
    if not isinstance(key, ec.EllipticCurvePrivateKey):
        raise ValueError("the private key is not an elliptic-curve key")
    return key


def name_of(certificate: x509.Certificate | x509.CertificateSigningRequest) -> str:
    """The name of the party that a certificate, or a request for one, is for."""
    return _attribute(certificate.subject, NameOID.COMMON_NAME)


def serial(certificate: x509.Certificate) -> str:
    """A certificate's serial number in hexadecimal, as `Members` lists it."""
    return f"{certificate.serial_number:x}"


def verify_certificate(pem: bytes, authority: bytes, role: Role) -> x509.Certificate:
    """Read a certificate, and check that the authority vouches for it today in that role.

    Raises ValueError, with the reason, if not.
    """
    try:
        certificate = x509.load_pem_x509_certificate(pem)
        issuer = x509.load_pem_x509_certificate(authority)
    except ValueError:
        raise ValueError("a certificate is damaged") from None
    try:
        certificate.verify_directly_issued_by(issuer)
    except ValueError, TypeError, InvalidSignature:
        raise ValueError("the certificate is from another federation") from None
    if _attribute(certificate.subject, NameOID.ORGANIZATIONAL_UNIT_NAME) != role:
        raise ValueError(f"the certificate is not a {role}'s")
    now = datetime.now(UTC)
    expiry = certificate.not_valid_after_utc
    if now > expiry:
        raise ValueError(f"the certificate expired on {expiry:%Y-%m-%d}, and must be renewed")
    if now < certificate.not_valid_before_utc:
        raise ValueError("the certificate is not valid yet; check this machine's clock")
    return certificate


def verify_signature(certificate: x509.Certificate, signature: bytes, statement: bytes) -> None:
    """Raise ValueError unless the certificate's owner signed the statement."""
    key = certificate.public_key()
    try:
        if not isinstance(key, ec.EllipticCurvePublicKey):
            raise InvalidSignature
        key.verify(signature, statement, _SIGNATURE)
    except InvalidSignature:
        raise ValueError("the signature is wrong") from None


def _attribute(subject: x509.Name, kind: x509.ObjectIdentifier) -> str:
    return "".join(str(attribute.value) for attribute in subject.get_attributes_for_oid(kind))
