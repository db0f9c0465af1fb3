"""Commands that use a saved model."""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fedcohort.commands import Mappings, RunFolder, SiteFiles, mappings_of, named_files
from fedcohort.commands.analysis import AllSites, InProcess, SiteColumn, simulate
from fedcohort_core.errors import InputError

ModelFolder = Annotated[Path, Argument(metavar="MODEL", help="A run's models/NAME folder.")]


def predict(
    model: ModelFolder,
    out: Annotated[
        Path,
        Option(metavar="FILE", help="The .csv, .tsv, .csv.gz, .parquet or .xlsx file to write."),
    ],
    data: Annotated[Path | None, Argument(metavar="DATA", help="The patients' table.")] = None,
    site: SiteFiles = None,
    mapping: Mappings = None,
) -> None:
    """Write each row's risk. A vertical model takes each party's table by --site."""
    from fedcohort.prediction import load_model

    if bool(site) == bool(data):
        raise InputError(
            "Give either DATA or, for a vertical model, --site NAME=FILE for each party."
        )
    classifier = load_model(model, mappings_of(mapping))
    rows = classifier.write_predictions(data or named_files("--site", site or []), out)
    print(f"Wrote {rows:,} predictions to {out}.")


def export(
    model: ModelFolder, out: Annotated[Path, Option(metavar="FILE", help="The ONNX file to write.")]
) -> None:
    """Write a model as ONNX, with its preprocessing inside."""
    from fedcohort.prediction import load_model

    load_model(model).to_onnx(out)
    print(f"Wrote {out}.")


def validate(
    model: ModelFolder,
    out: RunFolder,
    data: AllSites = None,
    site_column: SiteColumn = None,
    site: SiteFiles = None,
    mapping: Mappings = None,
    in_process: InProcess = False,
) -> None:
    """Test a saved model at other sites. With no data, write the study for a deployment."""
    from fedcohort_core import files
    from fedcohort_server import external, run_folder

    text = external.study_text(model, out)
    study = out / run_folder.STUDY
    run_folder.refuse_if_finished(out)
    run_folder.refuse_foreign_study(out, text)
    if not study.exists():
        files.create(study, text)
    if data or site:
        simulate(study, out, data, site_column, site, mapping, in_process)
    else:
        command = shlex.join(map(str, ("fedcohort", "server", study, "--out", out, "--kit")))
        print(f"Wrote {study}. Give it to each steward, and run: {command} KITS/coordinator")
