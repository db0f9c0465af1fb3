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

# No request has this turn, so an answer that was never sealed starts the conversation again.
_AWAITING_SEAL = -1


@dataclass
class Correspondence:
    """One party's progress through a conversation under one set of keys.

    keying: the name of those keys.
    turn: the next that is this party's. The holder has the even ones.
    """

    keying: str
    seal: Seal
    speaker: Speaker[Any]
    turn: int

    @classmethod
    def begin(cls, party: Party, share: Share | None, keying: str, seal: Seal) -> Correspondence:
        """Start a conversation that predicts with `share`, or else trains."""
        is_holder = party.name == party.study.holder
        speaker: Speaker[Any]
        if share is None:
            speaker = Speaker(partial(parts.of, party))
        elif is_holder:
            speaker = Speaker(partial(prediction.as_holder, party, share))
        else:
            speaker = Speaker(partial(prediction.as_partner, party, share))
        return cls(keying, seal, speaker, turn=0 if is_holder else 1)

    def answer(self, request: Turn) -> Arrays:
        """Take a turn. The answer's letter is still open, for the exit gate to have `sealed`."""
        if request.round != self.turn:
            raise RefusedError(Refusal.STALE_KEYS, "The conversation must start again.")
        try:
            heard = self.seal.open(request.letter.tobytes(), self.turn - 1) if self.turn else b""
        except InvalidTag, ValueError:
            raise RefusedError(Refusal.UNPLANNED, "A letter was changed on its way.") from None
        letter = self.speaker.turn(heard)
        self.turn = _AWAITING_SEAL
        return arrays.named(
            letter=np.frombuffer(letter, np.uint8),
            done=self.speaker.done,
            model=self.speaker.line.model,
        )

    def sealed(self, answer: Arrays, turn: int) -> bytes:
        """The answer as it is sent, with its letter sealed. This ends the turn."""
        letter = self.seal.close(answer["letter"].tobytes(), turn)
        self.turn = turn + 2
        return arrays.to_bytes(answer | {"letter": np.frombuffer(letter, np.uint8)})
