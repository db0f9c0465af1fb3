"""End-to-end encryption of the parties' letters, under the keys that they signed for the run."""

import secrets

from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from fedcohort_core.protocol.secure_sum import agree

_NONCE = 12


class Seal:
    """A letter opens only in the turn for which it was sealed, so none can be replayed."""

    def __init__(self, private: bytes, own: bytes, other: bytes) -> None:
        self._cipher = AESGCM(agree(private, other, b"letters" + b"".join(sorted((own, other)))))

    def close(self, letter: bytes, turn: int) -> bytes:
        nonce = secrets.token_bytes(_NONCE)
        return nonce + self._cipher.encrypt(nonce, letter, turn.to_bytes(8))

    def open(self, sealed: bytes, turn: int) -> bytes:
        """Raises InvalidTag, or ValueError, if it was changed."""
        return self._cipher.decrypt(sealed[:_NONCE], sealed[_NONCE:], turn.to_bytes(8))
