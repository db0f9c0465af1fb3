"""Numbers and lists as the report writes them."""

from collections.abc import Iterable
from typing import Any

WITHHELD = "\N{EN DASH}"
type Results = dict[str, Any]


def estimate(value: dict[str, float] | None, sign: str = "") -> str:
    if not value:
        return WITHHELD
    return "{} ({} to {})".format(*(f"{value[key]:{sign}z.3f}" for key in ("mean", "low", "high")))


def count(value: int | None) -> str:
    return WITHHELD if value is None else f"{value:,}"


def number(value: float) -> str:
    return f"{value:.4g}" if abs(value) < 1000 else f"{value:,.0f}"


def listed(names: Iterable[str], most: int = 6) -> str:
    names = list(names)
    if len(names) > most:
        names[most - 1 :] = [f"{len(names) - most + 1} others"]
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def plural(amount: int, noun: str) -> str:
    return f"{amount:,} {noun}{'s' * (amount != 1)}"


def total_rows(results: Results) -> int:
    """Of the sites that show theirs: the true total would give a withheld one away."""
    return sum(site["rows"] or 0 for site in results["sites"].values())


def size(results: Results) -> str:
    if "privacy" not in results:
        return f"{total_rows(results):,} records"
    patients = results["privacy"]["patients"]
    return f"about {patients:,} patients" if patients else "an uncertain number of patients"


def arm_name(arm: str) -> str:
    return arm.replace("_", " ")
