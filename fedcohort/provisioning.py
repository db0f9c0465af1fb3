"""Keeps the folder of kits: the coordinator's and each site's, beside the authority's key."""

import re
from collections.abc import Sequence
from pathlib import Path

import tomli_w
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.types import CertificatePublicKeyTypes

from fedcohort.authority import Authority, key_pem, new_key, subject_of
from fedcohort_client import policy
from fedcohort_core import files
from fedcohort_core.errors import InputError
from fedcohort_core.protocol import kit
from fedcohort_core.protocol.kit import Address, Members
from fedcohort_core.protocol.secure_sum import MAX_SITES
from fedcohort_core.settings import read_text

COORDINATOR = "coordinator"
AUTHORITY_KEY = "authority.key"
REQUEST = "request.pem"


class Kits:
    """Makes, renews and revokes a federation's kits.

    Each method that changes something returns what it did, for the investigator to read.

    days: how long a new certificate is valid.
    """

    def __init__(self, folder: Path, days: int) -> None:
        self._folder = folder
        self._days = days
        self._coordinator_folder = folder / COORDINATOR

    @property
    def exist(self) -> bool:
        """Whether the federation has been founded in this folder."""
        return (self._coordinator_folder / kit.MEMBERS).exists()

    def found(self, host: str, port: int) -> str:
        """Found the federation, by making its authority and the coordinator's kit."""
        if (self._coordinator_folder / kit.KEY).exists() and not (
            self._folder / AUTHORITY_KEY
        ).exists():
            raise InputError(
                f"{self._coordinator_folder} already holds a key. Choose another --out."
            )
        address = _address(host, port)
        authority = Authority.new()
        coordinator_kit = authority.kit(COORDINATOR, "coordinator", address, self._days)
        self._coordinator_folder.mkdir(parents=True, exist_ok=True)
        files.write(self._folder / AUTHORITY_KEY, key_pem(authority.key), private=True)
        files.write(self._coordinator_folder / kit.KEY, coordinator_kit.key, private=True)
        _write_public(self._coordinator_folder, address, authority.pem, coordinator_kit.certificate)
        self._save_members({})
        return (
            f"Made {self._coordinator_folder}. Keep {self._folder / AUTHORITY_KEY} to yourself: "
            "whoever has it can add sites."
        )

    @property
    def address(self) -> Address:
        """The host and port that the sites dial."""
        return Address.read(self._coordinator_folder / kit.ADDRESS)

    def add(self, site: str) -> str:
        """Make a site's kit with a new key, unless it has one."""
        if site in self._members():
            return f"{site} already has a kit, which is unchanged."
        key = new_key()
        self._admit(site, key.public_key(), key_pem(key))
        return f"Made {self._folder / site}. Hand it to that site's steward over a safe channel."

    def sign(self, site: str, request_file: Path) -> str:
        """Make a site's kit for the key that the site made with `enrol`, and kept."""
        try:
            request = x509.load_pem_x509_csr(read_text(request_file).encode())
        except ValueError:
            raise InputError(f"{request_file} is not a request made by fedcohort enrol.") from None
        key = request.public_key()
        if not request.is_signature_valid or not isinstance(key, ec.EllipticCurvePublicKey):
            raise InputError(f"{request_file} is damaged, or not for an elliptic-curve key.")
        if kit.name_of(request) != site:
            raise InputError(f'{request_file} asks for "{kit.name_of(request)}", not "{site}".')
        self._admit(site, key, None)
        return f"Made {self._folder / site}, with no key. Its steward copies it into their kit."

    def renew(self, name: str, host: str | None = None, port: int | None = None) -> str:
        """Issue a new certificate for the same key. The coordinator's can gain a host name."""
        members = self._members()
        folder = self._folder / name
        if name != COORDINATOR:
            self._require(name)
        if not (folder / kit.CERTIFICATE).exists():
            raise InputError(f"Renewing needs the old {folder / kit.CERTIFICATE}. Put it back.")
        old_certificate = x509.load_pem_x509_certificate((folder / kit.CERTIFICATE).read_bytes())
        if name == COORDINATOR:
            return self._renew_coordinator(old_certificate, host, port)
        if kit.serial(old_certificate) not in members[name]:
            raise InputError(f"{folder / kit.CERTIFICATE} is not a certificate of {name}.")
        new_certificate = self._authority.issue(
            name, "site", old_certificate.public_key(), days=self._days
        )
        self._save_members(members | {name: [*members[name], _serial(new_certificate)]})
        files.write(folder / kit.CERTIFICATE, new_certificate)
        return f"Renewed {folder / kit.CERTIFICATE}. Send the steward that one file."

    def revoke(self, site: str) -> str:
        """Take a site off the list of those that the coordinator accepts."""
        self._require(site)
        others = {name: serials for name, serials in self._members().items() if name != site}
        self._save_members(others)
        members_file = self._coordinator_folder / kit.MEMBERS
        return f"Revoked {site}. A coordinator that reads {members_file} refuses it."

    def size_warning(self) -> str | None:
        """Warn the investigator if the sites are too few for a new kit's policy."""
        if (sites := len(self._members())) > policy.MIN_OTHER_SITES:
            return None
        return (
            f"This federation has {sites} {'site' if sites == 1 else 'sites'}. A new kit refuses "
            f"a run of fewer than {policy.MIN_OTHER_SITES + 1}, since of two sites each could work "
            "out the other's sums. Add a site, or have each steward who accepts that lower "
            f"min_other_sites in {policy.FILE}. A vertical study needs only its two parties."
        )

    def _renew_coordinator(
        self, old_certificate: x509.Certificate, host: str | None, port: int | None
    ) -> str:
        address = _address(host or self.address.host, port or self.address.port)
        names = old_certificate.extensions.get_extension_for_class(
            x509.SubjectAlternativeName
        ).value
        hosts = list(dict.fromkeys([address.host, *(str(name.value) for name in names)]))
        authority = self._authority
        new_certificate = authority.issue(
            COORDINATOR, "coordinator", old_certificate.public_key(), hosts=hosts, days=self._days
        )
        _write_public(self._coordinator_folder, address, authority.pem, new_certificate)
        for site in self._members():
            if (self._folder / site).is_dir():
                files.write(self._folder / site / kit.ADDRESS, tomli_w.dumps(address.model_dump()))
        return f"Renewed the coordinator for {', '.join(hosts)}. The kits here dial {address}."

    def _admit(
        self, site: str, public_key: CertificatePublicKeyTypes, private_pem: bytes | None
    ) -> None:
        """Write a site's kit. Any earlier certificate under its name stops being accepted."""
        members = self._members()
        folder = self._folder / site
        authority = self._authority
        check_names(list({*members, site}))
        certificate = authority.issue(site, "site", public_key, days=self._days)
        folder.mkdir(exist_ok=True)
        if private_pem:
            files.write(folder / kit.KEY, private_pem, private=True)
        _write_public(folder, self.address, authority.pem, certificate)
        if not (folder / policy.FILE).exists():
            files.write(folder / policy.FILE, policy.TEMPLATE)
        self._save_members(members | {site: [_serial(certificate)]})

    @property
    def _authority(self) -> Authority:
        try:
            key = kit.load_key(read_text(self._folder / AUTHORITY_KEY).encode())
            pem = read_text(self._coordinator_folder / kit.AUTHORITY).encode()
            certificate = x509.load_pem_x509_certificate(pem)
            if certificate.public_key() != key.public_key():
                raise ValueError("it is another federation's")
        except ValueError as error:
            raise InputError(f"The authority's key is needed for this. {error}") from None
        return Authority(key, certificate)

    def _members(self) -> dict[str, list[str]]:
        """Read the serial numbers of the certificates that are accepted for each site."""
        return Members.read(self._coordinator_folder / kit.MEMBERS).sites

    def _require(self, site: str) -> None:
        if site not in self._members():
            raise InputError(f"There is no site {site}. There are {', '.join(self._members())}.")

    def _save_members(self, sites: dict[str, list[str]]) -> None:
        members = Members(format=1, sites=sites)
        files.write(self._coordinator_folder / kit.MEMBERS, tomli_w.dumps(members.model_dump()))


