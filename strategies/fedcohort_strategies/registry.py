"""Every kind of outcome and every model family that a study can name, by its `type`.

A hospital can read here all that a study may run. To add one, write its folder and list it here.
"""

from fedcohort_core.study.model import Model
from fedcohort_core.study.outcome import Outcome
from fedcohort_strategies.models.logistic.model import Logistic
from fedcohort_strategies.models.mlp.model import Mlp
from fedcohort_strategies.outcomes.classes.outcome import Classes

OUTCOMES: dict[str, type[Outcome]] = {
    "classes": Classes,
}

MODELS: dict[str, type[Model]] = {
    "logistic": Logistic,
    "mlp": Mlp,
}
