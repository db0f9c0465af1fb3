"""Sites' identities, and the code by which their stewards compare them.

Kits come from the investigator, so a kit cannot prove that a site is real. An identity can: its
key follows from the secret that a site draws in its own state folder, and it never leaves there.
"""

import hashlib
import hmac
import json
import re
import textwrap
from collections.abc import Mapping
from functools import lru_cache

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

_CODE_DIGITS = 30
_GROUP_DIGITS = 5


class Identity:
    """A site's own Ed25519 key. public_key: what the other sites remember it by, in hex."""

    def __init__(self, secret: bytes) -> None:
        self._key = Ed25519PrivateKey.from_private_bytes(hmac.digest(secret, b"identity", "sha256"))
        self.public_key = self._key.public_key().public_bytes_raw().hex()

    def sign(self, statement: bytes) -> bytes:
        """Sign a statement, for `verify_identity` to check."""
        return self._key.sign(statement)


def verify_identity(public_key: str, signature: bytes, statement: bytes) -> None:
    """Raise ValueError unless the identity with that public key signed the statement."""
    try:
        Ed25519PublicKey.from_public_bytes(bytes.fromhex(public_key)).verify(signature, statement)
    except InvalidSignature:
        raise ValueError("the signature of its identity is wrong") from None


def roster_code(identities: Mapping[str, str]) -> str:
    """The code of a set of sites, given each one's public key by its name.

    A coordinator that invents sites chooses both of the rosters that two stewards compare, so it
    needs only a collision: about 2^50 trials at 30 digits. A slow hash puts that out of reach.
    """
    return _code_of(json.dumps(sorted(identities.items())))


@lru_cache(maxsize=8)
def _code_of(listing: str) -> str:
    digest = hashlib.scrypt(listing.encode(), salt=b"fedcohort roster", n=2**14, r=8, p=1)
    return read_code(f"{int.from_bytes(digest) % 10**_CODE_DIGITS:0{_CODE_DIGITS}}")


def read_code(text: str) -> str:
    """Write a code in groups with hyphens, however it was spaced. Raises ValueError if not one."""
    digits = re.sub(r"[\s\-\N{EN DASH}]", "", text)
    if not re.fullmatch(f"[0-9]{{{_CODE_DIGITS}}}", digits):
        raise ValueError(f"a roster's code has {_CODE_DIGITS} digits, as the client printed it")
    return "-".join(textwrap.wrap(digits, _GROUP_DIGITS))
