"""Scoring a site's test rows under each arm's models, for any kind of outcome.

The scores stay in the site's memory, where an outcome's methods read them.
"""

from dataclasses import replace

import numpy as np

from fedcohort_core.arrays import Array, Arrays, Shapes
from fedcohort_core.protocol.request import Request
from fedcohort_core.protocol.stages import Stage, count_in_a_message, in_chunks
from fedcohort_core.results.results import StewardResults
from fedcohort_core.site.site import Site
from fedcohort_core.site.splits import TEST
from fedcohort_core.study.study import Study
from fedcohort_strategies.prepare.alone import train_alone


class Score(Request):
    """Asks the site to score its test rows under these models, and to keep the scores.

    weights: [replicate, parameter], of chunk number `round`; empty if the site has them.
    """

    sends = "an empty receipt for the models to test"
    weights: np.ndarray

    @classmethod
    def reply_shape(cls, study: Study, stage: Stage) -> Shapes:
        return {}


def sent_chunks(study: Study, stage: Stage) -> list[range]:
    """The chunks in which an arm's weights go to the sites; none if a site has or makes them."""
    replicates = {"federated": study.replicates, "pooled": study.tested.stop}.get(stage.arm, 0)
    size = count_in_a_message(study.models[stage.model].count_parameters(study))
    return in_chunks(range(replicates), size)


def count_score_requests(study: Study, stage: Stage) -> int:
    """How many `Score` requests an arm takes. One with no weights to send still takes one."""
    return len(sent_chunks(study, stage)) or 1


def score_request(study: Study, stage: Stage, chunk: int, weights: Array) -> Score:
    """The request for that chunk of the arm's weights, [replicate, parameter]."""
    replicates = (sent_chunks(study, stage) or [range(0)])[chunk]
    return Score(stage=stage.name, round=chunk, weights=weights[replicates.start : replicates.stop])


def score(site: Site, stage: Stage, chunk: int, weights: Array) -> None:
    """Keep the scores of the test rows, under the weights sent or those that the site makes."""
    if stage.arm == "left_out":
        return
    study = site.study
    model = study.models[stage.model]
    trained_at = site.alone if stage.arm == "local" else site
    if stage.arm == "local":
        weights = train_alone(trained_at, stage.model, min_cell=1)
    elif stage.arm == "personalised":
        weights = model.personalised(site, stage.model, _shared_weights(site, stage))
    to_remember = {"saved": weights[0]}
    if stage.arm == "federated" and model.is_personalised:
        to_remember["weights"] = weights
    replicates = (sent_chunks(study, stage) or [range(study.tested.stop)])[chunk]
    for replicate, parameters in zip(replicates, weights, strict=True):
        rows = site.roles[replicate] == TEST
        if replicate == 0 and stage.arm != "local":
            # The results are those of the model as it is saved, with its rounded means.
            saved = study.saved_model(stage.model, parameters, site.scaling)
            to_remember["0"] = saved.scores(site.rows.values[rows])
        else:
            inputs = trained_at.inputs(replicate, rows)
            to_remember[str(replicate)] = model.scores(study, parameters.astype(float), inputs)
    site.memory[_key(stage, chunk)] = to_remember


def kept_scores(site: Site, stage: Stage, replicates: list[int]) -> list[Array]:
    """Each of those replicates' scores of its test rows, [row, output], under the stage's arm."""
    if stage.arm == "left_out":
        stage = replace(stage, arm="federated")
    by_replicate = {key: scores for chunk in _chunks(site, stage) for key, scores in chunk.items()}
    return [by_replicate[str(replicate)] for replicate in replicates]


def keep_model_at_site(site: Site, stage: Stage, results: StewardResults) -> None:
    """Leave the steward the arm's saved model, if it is the shared one or the site's own copy."""
    folders = {"federated": stage.model, "personalised": f"{stage.model}.personalised"}
    if stage.arm in folders:
        weights = site.memory[_key(stage, 0)]["saved"]
        results.saved[folders[stage.arm]] = site.study.saved_model(
            stage.model, weights, site.scaling
        )


def _shared_weights(site: Site, stage: Stage) -> Array:
    chunks = _chunks(site, replace(stage, arm="federated"))
    return np.concatenate([chunk["weights"] for chunk in chunks])[: site.study.tested.stop]


def _chunks(site: Site, stage: Stage) -> list[Arrays]:
    chunks = range(count_score_requests(site.study, stage))
    return [site.memory[_key(stage, chunk)] for chunk in chunks]


def _key(stage: Stage, chunk: int) -> str:
    return f"scores.{stage.model}.{stage.arm}.{chunk}"
