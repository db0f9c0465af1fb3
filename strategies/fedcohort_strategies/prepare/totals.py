"""How many rows and patients a whole study has, small sites included.

The true total less the other sites' sizes would be a withheld site's size, and rounding to 5 does
not always hide that. So where a site's size is withheld, a total is the sum of the counts by class,
which are rounded and published already.
"""

from collections.abc import Iterable

from fedcohort_core.results.results import Results, Totals
from fedcohort_core.study.study import Study


def training_rows(study: Study, results: Results, exact: float) -> int | None:
    """The saved model's rows to the nearest 5, unless they would tell a withheld site's size."""
    is_a_size_withheld = any(site.rows is None for site in results.sites.values())
    if is_a_size_withheld and not study.validation.split:
        return None
    return 5 * round(float(exact) / 5)


def training_patients(results: Results) -> int:
    """The saved model's patients, as far as the published counts tell."""
    by_class = results.training_patients.saved.values()
    return results.distinct_training_patients or _sum_of_shown(by_class)


def totals(study: Study, results: Results) -> Totals:
    """The rows and patients analysed, and the patients of the saved model; None where unknown.

    They follow from the rest of the results, so they tell a reader nothing new.
    """
    trained = training_patients(results)
    trains_on_all = 0 not in study.tested
    patients = None
    if results.table_one:
        sizes = [site.patients for site in results.sites.values()]
        patients = _sum_of_shown(sizes)
        if None in sizes:
            by_class = results.table_one[study.outcome.column].all.levels
            patients = max(patients, _sum_of_shown(by_class.values()))
    elif trains_on_all:
        patients = trained
    rows = [site.rows for site in results.sites.values()]
    return Totals(
        rows=None if None in rows else _sum_of_shown(rows),
        patients=patients or None,
        training_patients=(patients if trains_on_all else trained) or None,
    )


def _sum_of_shown(counts: Iterable[int | None]) -> int:
    return sum(count or 0 for count in counts)
