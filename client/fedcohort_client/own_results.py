"""What a run leaves the steward: the shared models, and this site's results with none withheld."""

from pathlib import Path
from typing import Any

import numpy as np

from fedcohort_client.hospital import Hospital, log
from fedcohort_core import files
from fedcohort_core.arrays import Array
from fedcohort_core.protocol import stages
from fedcohort_core.protocol.stages import Stage
from fedcohort_core.saved.saved_model import SavedModel
from fedcohort_core.site.site import Site
from fedcohort_core.study.validation import Split, Validation
from fedcohort_strategies.designs.vertical.study import VerticalStudy
from fedcohort_strategies.outcomes.classes import metrics
from fedcohort_strategies.outcomes.classes.gain import Gain
from fedcohort_strategies.outcomes.classes.metrics import GAINS, METRICS
from fedcohort_strategies.outcomes.classes.scores import TestRows, saved_weights, score
from fedcohort_strategies.prepare import oddities

FORMAT = 1


def write(hospital: Hospital, run: str) -> None:
    if hospital.folder is None:
        return
    folder = hospital.folder / "results" / run
    folder.mkdir(parents=True, exist_ok=True)
    if isinstance(hospital.study, VerticalStudy):
        # Imported here because it needs the extra "vertical".
        from fedcohort_client.vertical import party_results

        party_results.write(hospital.party, folder)
        return
    study, site = hospital.study, hospital.site
    models = {name: _model(site, name, folder / "models") for name in study.models}
    results = {"format": FORMAT, "study": study.name, "site": hospital.kit.name, "models": models}
    odd = [] if study.privacy else oddities.at_this_site(site)
    files.write_json(folder / "results.json", results | {"rows": len(site.rows), "oddities": odd})
    log.info("The study has ended. This site's results and the models are in %s.", folder)


def _model(site: Site, name: str, folder: Path) -> dict[str, Any]:
    study, arms = site.study, {}
    for stage in stages.evaluation(study, name):
        arms[stage.arm] = found = metrics.estimates(METRICS, TestRows(site, stage).summary())
        area = f"{found['auroc']['mean']:.3f}" if found["auroc"] else "undefined"
        log.info("AUROC at this site of %s (%s): %s.", name, stage.arm, area)
        if stage.arm in ("federated", "personalised"):
            model = SavedModel.of(study, name, saved_weights(site, stage), site.scaling)
            model.save(folder / (name if stage.arm == "federated" else f"{name}.personalised"))
    if study.privacy and "local" in study.validation.compare:
        arms["local"] = metrics.estimates(METRICS, _alone_without_noise(site, name))
    gains = {
        stage.result: metrics.estimates(GAINS, Gain(study, stage).own(site))
        for stage in stages.gains(study, name)
    }
    return {"metrics": arms, **gains}


def _alone_without_noise(site: Site, name: str) -> Array:
    """A private study's local arm, on the same split. It is never sent, so it needs no noise."""
    given = Validation(
        split=Split(column="given", test=[1]), threshold=site.study.validation.threshold
    )
    study = site.study.without_privacy().model_copy(update={"validation": given})
    alone = Site(study, site.rows, site.secret, roles=site.roles)
    stage = Stage("evaluation", study.tested, name, "local")
    score(alone, stage, 0, np.empty(0))
    alone.scaling = alone.alone.scaling
    return TestRows(alone, stage).summary()
