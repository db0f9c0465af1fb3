"""Numbers and lists as the report writes them."""

from collections.abc import Iterable

from fedcohort_core.results.results import Estimate

WITHHELD = "\N{EN DASH}"


def estimate(value: Estimate | None, sign: str = "") -> str:
    """A figure and its interval to three decimals. sign: "+" writes the sign of a difference."""
    if not value:
        return WITHHELD
    mean, low, high = (f"{end:{sign}z.3f}" for end in (value.mean, value.low, value.high))
    return f"{mean} ({low} to {high})"


def count(value: int | None) -> str:
    """A count with thousands marks, or a dash if it is withheld."""
    return WITHHELD if value is None else f"{value:,}"


def number(value: float) -> str:
    """A measurement to four digits, or whole if it is larger."""
    return f"{value:.4g}" if abs(value) < 1000 else f"{value:,.0f}"


def listed(names: Iterable[str], most: int = 6) -> str:
    """The names as "a, b and c". Beyond `most`, the rest are only counted."""
    names = list(names)
    if len(names) > most:
        names[most - 1 :] = [f"{len(names) - most + 1} others"]
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def plural(amount: int, noun: str) -> str:
    """An amount with its noun, such as "1 site" or "4 sites"."""
    return f"1 {noun}" if amount == 1 else f"{amount:,} {noun}s"


def sentences(*parts: str) -> str:
    """A paragraph of those sentences, of which some may be empty."""
    return " ".join(filter(None, parts))


def arm_name(arm: str) -> str:
    """An arm's key in the results, as words."""
    return arm.replace("_", " ")
