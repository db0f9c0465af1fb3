"""Table 1: the patients, over all sites and at each."""

from typing import Any

from fedcohort_core.results import names
from fedcohort_core.results.wording import WITHHELD, Results, count, number
from fedcohort_core.study.study import Study
from fedcohort_server.report.tables import Table


def table(study: Study, results: Results) -> Table:
    sites = results["sites"]
    sizes = [results["totals"]["patients"], *(site["patients"] for site in sites.values())]
    rows = [["Patients", *map(count, sizes), ""]]
    for key, found in results["table_one"].items():
        columns, p = [found["all"], *found["sites"].values()], _p_value(found["test"])
        wholes = list(map(_denominator, columns, sizes, strict=True))
        name = names.with_unit(study, key)
        if "quartiles" in found["all"]:
            rows.append([f"{name}, median (IQR)", *(_median(c["quartiles"]) for c in columns), p])
        levels = list(found["all"].get("levels", []))
        for level in levels[1:] if levels == ["0", "1"] else levels:
            counts = [column["levels"][level] for column in columns]
            rows.append([f"{name}: {level}", *_shares(counts, wholes), p])
            p = ""
        if found["all"].get("missing", 0) != 0:
            counts = [column["missing"] for column in columns]
            rows.append([f"{names.variable(study, key)}, missing", *_shares(counts, wholes), ""])
    header = ["Characteristic", "All sites", *sites]
    if study.privacy:
        return Table(header, [row[:-1] for row in rows])
    return Table([*header, "P, adjusted"], rows)


def _denominator(column: dict[str, Any], patients: int | None) -> int | None:
    """The patients; or a variable's counts together, where rounding or noise has made them more."""
    counts = [*column.get("levels", {}).values(), column.get("missing")]
    return patients and max(patients, sum(filter(None, counts)))


def _shares(parts: list[int | None], wholes: list[int | None]) -> list[str]:
    return [
        f"{part:,} ({part / whole:.0%})" if part and whole else count(part)
        for part, whole in zip(parts, wholes, strict=True)
    ]


def _p_value(test: dict[str, Any]) -> str:
    if not test:
        return ""
    return "<0.001" if test["p_adjusted"] < 1e-3 else f"{test['p_adjusted']:g}"


def _median(quartiles: list[float] | None) -> str:
    return "{1} ({0} to {2})".format(*map(number, quartiles)) if quartiles else WITHHELD
