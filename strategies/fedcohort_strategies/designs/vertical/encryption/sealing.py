"""End-to-end encryption of the parties' letters, under the keys that they signed for the run."""

import secrets

from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from fedcohort_core.protocol.secure_sum import agree

_NONCE_BYTES = 12


class Seal:
    """The cipher, AES-GCM, that the two parties share for their letters.

    A letter opens only in the turn for which it was sealed, so none can be replayed.
    """

    def __init__(self, private: bytes, public: bytes, other_public: bytes) -> None:
        both_keys = b"".join(sorted((public, other_public)))
        self._cipher = AESGCM(agree(private, other_public, b"letters" + both_keys))

    def close(self, letter: bytes, turn: int) -> bytes:
        """Encrypt the letter of a turn."""
        nonce = secrets.token_bytes(_NONCE_BYTES)
        return nonce + self._cipher.encrypt(nonce, letter, turn.to_bytes(8))

    def open(self, sealed: bytes, turn: int) -> bytes:
        """Decrypt the letter of a turn. Raises InvalidTag, or ValueError, if it was changed."""
        nonce = sealed[:_NONCE_BYTES]
        ciphertext = sealed[_NONCE_BYTES:]
        return self._cipher.decrypt(nonce, ciphertext, turn.to_bytes(8))
