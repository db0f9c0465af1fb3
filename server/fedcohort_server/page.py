"""report.html, with each of its tables as CSV and each of its figures as SVG."""

from jinja2 import Environment, PackageLoader, StrictUndefined

from fedcohort_core.results.results import Results, RunFacts
from fedcohort_core.results.sections import Drawing, NamedTable
from fedcohort_core.study.study import Study


def render(study: Study, results: Results, folder: str | None = None) -> dict[str, str]:
    """Each file's content by its path in the run's folder, whose name is `folder`."""
    report = study.report_on(results)
    sections = list(report.sections())
    checklist = report.checklist()
    contents = {"tables/tripod-ai.csv": checklist.csv()}
    for block in (block for section in sections for block in section.blocks):
        if isinstance(block, NamedTable) and block.table:
            contents[f"tables/{block.name}.csv"] = block.table.csv()
        if isinstance(block, Drawing) and block.svg:
            contents[f"figures/{block.name}.svg"] = block.svg
    environment = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    contents["report.html"] = environment.get_template("page.html").render(
        results=results,
        run=_run_in_words(results.run, folder),
        answer=report.answer(),
        concerns=report.concerns(),
        sections=sections,
        methods=report.methods(),
        checklist=checklist,
    )
    return contents


def _run_in_words(run: RunFacts, folder: str | None) -> str:
    """Which run this is. Results of format 1 have only their folder's name."""
    words = []
    if folder:
        words.append(f'Run "{folder}"')
    if run.id:
        words.append(f"run {run.id} in the sites' audit logs")
    if run.date:
        words.append(f"finished on {run.date} (UTC)")
    sentence = ", ".join(words)
    return sentence and f"{sentence[0].upper()}{sentence[1:]}."
