"""Which design a study file calls for."""

from collections.abc import Mapping
from typing import Any

from fedcohort_core.study.study import Study
from fedcohort_strategies.designs.external.design import ExternalDesign
from fedcohort_strategies.designs.horizontal.design import HorizontalDesign
from fedcohort_strategies.designs.private.design import PrivateDesign
from fedcohort_strategies.designs.vertical.design import VerticalDesign


def design_of(table: Mapping[str, Any]) -> type[Study]:
    """The kind of study that a study file's tables describe."""
    if "parties" in table:
        return VerticalDesign
    models = table.get("models")
    if isinstance(models, Mapping) and any(
        isinstance(model, Mapping) and model.get("saved") for model in models.values()
    ):
        return ExternalDesign
    return HorizontalDesign if table.get("privacy") is None else PrivateDesign
