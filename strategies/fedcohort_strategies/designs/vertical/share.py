"""One party's share of a joint model. Neither share predicts without the other."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from fedcohort_core.arrays import Arrays
from fedcohort_core.errors import InputError
from fedcohort_core.saved import cards
from fedcohort_strategies.designs.vertical.study import VerticalStudy

CARD = "share.json"


@dataclass(frozen=True)
class Share:
    """The part of a joint model that one party keeps.

    name: the model's.
    tensors: "weights.*" of one replicate; any "encoder.*"; and "pair", alike in both shares.
    """

    study: VerticalStudy
    name: str
    party: str
    tensors: Arrays

    def save(self, folder: Path) -> None:
        """Write the share to the party's models/NAME folder."""
        card = folder / CARD
        cards.write(card, self.study, self.tensors, private=True, name=self.name, party=self.party)

    @classmethod
    def load(cls, folder: Path, read_study: cards.StudyReader) -> Self:
        """Read a party's models/NAME folder."""
        if not (folder / CARD).is_file():
            raise InputError(f"{folder} is not a party's share of a model: it has no {CARD}.")
        with cards.reading(folder / CARD, read_study) as (facts, study, tensors):
            if not isinstance(study, VerticalStudy) or {"pair", "weights.share"} - tensors.keys():
                raise ValueError(f"{cards.WEIGHTS} does not fit {CARD}")
            return cls(study, facts["name"], study.party(facts["party"]), tensors)
