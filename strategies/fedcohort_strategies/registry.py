"""Every kind of outcome and every model family that a study can name, by its `type`.

A hospital can read here all that a study may run. To add one, write its module and its line here.
"""

from pkgutil import resolve_name
from typing import Any

from fedcohort_core.study.model import Model
from fedcohort_core.study.outcome import Outcome


def _class_at(place: str) -> Any:
    """The class that "module:Class" names, within this package."""
    return resolve_name(f"{__package__}.{place}")


OUTCOMES: dict[str, type[Outcome]] = {
    "classes": _class_at("outcomes.classes.outcome:Classes"),
}

MODELS: dict[str, type[Model]] = {
    "logistic": _class_at("models.logistic.model:Logistic"),
    "mlp": _class_at("models.mlp.model:Mlp"),
}
