"""TOML files that people write, checked by pydantic and refused in plain words."""

import tomllib
from collections.abc import Callable, Iterable, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, GetPydanticSchema, ValidationError, model_validator
from pydantic_core import ErrorDetails, core_schema

from fedcohort_core.errors import InputError

MAX_BYTES = 2**21


class Settings(BaseModel):
    """One table of a TOML file. An unknown key is an error that suggests the nearest."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, table: Any) -> Any:
        if isinstance(table, Mapping):
            unknown = [key for key in table if key not in cls.model_fields]
            if unknown:
                raise ValueError(" ".join(_unknown(key, list(cls.model_fields)) for key in unknown))
        return table

    @classmethod
    def from_table(cls, table: Mapping[str, Any], source: str) -> Self:
        """Check a parsed table, and raise InputError with all its problems, one a line."""
        try:
            return cls.model_validate(table)
        except ValidationError as error:
            errors = error.errors()
            # A value fails every arm of a union; the arm of its own type says why.
            telling = [details for details in errors if not _wrong_arm(details, errors)]
            problems = (_problem(source, table, details) for details in telling)
            raise InputError("\n".join(dict.fromkeys(problems))) from None

    @classmethod
    def from_toml(cls, text: str, source: str) -> Self:
        """Parse and check a file's text. source: what an error calls it."""
        return parse_toml(text, source, cls.from_table)

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read and check a TOML file."""
        return cls.from_toml(read_text(path), str(path))


def parse_toml[Parsed](
    text: str, source: str, from_table: Callable[[Mapping[str, Any], str], Parsed]
) -> Parsed:
    """Parse TOML, and hand its tables to `from_table`. source: what an error calls the text."""
    try:
        return from_table(tomllib.loads(text), source)
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{source} is not valid TOML: {error}.") from None
    except RecursionError:
        raise InputError(f"{source} is nested too deeply.") from None


def read_text(path: Path) -> str:
    """Read a small UTF-8 file, or raise InputError that says why it cannot be read."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path} is larger than the {MAX_BYTES >> 20} MB allowed here.")
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def _unknown(key: object, known: list[str]) -> str:
    if nearest := get_close_matches(str(key).lower(), known, n=1):
        return f'unknown key "{key}". Did you mean "{nearest[0]}"?'
    return f'unknown key "{key}". The keys here are {", ".join(known)}.'


def _wrong_arm(details: ErrorDetails, errors: list[ErrorDetails]) -> bool:
    """Whether an error only says that a value is not of the type of a union's other arm."""
    place = details["loc"][:-1]
    return details["type"].endswith("_type") and any(
        other["input"] is details["input"]
        and other["loc"][:-1] == place
        and not other["type"].endswith("_type")
        for other in errors[:100]
    )


def _problem(source: str, table: Any, details: ErrorDetails) -> str:
    """Put one of pydantic's errors in plain words, after the file and the key that it is about."""
    # pydantic's location also names the arms of unions, which the file doesn't contain.
    path = []
    for step in details["loc"]:
        if isinstance(table, Mapping) and step in table:
            table = table[step]
            path.append(str(step))
    message = details["msg"].removeprefix("Value error, ")
    if details["type"] == "missing":
        message = f'the key "{details["loc"][-1]}" is missing.'
    elif details["type"] == "union_tag_not_found":
        message = 'the key "type" is missing.'
    elif details["type"] == "union_tag_invalid":
        context = details["ctx"]
        message = f"type is {context['tag']!r}, but must be one of {context['expected_tags']}."
    return f"{source}, {'.'.join(path)}: {message}" if path else f"{source}: {message}"


def plain(value: Any) -> Any:
    """Convert a value for TOML: lists for tuples and arrays, Python's numbers, and no None."""
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items() if item is not None}
    if isinstance(value, list | tuple):
        return list(map(plain, value))
    return value.tolist() if hasattr(value, "tolist") else value


def choice_among(names: Iterable[str]) -> GetPydanticSchema:
    """An annotation for a key that takes one of these names, which a table elsewhere lists."""
    choices = list(names)
    return GetPydanticSchema(lambda *_: core_schema.literal_schema(choices))


def parse_by_type(kinds: Mapping[str, type[BaseModel]], table: Any, default: str = "") -> Any:
    """Check a table as the kind that its key "type" names, or else as the default."""
    if not isinstance(table, Mapping):
        return table
    name = table.get("type", default)
    if "type" not in table and not default:
        raise ValueError('the key "type" is missing.')
    if not isinstance(name, str) or name not in kinds:
        raise ValueError(f"type is {name!r}, but must be one of {', '.join(map(repr, kinds))}.")
    return kinds[name].model_validate(table)
