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
    """Serialise arrays in the safetensors format."""
    contiguous = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    return safetensors.numpy.save(contiguous)


def from_bytes(data: bytes) -> Arrays:
    """Read the arrays that `to_bytes` wrote."""
    return safetensors.numpy.load(data)


def shapes_of(arrays: Mapping[str, Array]) -> Shapes:
    """The shape of each array, under its name."""
    return {name: array.shape for name, array in arrays.items()}


def pack(record: Record) -> Arrays:
    """A record's fields as named arrays."""
    return {item.name: np.asarray(getattr(record, item.name)) for item in fields(record)}


def unpack[R: Record](kind: type[R], arrays: Mapping[str, Array]) -> R:
    """Rebuild a record from `pack`'s arrays. One with no axes becomes a plain number."""
    values = {name: array if array.ndim else array.item() for name, array in arrays.items()}
    return kind(**values)


def unknown() -> Any:
    """The default of a record's array that an exchange has yet to fill."""
    return field(default_factory=lambda: np.empty(0))


def named(**values: object) -> Arrays:
    """The keyword arguments as named arrays."""
    return {name: np.asarray(value) for name, value in values.items()}


def prefixed(prefix: str, arrays: Mapping[str, Array]) -> Arrays:
    """The arrays with `prefix` and a dot before each name, so that sets of them can be merged."""
    return {f"{prefix}.{name}": array for name, array in arrays.items()}


def under(prefix: str, arrays: Mapping[str, Array]) -> Arrays:
    """The arrays that `prefixed` put under `prefix`, by their plain names."""
    start = f"{prefix}."
    return {
        name.removeprefix(start): array for name, array in arrays.items() if name.startswith(start)
    }
