"""Where torch trains. It is a choice of each machine, and so not part of a study."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from fedcohort_core.errors import InputError

VARIABLE = "FEDCOHORT_DEVICE"


def chosen() -> str:
    """The name of the device to train on. Raises InputError if this machine lacks it."""
    return _checked(os.environ.get(VARIABLE) or "cpu")


@contextmanager
def using(name: str | None) -> Iterator[None]:
    """Choose a device for the length of a `with` block. None keeps the present one.

    The choice is kept in the environment, which a simulation's processes inherit.
    """
    before = os.environ.get(VARIABLE, "")
    os.environ[VARIABLE] = name or before
    try:
        chosen()
        yield
    finally:
        os.environ[VARIABLE] = before


@cache
def _checked(name: str) -> str:
    if not (match := re.fullmatch(r"cpu|cuda(?::(\d+))?", name)):
        raise InputError(f'The device "{name}" must be cpu, cuda or cuda:N.')
    if name != "cpu":
        import torch

        gpu_index = int(match[1] or 0)
        if torch.cuda.device_count() <= gpu_index:
            raise InputError(f"torch {torch.__version__} finds no GPU {name}. Use --device cpu.")
        # TensorFloat-32, which convolutions would use by default, keeps only three digits.
        torch.backends.cudnn.allow_tf32 = False
        torch.backends.cudnn.deterministic = True
    return name
