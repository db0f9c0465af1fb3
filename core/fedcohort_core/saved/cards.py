"""A model's folder: a card in JSON, with its format and study, beside its tensors."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from fedcohort_core import arrays, files
from fedcohort_core.arrays import Arrays
from fedcohort_core.errors import InputError
from fedcohort_core.settings import read_text
from fedcohort_core.study.study import Study

FORMAT = 2
WEIGHTS = "weights.safetensors"

type StudyReader = Callable[[Mapping[str, Any], str], Study]
"""Makes a study of its canonical form, and names the source in any error."""


def write(
    card: Path, study: Study, tensors: Arrays, *, private: bool = False, **facts: Any
) -> None:
    """Write a model's folder. private: only its owner may read the tensors."""
    card.parent.mkdir(parents=True, exist_ok=True)
    files.write(card.with_name(WEIGHTS), arrays.to_bytes(tensors), private=private)
    files.write_json(card, {"format": FORMAT, **facts, "study": json.loads(study.canonical)})


@contextmanager
def reading(card: Path, read_study: StudyReader) -> Iterator[tuple[dict[str, Any], Study, Arrays]]:
    """Read a model's facts, study and tensors, for a `with` block.

    An error in the block is reported as damage to the model, like one in reading it.
    """
    text = read_text(card)
    try:
        facts = json.loads(text)
        if facts["format"] not in range(1, FORMAT + 1):
            raise ValueError(
                f"it has format {facts['format']}, and this release reads 1 to {FORMAT}"
            )
        tensors = arrays.from_bytes(card.with_name(WEIGHTS).read_bytes())
        yield facts, read_study(facts["study"], card.name), tensors
    except (ValueError, KeyError, TypeError, OSError, SafetensorError) as error:
        raise InputError(f"The model in {card.parent} cannot be read: {error}.") from None
