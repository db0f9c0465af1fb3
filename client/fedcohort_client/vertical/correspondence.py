"""A party's end of a vertical study's conversation, and the sealing of its letters.

A conversation lasts as long as its keys. After any break the parties agree new ones, and start
another from their bookmarks.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from cryptography.exceptions import InvalidTag

from fedcohort_core import arrays
from fedcohort_core.arrays import Arrays
from fedcohort_core.protocol.refusals import Refusal, RefusedError
from fedcohort_strategies.designs.vertical import parts, prediction
from fedcohort_strategies.designs.vertical.conversation import Speaker
from fedcohort_strategies.designs.vertical.encryption.sealing import Seal
from fedcohort_strategies.designs.vertical.party import Party
from fedcohort_strategies.designs.vertical.requests import Turn
from fedcohort_strategies.designs.vertical.share import Share


@dataclass
class Correspondence:
    """turn: the next that is this party's. The holder has the even ones."""

    keying: str
    seal: Seal
    speaker: Speaker[Any]
    turn: int

    @classmethod
    def begin(cls, party: Party, share: Share | None, keying: str, seal: Seal) -> Correspondence:
        opens = party.name == party.study.holder
        if share is None:
            return cls(keying, seal, Speaker(partial(parts.of, party)), int(not opens))
        part: Any = prediction.as_holder if opens else prediction.as_partner
        return cls(keying, seal, Speaker(partial(part, party, share)), int(not opens))

    def answer(self, request: Turn) -> Arrays:
        """With the letter still open, for the exit gate to seal."""
        if request.round != self.turn:
            raise RefusedError(Refusal.STALE_KEYS, "The conversation must start again.")
        try:
            heard = self.seal.open(request.letter.tobytes(), self.turn - 1) if self.turn else b""
        except InvalidTag, ValueError:
            raise RefusedError(Refusal.UNPLANNED, "A letter was changed on its way.") from None
        letter, self.turn = self.speaker.turn(heard), -1
        return arrays.named(
            letter=np.frombuffer(letter, np.uint8),
            done=self.speaker.done,
            model=self.speaker.line.model,
        )

    def sealed(self, answer: Arrays, turn: int) -> bytes:
        letter, self.turn = self.seal.close(answer["letter"].tobytes(), turn), turn + 2
        return arrays.to_bytes(answer | {"letter": np.frombuffer(letter, np.uint8)})
