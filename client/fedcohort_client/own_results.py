"""What a run leaves the steward: the shared models, and this site's results with none withheld."""

from fedcohort_client.hospital import Hospital, log
from fedcohort_core import files
from fedcohort_core.results.results import StewardResults
from fedcohort_strategies.designs.vertical.study import VerticalStudy


def write(hospital: Hospital, run: str) -> None:
    """Write the site's results and models to results/RUN, if the hospital has a folder."""
    if hospital.folder is None:
        return
    folder = hospital.folder / "results" / run
    folder.mkdir(parents=True, exist_ok=True)
    if isinstance(hospital.study, VerticalStudy):
        # Imported here because it needs the extra "vertical".
        from fedcohort_client.vertical import party_results

        party_results.write(hospital.party, folder)
        return
    site = hospital.site
    steward_results = StewardResults()
    for method in hospital.study.methods():
        method.keep_at_site(site, steward_results)
    for message in steward_results.messages:
        log.info("%s", message)
    for name, model in steward_results.saved.items():
        model.save(folder / "models" / name)
    heading = {
        "format": StewardResults.FORMAT,
        "study": hospital.study.name,
        "site": hospital.kit.name,
    }
    results = {
        "models": steward_results.models,
        "rows": len(site.rows),
        "oddities": steward_results.oddities,
    }
    files.write_json(folder / "results.json", heading | results)
    log.info("The study has ended. This site's results and the models are in %s.", folder)
