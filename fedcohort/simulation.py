"""A whole federation on this machine, by the path that a deployment takes."""

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import tomli_w

from fedcohort.simulating.workers import Launcher
from fedcohort_core import devices
from fedcohort_core.errors import InputError
from fedcohort_core.protocol.secure_sum import MAX_SITES
from fedcohort_core.settings import plain, read_text
from fedcohort_core.site.rows import Rows
from fedcohort_core.study.study import Study
from fedcohort_strategies.designs.vertical.study import VerticalStudy
from fedcohort_strategies.studies import study_from_table, study_from_toml

if TYPE_CHECKING:
    import pandas as pd

    from fedcohort.classifier import Classifier
    from fedcohort_client.tables.mapping import Given
    from fedcohort_server.driver import Progress

type FilePath = str | os.PathLike[str]


@dataclass(frozen=True)
class Run:
    """What a simulation gives back: its results and its models.

    results: the content of results.json. folder: where the run was written, if anywhere.
    """

    results: dict[str, Any]
    models: Mapping[str, Classifier]
    folder: Path | None


def simulate(
    study: FilePath | Mapping[str, Any],
    data: Mapping[str, pd.DataFrame | FilePath] | pd.DataFrame | FilePath,
    *,
    site_column: str | None = None,
    out: FilePath | None = None,
    mappings: Mapping[str, Given] | FilePath | None = None,
    in_process: bool = False,
    epsilons: Sequence[float] = (),
    device: str | None = None,
    progress: Progress | None = None,
) -> Run:
    """Run a study with one process a site, or all in this one, which gives the same numbers.

    study: a study file, or its content as a dictionary.
    data: each site's data frame or CSV file by the site's name; or one table and `site_column`.
        In a vertical study the sites are the parties, and one table may have the columns of both.
    out: the folder for the report, the results and the models. Without it nothing is written.
    mappings: each site's mapping, as a file or a dictionary, by its name; or one file for all.
    epsilons: for a private study, other budgets whose accuracy the report should show.
    device: "cuda" to train networks on a GPU.
    """
    parsed, text = _study(study)
    preloads = ["fedcohort.simulating.simulated_sites", *parsed.heavy_modules]
    with ExitStack() as stack:
        stack.enter_context(devices.using(device))
        launcher = None if in_process else stack.enter_context(Launcher(preloads))
        # Imported only now, so that it overlaps with the launcher's own imports.
        from fedcohort.prediction import Model
        from fedcohort.simulating import federation, tradeoff
        from fedcohort_server import external, run_folder

        study_folder = Path() if isinstance(study, Mapping) else Path(study).parent
        saved = external.saved_model(parsed, study_folder)
        folder = None if out is None else Path(out)
        if folder:
            run_folder.refuse_if_finished(folder)
            run_folder.refuse_foreign_study(folder, text)
        if isinstance(parsed, VerticalStudy):
            if site_column or epsilons:
                raise InputError("A vertical study takes no site column and no epsilons.")
            return _vertical(parsed, text, data, mappings, folder, launcher, progress)
        sites = _sites(parsed, data, site_column, mappings)
        if folder:
            stack.enter_context(run_folder.claimed(folder))
        tradeoff_points = None
        if epsilons:
            rerun = partial(federation.run, study_text=text, sites=sites, progress=progress)
            tradeoff_points = tradeoff.measure(parsed.at_epsilons(epsilons), sites, rerun)
        findings = federation.run(
            parsed, text, sites, folder, launcher, progress, tradeoff_points, saved=saved
        )
    models = {name: Model(model) for name, model in findings.models(parsed).items()}
    return Run(findings.results.to_json(), models, folder)


def _vertical(
    study: VerticalStudy,
    text: str,
    data: Any,
    mappings: Any,
    folder: Path | None,
    launcher: Launcher | None,
    progress: Progress | None,
) -> Run:
    """Simulate a vertical study, and gather both parties' shares into joint models."""
    from fedcohort.joint_model import JointModel
    from fedcohort.simulating import federation, vertical_simulation
    from fedcohort.simulating.site_data import read_parties
    from fedcohort_server import run_folder

    study.require_weights(study.partner)
    parties = read_parties(study, data, mappings)
    with (
        TemporaryDirectory() as temporary,
        run_folder.claimed(out := folder or Path(temporary, "run")),
    ):
        homes = Path(temporary, "homes")
        findings = federation.run(study, text, parties, None, launcher, progress, homes=homes)
        vertical_simulation.gather(study, homes, out)
        if folder:
            run_folder.publish(folder, study, text, findings)
        models = {
            name: JointModel(JointModel.shares_in(out / run_folder.MODELS / name))
            for name in study.models
        }
        return Run(findings.results.to_json(), models, folder)


def _study(study: FilePath | Mapping[str, Any]) -> tuple[Study, str]:
    """Read a study from a file or a dictionary. Returns it with its text as TOML."""
    if isinstance(study, Mapping):
        table = plain(study)
        return study_from_table(table, "The study"), tomli_w.dumps(table)
    text = read_text(Path(study))
    return study_from_toml(text, str(study)), text


def _sites(study: Study, data: Any, site_column: str | None, mappings: Any) -> dict[str, Rows]:
    """Read each site's rows, from one table of all sites or from a table for each."""
    from fedcohort.simulating.site_data import read_each
    from fedcohort_client.sources import read_sites
    from fedcohort_client.tables import as_source
    from fedcohort_client.tables.mapping import read_mapping

    if isinstance(data, Mapping) == (site_column is not None):
        raise InputError("Give either one table and its site column, or a table for each site.")
    if site_column is not None:
        if isinstance(mappings, Mapping):
            raise InputError("One table of all sites takes one mapping file, and none by site.")
        return read_sites(study, as_source(data), site_column, read_mapping(mappings))
    distinct_names = {str(name).casefold() for name in data}
    if len(distinct_names) != len(data) or not 0 < len(data) <= MAX_SITES:
        raise InputError(f"Give 1 to {MAX_SITES:,} sites, each with a name of its own.")
    sites = read_each(study, data, mappings)
    site_by_digest: dict[str, str] = {}
    for name, rows in sites.items():
        if not len(rows):
            continue
        if rows.digest in site_by_digest:
            raise InputError(
                f"The sites {site_by_digest[rows.digest]} and {name} have the same rows."
            )
        site_by_digest[rows.digest] = name
    return sites
