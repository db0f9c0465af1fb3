"""A federation's certificate authority vouches for its coordinator and its sites."""

import ipaddress
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Self

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.types import CertificatePublicKeyTypes
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from fedcohort_core.errors import InputError
from fedcohort_core.protocol.kit import Address, Kit, Role

DAYS = 730
_AUTHORITY_DAYS = 7305
_PEM = serialization.Encoding.PEM


@dataclass(frozen=True)
class Authority:
    """The key that signs a federation's certificates, with its own certificate."""

    key: ec.EllipticCurvePrivateKey
    certificate: x509.Certificate

    @classmethod
    def new(cls) -> Self:
        """Make an authority with a new key and a random name."""
        key = new_key()
        subject = subject_of(f"fedcohort {secrets.token_hex(8)}", "authority")
        usage = x509.KeyUsage(
            digital_signature=False,
            content_commitment=False,
            key_encipherment=False,
            data_encipherment=False,
            key_agreement=False,
            key_cert_sign=True,
            crl_sign=True,
            encipher_only=False,
            decipher_only=False,
        )
        builder = (
            _builder(subject, subject, key.public_key(), _AUTHORITY_DAYS)
            .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
            .add_extension(usage, critical=True)
        )
        return cls(key, builder.sign(key, hashes.SHA256()))

    @property
    def pem(self) -> bytes:
        """The authority's certificate, as each kit holds it."""
        return self.certificate.public_bytes(_PEM)

    def issue(
        self,
        name: str,
        role: Role,
        key: CertificatePublicKeyTypes,
        *,
        hosts: Sequence[str] = (),
        days: int = DAYS,
    ) -> bytes:
        """Sign a member's certificate, and return it as PEM.

        Only the coordinator's can serve, so no site can pose as the coordinator.

        hosts: the names and addresses at which the coordinator is dialled.
        """
        uses = [ExtendedKeyUsageOID.CLIENT_AUTH]
        builder = _builder(subject_of(name, role), self.certificate.subject, key, days)
        if role == "coordinator":
            uses.append(ExtendedKeyUsageOID.SERVER_AUTH)
            names = x509.SubjectAlternativeName(map(_host_name, hosts))
            builder = builder.add_extension(names, critical=False)
        issuer = x509.AuthorityKeyIdentifier.from_issuer_public_key(self.key.public_key())
        return (
            builder.add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
            .add_extension(x509.ExtendedKeyUsage(uses), critical=False)
            .add_extension(issuer, critical=False)
            .sign(self.key, hashes.SHA256())
            .public_bytes(_PEM)
        )

    def kit(self, name: str, role: Role, address: Address, days: int = DAYS) -> Kit:
        """Make a member's kit in memory, with a new key."""
        key = new_key()
        certificate = self.issue(name, role, key.public_key(), hosts=[address.host], days=days)
        return Kit(address, self.pem, certificate, key_pem(key))


def new_key() -> ec.EllipticCurvePrivateKey:
    """Generate a private key on the curve P-256."""
    return ec.generate_private_key(ec.SECP256R1())


def key_pem(key: ec.EllipticCurvePrivateKey) -> bytes:
    """Write a private key as PEM, with no password."""
    return key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())


def subject_of(name: str, role: str) -> x509.Name:
    """Make the subject of a certificate, which says its holder's role and name."""
    if not (name.isprintable() and name.strip() and len(name.encode()) <= 64):
        raise InputError(f"The site name {name[:80]!r} must be 1 to 64 bytes of printable text.")
    return x509.Name(
        [
            x509.NameAttribute(NameOID.ORGANIZATIONAL_UNIT_NAME, role),
            x509.NameAttribute(NameOID.COMMON_NAME, name),
        ]
    )


def _builder(
    subject: x509.Name, issuer: x509.Name, key: CertificatePublicKeyTypes, days: int
) -> x509.CertificateBuilder:
    now = datetime.now(UTC)
    end = now + timedelta(days=days)
    # Valid since yesterday, for hospitals whose clocks are behind.
    start = min(now, end) - timedelta(days=1)
    builder = x509.CertificateBuilder(
        issuer_name=issuer,
        subject_name=subject,
        public_key=key,
        serial_number=x509.random_serial_number(),
        not_valid_before=start,
        not_valid_after=end,
    )
    return builder.add_extension(x509.SubjectKeyIdentifier.from_public_key(key), critical=False)


def _host_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)
