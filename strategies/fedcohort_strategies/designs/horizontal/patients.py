"""The figure and tables on who was analysed: the flow, the attrition and Table 1."""

from matplotlib.figure import Figure

from fedcohort_core.results import names
from fedcohort_core.results.drawing import GREY, WIDTH, as_svg, short_labels
from fedcohort_core.results.results import CountsByName, Results, SiteComparison, TableCell
from fedcohort_core.results.sections import Table
from fedcohort_core.results.wording import WITHHELD, count, number
from fedcohort_core.study.study import Study


@as_svg
def flow(results: Results, analysed: str, tested: str) -> Figure:
    """The flow of patients into training and testing. The two texts fill their boxes."""
    trained = results.training_patients

    def by_class(counts: CountsByName) -> str:
        classes = zip(short_labels(list(counts), 24), counts.values(), strict=True)
        return "\n".join(f"{name}: {count(patients)}" for name, patients in classes)

    box_texts = [
        f"Training patients in a split\n{by_class(trained.split)}",
        f"Test patients\n{tested}",
        f"Patients of the saved model\n{by_class(trained.saved)}",
    ]
    # The panel's vertical unit is 1.9 inches, and it grows downwards by a line for each class.
    bottom = -0.085 * max(len(trained.saved) - 3, 0)
    figure = Figure((WIDTH, 1.9 * (1 - bottom)))
    panel = figure.add_axes((0, 0, 1, 1), frameon=False, xticks=[], yticks=[])
    box_style = {"boxstyle": "round,pad=0.6", "facecolor": "#f3f4f6", "edgecolor": GREY}
    for box_centre, text in zip((0.17, 0.5, 0.83), box_texts, strict=True):
        panel.plot(
            [0.5, 0.5, box_centre, box_centre], [0.85, 0.62, 0.62, 0.45], color=GREY, linewidth=1
        )
        panel.text(box_centre, 0.46, text, ha="center", va="top", bbox=box_style)
    panel.text(0.5, 0.8, analysed, ha="center", va="bottom", bbox=box_style)
    panel.set(xlim=(0, 1), ylim=(bottom, 1))
    return figure


def rows_by_site(results: Results) -> Table:
    """Each site's rows, and those that it dropped."""
    rows = [[name, count(site.rows), count(site.excluded)] for name, site in results.sites.items()]
    return Table(["Site", "Rows analysed", "Incomplete rows dropped"], rows)


def attrition(results: Results, removed: dict[str, CountsByName]) -> Table:
    """The patients that each of a cohort's rules removed at each site."""
    steps = [step.replace("_", " ").capitalize() for step in next(iter(removed.values()))]
    rows = [
        [site, *map(count, by_step.values()), count(results.sites[site].rows)]
        for site, by_step in removed.items()
    ]
    return Table(["Site", *steps, "Kept"], rows)


def table_one(study: Study, results: Results, *, with_tests: bool) -> Table:
    """The patients' characteristics, over all sites and at each."""
    assert results.table_one
    assert results.totals
    sizes = [results.totals.patients, *(site.patients for site in results.sites.values())]
    rows = [["Patients", *map(count, sizes), ""]]
    for column, variable in results.table_one.items():
        cells = [variable.all, *variable.sites.values()]
        p_value = _p_value(variable.test)
        denominators = list(map(_denominator, cells, sizes, strict=True))
        name = names.with_unit(study, column)
        levels = list(variable.all.levels)
        if not levels:
            rows.append([f"{name}, median (IQR)", *map(_median, cells), p_value])
        for level in levels[1:] if levels == ["0", "1"] else levels:
            counts = [cell.levels[level] for cell in cells]
            rows.append([f"{name}: {level}", *_shares(counts, denominators), p_value])
            p_value = ""
        if variable.all.missing != 0:
            counts = [cell.missing for cell in cells]
            rows.append(
                [f"{names.variable(study, column)}, missing", *_shares(counts, denominators), ""]
            )
    header = ["Characteristic", "All sites", *results.sites]
    if with_tests:
        return Table([*header, "P, adjusted"], rows)
    return Table(header, [row[:-1] for row in rows])


def _denominator(cell: TableCell, patients: int | None) -> int | None:
    """The patients; or a variable's counts together, where rounding or noise has made them more."""
    counts = [*cell.levels.values(), cell.missing]
    return patients and max(patients, sum(filter(None, counts)))


def _shares(counts: list[int | None], denominators: list[int | None]) -> list[str]:
    return [
        f"{patients:,} ({patients / denominator:.0%})"
        if patients and denominator
        else count(patients)
        for patients, denominator in zip(counts, denominators, strict=True)
    ]


def _p_value(test: SiteComparison) -> str:
    if not test.name:
        return ""
    low, high = test.p_adjusted_between or (test.p_adjusted, test.p_adjusted)
    if low < 1e-3 and high == 1:
        return WITHHELD
    if high < 1e-3:
        return "<0.001"
    if low < 1e-3:
        return f"≤{high:g}"
    return f"{low:g}" if low == high else f"{low:g} to {high:g}"


def _median(cell: TableCell) -> str:
    if not cell.quartiles:
        return WITHHELD
    first, median, third = map(number, cell.quartiles)
    return f"{median} ({first} to {third})"
