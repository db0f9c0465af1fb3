"""Numbers and lists as the report writes them."""

from collections.abc import Iterable
from typing import Any

from fedcohort_core.study.study import Study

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
    return f"1 {noun}" if amount == 1 else f"{amount:,} {noun}s"


def size(results: Results) -> str:
    """All that was analysed, for training and for testing."""
    totals = results["totals"]
    if totals["rows"]:
        return f"{totals['rows']:,} records"
    if totals["patients"]:
        return f"about {totals['patients']:,} patients"
    if "privacy" not in results and (shown := shown_rows(results)):
        return f"over {shown:,} records"
    return "an uncertain number of patients"


def shown_rows(results: Results) -> int:
    """The rows of the sites that show theirs."""
    return sum(site["rows"] or 0 for site in results["sites"].values())


def training_size(study: Study, results: Results) -> str:
    """What the saved model was trained on."""
    if not (study.validation.split or study.privacy):
        return size(results)
    if rows := results.get("training_rows"):
        return f"about {rows:,} records"
    if patients := results["totals"]["training_patients"]:
        return f"about {patients:,} patients"
    return "an uncertain number of patients"


def arm_name(arm: str) -> str:
    return arm.replace("_", " ")
