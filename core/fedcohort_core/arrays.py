"""Named arrays: the one form in which numbers are sent and stored."""

from collections.abc import Mapping
from dataclasses import field, fields
from typing import Any, ClassVar, Protocol

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

type Array = NDArray[Any]
type Arrays = dict[str, Array]
type Shapes = dict[str, tuple[int, ...]]


class Record(Protocol):
    """A dataclass whose fields are arrays or plain numbers."""

    __dataclass_fields__: ClassVar[dict[str, Any]]


def to_bytes(arrays: Mapping[str, Array]) -> bytes:
    return safetensors.numpy.save({name: np.asarray(a, order="C") for name, a in arrays.items()})


def from_bytes(data: bytes) -> Arrays:
    return safetensors.numpy.load(data)


def shapes_of(arrays: Mapping[str, Array]) -> Shapes:
    return {name: array.shape for name, array in arrays.items()}


def pack(record: Record) -> Arrays:
    return {item.name: np.asarray(getattr(record, item.name)) for item in fields(record)}


def unpack[R: Record](kind: type[R], arrays: Mapping[str, Array]) -> R:
    return kind(**{name: a if a.ndim else a.item() for name, a in arrays.items()})


def unknown() -> Any:
    """The default of a record's array that an exchange has yet to fill."""
    return field(default_factory=lambda: np.empty(0))


def named(**values: object) -> Arrays:
    return {name: np.asarray(value) for name, value in values.items()}


def prefixed(prefix: str, arrays: Mapping[str, Array]) -> Arrays:
    return {f"{prefix}.{name}": array for name, array in arrays.items()}


def under(prefix: str, arrays: Mapping[str, Array]) -> Arrays:
    """The inverse of `prefixed`."""
    start = f"{prefix}."
    return {name[len(start) :]: array for name, array in arrays.items() if name.startswith(start)}
