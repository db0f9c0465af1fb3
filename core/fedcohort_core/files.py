"""Writing a file so that a crash leaves either the old one or the new."""

import json
import os
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

from fedcohort_core.errors import InputError


def write(path: Path, data: bytes | str, *, private: bool = False) -> None:
    """Write a draft beside the file, flush it to the disk, and rename it into place.

    private: only the owner may read it, from its first byte.
    """
    draft = path.with_name(f".{path.name}.draft")
    try:
        draft.unlink(missing_ok=True)
        draft.touch(0o600 if private else 0o666)
        with draft.open("wb") as file:
            file.write(data.encode() if isinstance(data, str) else data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except BaseException:
        draft.unlink(missing_ok=True)
        raise
    if os.name == "posix":
        # The new name outlasts a power cut only once the folder is flushed too.
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def write_json(path: Path, value: Any) -> None:
    """Write a value as indented JSON, in which NaN is an error."""
    text = json.dumps(to_jsonable_python(value), indent=1, ensure_ascii=False, allow_nan=False)
    write(path, text + "\n")


def refuse_existing(path: Path) -> None:
    """Raise InputError if an output would overwrite something."""
    if path.exists():
        raise InputError(f"{path} exists already. Choose another --out.")


def create(path: Path, data: bytes | str) -> None:
    """Write a new file that a user has asked for. Raises InputError if it exists or cannot be."""
    refuse_existing(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write(path, data)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from None
