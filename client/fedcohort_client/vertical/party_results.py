"""What a vertical run leaves a party: its shares, its PCA plot, and the holder's exact results."""

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from fedcohort_client.hospital import log
from fedcohort_client.table_output import risk_table, write_table
from fedcohort_client.vertical import biplot
from fedcohort_core import files
from fedcohort_core.results.results import StewardResults
from fedcohort_strategies.designs.vertical import parts
from fedcohort_strategies.designs.vertical.assessment import Tested
from fedcohort_strategies.designs.vertical.party import Party
from fedcohort_strategies.outcomes.classes import metrics
from fedcohort_strategies.outcomes.classes.metrics import BY_CLASS, METRICS

RISKS = "risks.csv"


def write(party: Party, folder: Path) -> None:
    """Write a party's shares and results or, after a prediction, the holder's risks."""
    study = party.study
    is_holder = party.name == study.holder
    if study.predicts:
        if is_holder:
            identifiers = pa.array(party.rows.identifiers, pa.string())
            risks = party.memory["risks"]["risks"]
            write_table(folder / RISKS, risk_table(study, identifiers, risks))
            log.info("The risks are in %s.", folder / RISKS)
        return
    for name in study.models:
        parts.share(party, name).save(folder / "models" / name)
    if svg := biplot.of_party(party):
        files.write(folder / "pca.svg", svg)
    results = {
        "format": StewardResults.FORMAT,
        "study": study.name,
        "site": party.name,
        "rows": int(np.sum(party.memory["common"]["key"] >= 0)),
        "models": {name: _model(party, name) for name in study.models if is_holder},
    }
    files.write_json(folder / "results.json", results)
    log.info("The study has ended. This party's results and its shares are in %s.", folder)


def _model(party: Party, name: str) -> dict[str, Any]:
    """Work out a model's exact results, which only the holder can."""
    arms = {arm: Tested(party, name, arm, party.rows.outcome) for arm in ("federated", "local")}
    by_class = zip(party.study.outcome.groups, arms["federated"].by_class(exact=True), strict=True)
    return {
        "metrics": {
            arm: metrics.estimates(METRICS, tested.summary(METRICS, tested.tallies))
            for arm, tested in arms.items()
        },
        "confusion": arms["federated"].confusion[0].tolist(),
        "classes": {group: metrics.estimates(BY_CLASS, summary) for group, summary in by_class},
    }
