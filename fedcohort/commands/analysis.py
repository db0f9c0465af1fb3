"""Commands for one machine: trying a study, and using what a run left."""

import logging
import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fedcohort.commands import (
    DataFile,
    Device,
    MappingFile,
    Mappings,
    RunFolder,
    SiteFiles,
    StudyFile,
    Weights,
    mappings_of,
    named_files,
    use_weights,
)
from fedcohort_core.errors import InputError

InProcess = Annotated[bool, Option("--in-process", help="One process; the same numbers.")]
AllSites = Annotated[Path | None, Option("--data", metavar="FILE", help="One table of all sites.")]
SiteColumn = Annotated[str | None, Option(metavar="COL", help="The column that names the site.")]


def init(
    data: DataFile,
    outcome: Annotated[str, Option(metavar="COL", help="The column to predict.")],
    out: Annotated[Path, Option(metavar="FILE", help="The study file to write.")],
    features: Annotated[
        list[str] | None,
        Option(metavar="COL,COL", help="Draft only these columns as features; may be repeated."),
    ] = None,
    positive: Annotated[
        list[str] | None, Option(metavar="VALUE", help="An outcome that is positive; repeat it.")
    ] = None,
    id: Annotated[
        str | None, Option("--id", metavar="COL", help="The patients' identifier.")
    ] = None,
    site_column: SiteColumn = None,
    mapping: MappingFile = None,
) -> None:
    """Draft a study from a table, copying no rare value or identifier."""
    from fedcohort import terminal
    from fedcohort.drafting.draft import draft
    from fedcohort_client.tables.mapping import read_mapping
    from fedcohort_core import files

    files.refuse_existing(out)
    study = draft(
        data,
        outcome,
        features=features,
        positive=positive,
        identifier=id,
        site_column=site_column,
        mapping=read_mapping(mapping),
    )
    files.create(out, study.text)
    terminal.show([*study.notes, f"Wrote {out}. Read it, and then try it with fedcohort simulate."])


def demo(
    out: Annotated[Path | None, Option(metavar="DIR", help="[default: runs/demo]")] = None,
    in_process: InProcess = False,
) -> None:
    """Run the bundled heart-disease study: a coordinator and four hospital processes."""
    from fedcohort import examples

    out = out or examples.unused(Path("runs", "demo"))
    simulate(examples.HEART_STUDY, out, examples.HEART_DATA, "hospital", in_process=in_process)


def example(
    name: Annotated[str, Argument(help="Such as heart-disease or covid-synthetic.")],
    out: Annotated[Path, Option(metavar="DIR", help="The folder to write it to.")],
) -> None:
    """Write an example's study file and data, to run or to edit."""
    from fedcohort import examples

    studies, data_options = examples.write(name, out)
    print(f"Wrote {out}. To run it:")
    for study in studies:
        run = out / ("run" if len(studies) == 1 else study.stem)
        options = *data_options, "--out", run
        print(" ", shlex.join(map(str, ("fedcohort", "simulate", study, *options))))


def simulate(
    study: StudyFile,
    out: RunFolder,
    data: AllSites = None,
    site_column: SiteColumn = None,
    site: SiteFiles = None,
    mapping: Mappings = None,
    in_process: InProcess = False,
    epsilons: Annotated[
        str, Option(metavar="0.5,1,4", help="Also plot a private study's accuracy at these.")
    ] = "",
    weights: Weights = None,
    device: Device = None,
) -> None:
    """Run a study's federation on this machine, with one process a site."""
    from fedcohort import simulation, terminal

    use_weights(weights)
    if bool(site) == bool(data) or (site and site_column):
        raise InputError("Give either --data FILE --site-column COL, or --site NAME=FILE.")
    try:
        budgets = [float(epsilon) for epsilon in epsilons.split(",") if epsilon.strip()]
    except ValueError:
        raise InputError(f'--epsilons "{epsilons}" must be numbers, such as 0.5,1,4.') from None
    terminal.show_messages(logging.WARNING)
    with terminal.progress_bars() as progress:
        simulation.simulate(
            study,
            data or named_files("--site", site or []),
            site_column=site_column,
            out=out,
            mappings=mappings_of(mapping),
            in_process=in_process,
            epsilons=budgets,
            device=device,
            progress=progress,
        )
    terminal.show_results(out)


def report(folder: Annotated[Path, Argument(metavar="DIR", help="A finished run.")]) -> None:
    """Rebuild a run's report from its results, with no patient data."""
    from fedcohort_server import run_folder

    study, results = run_folder.read(folder)
    run_folder.write_report(folder, study, results)
    print(f"Report: {folder / run_folder.REPORT}")


def download(
    name: Annotated[str, Argument(help="resnet18")],
    out: Annotated[Path | None, Option(metavar="DIR", help="[default: the user's cache]")] = None,
) -> None:
    """Fetch an encoder's pretrained weights, so that a client never has to."""
    from fedcohort_strategies.designs.vertical import weights

    if name != "resnet18":
        raise InputError(f'There is no encoder "{name}" to download. There is resnet18.')
    folder = out or weights.folder()
    weights.download(folder)
    print(f"The weights of {weights.REPOSITORY} (Apache-2.0) are in {folder}.")
