"""Validating a saved model at other sites, with no training: every row is a test row."""

import json
import os
from pathlib import Path

import tomli_w

from fedcohort_core.errors import InputError
from fedcohort_core.saved.saved_model import SavedModel
from fedcohort_core.study.study import Study
from fedcohort_strategies.designs.external.design import VALIDATION_KEYS, ExternalDesign
from fedcohort_strategies.studies import load_saved_model


def study_text(folder: Path, beside: Path) -> str:
    """Write the text of the study that validates the model in `folder`, for each site to hold.

    beside: where it will be saved. Its path to the model is relative, since the sites read it too.
    """
    saved = load_saved_model(folder)
    study = saved.study.without_privacy()
    table = json.loads(study.canonical)
    model = {"type": saved.family.type, **saved.family.architecture()}
    model["saved"] = os.path.relpath(folder.resolve(), beside.resolve())
    validation = {
        key: value for key, value in table.get("validation", {}).items() if key in VALIDATION_KEYS
    }
    table |= {
        "name": f"External validation of {saved.name} ({study.name})"[:200],
        "models": {saved.name: model},
        "validation": validation,
        "report": {},
    }
    return tomli_w.dumps({key: value for key, value in table.items() if value != {}})


def saved_model(study: Study, beside: Path) -> SavedModel | None:
    """Load the model that the study validates, if it does. beside: the study file's folder."""
    if not isinstance(study, ExternalDesign):
        return None
    ((name, model),) = study.models.items()
    saved = load_saved_model(beside / (model.saved or ""))
    if _meaning(study, name) != _meaning(saved.study, saved.name):
        raise InputError(
            f"The model in {model.saved} has other features, preprocessing, layers or classes than "
            "this study. `fedcohort validate` writes a study that fits it."
        )
    return saved


def _meaning(study: Study, model: str) -> object:
    """All that decides what the weights mean."""
    family = study.models[model]
    inputs = study.encoding.terms, study.encoding.curves, study.preprocessing
    return inputs, family.type, family.architecture(), list(study.outcome.groups)
