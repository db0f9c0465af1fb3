"""How many rows and patients a whole study has, small sites included.

The true total less the other sites' sizes would be a withheld site's size, and rounding to 5 does
not always hide that. So where a site's size is withheld, a total is the sum of the counts by class,
which are rounded and published already.
"""

from collections.abc import Iterable
from typing import Any

from fedcohort_core.study.study import Study
from fedcohort_strategies.prepare.census import Counts


def training_rows(study: Study, site_rows: Iterable[int | None], exact: float) -> int | None:
    """The saved model's rows to the nearest 5, unless they would tell a withheld site's size."""
    if study.external or (None in site_rows and not study.validation.split):
        return None
    return 5 * round(exact / 5)


def distinct_patients(counts: Counts) -> int | None:
    """The saved model's to the nearest 5, if some are in the counts of several classes."""
    return 5 * round(counts.patients / 5) if counts.patients < counts.trained[0].sum() else None


def totals(study: Study, results: dict[str, Any]) -> dict[str, int | None]:
    """The rows and patients analysed, and the patients of the saved model; None where unknown.

    They follow from the rest of the results, so they tell a reader nothing new.
    """
    trained = _sum_of_shown(results["training_patients"]["saved"].values())
    trained = results.get("distinct_training_patients") or trained
    if "privacy" in results:
        patients = results["privacy"]["patients"]
        return {"rows": None, "patients": patients, "training_patients": trained or None}
    sites = results["sites"].values()
    rows = [site["rows"] for site in sites]
    trains_on_all = not (study.validation.split or study.external)
    patients = None
    if results["table_one"]:
        sizes = [site["patients"] for site in sites]
        patients = _sum_of_shown(sizes)
        if None in sizes:
            by_class = results["table_one"][study.outcome.column]["all"]["levels"]
            patients = max(patients, _sum_of_shown(by_class.values()))
    elif trains_on_all:
        patients = trained
    return {
        "rows": None if None in rows else sum(rows),
        "patients": patients or None,
        "training_patients": (patients if trains_on_all else trained) or None,
    }


def _sum_of_shown(counts: Iterable[int | None]) -> int:
    return sum(count or 0 for count in counts)
