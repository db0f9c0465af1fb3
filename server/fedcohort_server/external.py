"""Validating a saved model at other sites, with no training: every row is a test row."""

import json
import os
from pathlib import Path

import tomli_w

from fedcohort_core.errors import InputError
from fedcohort_core.saved.saved_model import SavedModel
from fedcohort_core.study.study import Study

_KEPT = "subgroups", "threshold"


def study_text(folder: Path, beside: Path) -> str:
    """The study that validates the model in `folder`, for each site to hold.

    beside: where it will be saved. Its path to the model is relative, since the sites read it too.
    """
    saved = SavedModel.load(folder)
    study = saved.study.without_privacy() if saved.study.privacy else saved.study
    table = json.loads(study.canonical)
    model: dict[str, object] = {"type": study.models[saved.name].type}
    if study.models[saved.name].hidden:
        model["hidden"] = study.models[saved.name].widths
    validation = {k: v for k, v in table.get("validation", {}).items() if k in _KEPT}
    table |= {
        "name": f"External validation of {saved.name} ({study.name})"[:200],
        "models": {
            saved.name: model | {"saved": os.path.relpath(folder.resolve(), beside.resolve())}
        },
        "validation": validation,
        "report": {},
    }
    return tomli_w.dumps({key: own for key, own in table.items() if own != {}})


def saved_model(study: Study, beside: Path) -> SavedModel | None:
    """The model that the study validates, if it does. beside: the study file's folder."""
    if not study.external:
        return None
    ((name, model),) = study.models.items()
    saved = SavedModel.load(beside / (model.saved or ""))
    if _meaning(study, name) != _meaning(saved.study, saved.name):
        raise InputError(
            f"The model in {model.saved} has other features, preprocessing, layers or classes than "
            "this study. `fedcohort validate` writes a study that fits it."
        )
    return saved


def _meaning(study: Study, model: str) -> object:
    """All that decides what the weights mean."""
    encoding, classes = study.encoding, list(study.outcome.groups)
    return encoding.terms, encoding.curves, study.preprocessing, study.network(model), classes
