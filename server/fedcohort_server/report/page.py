"""report.html, with each of its tables as CSV and each of its figures as SVG."""

from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from fedcohort_core.study.study import Study
from fedcohort_server.report import (
    captions,
    coefficients,
    figures,
    methods,
    reading,
    table_one,
    tables,
    tripod,
)
from fedcohort_server.report.tables import Table
from fedcohort_strategies.designs.vertical import report
from fedcohort_strategies.designs.vertical.study import VerticalStudy
from fedcohort_strategies.prepare import totals


def render(study: Study, results: dict[str, Any], folder: str | None = None) -> dict[str, str]:
    """Each file's content by its path in the run's folder, whose name is `folder`."""
    if "totals" not in results and not isinstance(study, VerticalStudy):
        results = results | {"totals": totals.totals(study, results)}
    files: dict[str, str] = {}

    def table(name: str, made: Table | None) -> Table | None:
        if made:
            files[f"tables/{name}.csv"] = made.csv()
        return made

    def figure(name: str, svg: str | None) -> str | None:
        if svg:
            files[f"figures/{name}.svg"] = svg
        return svg and svg[svg.index("<svg") :]

    environment = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    files["report.html"] = environment.get_template("page.html").render(
        study=study,
        results=results,
        table=table,
        figure=figure,
        tables=tables,
        table_one=table_one,
        figures=figures,
        captions=captions,
        coefficients=coefficients,
        folder=folder,
        **_words(study, results),
    )
    return files


def _words(study: Study, results: dict[str, Any]) -> dict[str, Any]:
    if isinstance(study, VerticalStudy):
        statements = report.statements(study, results)
        return {
            "body": "vertical.html",
            "vertical": report,
            "answer": report.answer(study, results),
            "concerns": report.concerns(study, results),
            "methods": [" ".join(statements.values())],
            "checklist": tripod.checklist(study, results, statements),
        }
    return {
        "body": "horizontal.html",
        "answer": reading.answer(study, results),
        "concerns": reading.concerns(study, results),
        "methods": methods.paragraphs(study, results),
        "checklist": tripod.checklist(study, results, tripod.horizontal(study, results)),
    }