def enrol(site: str, folder: Path) -> Path:
    """Make a key that never leaves the site, and return the request to have it signed."""
    check_names([site])
    if (folder / kit.KEY).exists():
        raise InputError(f"{folder / kit.KEY} exists already. Choose another --kit folder.")
    key = new_key()
    request = x509.CertificateSigningRequestBuilder(subject_of(site, "site"))
    folder.mkdir(parents=True, exist_ok=True)
    pem = request.sign(key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)
    files.write(folder / REQUEST, pem)
    files.write(folder / kit.KEY, key_pem(key), private=True)
    return folder / REQUEST


def check_names(sites: Sequence[str]) -> None:
    """Refuse sites' names that could not each be a folder of its own, or that are too many."""
    taken = {COORDINATOR, AUTHORITY_KEY}
    for site in sites:
        if not re.fullmatch(r"\w([\w .-]*\w)?", site) or len(site.encode()) > 64:
            raise InputError(
                f"The site name {site[:80]!r} becomes a folder, so it must be up to 64 letters, "
                "digits, spaces, dots, _ and -, and begin and end with a letter or digit."
            )
        if site.casefold() in taken:
            raise InputError(f'The name "{site}" is taken. Each site needs one of its own.')
        taken.add(site.casefold())
    if len(sites) > MAX_SITES:
        raise InputError(f"A federation can have {MAX_SITES:,} sites.")


def _address(host: str, port: int) -> Address:
    host = host.strip("[]").lower()
    is_name_or_ipv4 = re.fullmatch(r"[a-z0-9_]([a-z0-9_.-]{0,251}[a-z0-9])?", host)
    is_ipv6 = re.fullmatch(r"[0-9a-f.]*(:[0-9a-f.]*){2,7}", host)
    is_wildcard = host in ("0.0.0.0", "::")
    if not (is_name_or_ipv4 or is_ipv6) or is_wildcard:
        raise InputError(
            f'--host "{host}" must be the name or address that the sites will dial, with no '
            "https:// and no port."
        )
    return Address(format=1, host=host, port=port)


def _serial(pem: bytes) -> str:
    return kit.serial(x509.load_pem_x509_certificate(pem))


def _write_public(folder: Path, address: Address, authority: bytes, certificate: bytes) -> None:
    files.write(folder / kit.AUTHORITY, authority)
    files.write(folder / kit.CERTIFICATE, certificate)
    files.write(folder / kit.ADDRESS, tomli_w.dumps(address.model_dump()))
