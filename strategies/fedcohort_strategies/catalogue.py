"""The method that carries out a stage."""

from collections.abc import Callable
from typing import Any

from fedcohort_core.stages import Kind, Stage
from fedcohort_core.study import Study
from fedcohort_strategies.census import Census
from fedcohort_strategies.coverage import Cover
from fedcohort_strategies.evaluate import Evaluate
from fedcohort_strategies.gain import Gain
from fedcohort_strategies.intercepts import Intercepts
from fedcohort_strategies.l1_path import L1Path
from fedcohort_strategies.learning import LearningCurves
from fedcohort_strategies.method import Method
from fedcohort_strategies.oddities import Oddities
from fedcohort_strategies.private.census import PrivateCensus, PrivateTable
from fedcohort_strategies.private.centring import Centring
from fedcohort_strategies.private.evaluate import PrivateEvaluate
from fedcohort_strategies.quantiles import Quantiles
from fedcohort_strategies.screening import Screening
from fedcohort_strategies.selection import Selection
from fedcohort_strategies.standardise import Standardise
from fedcohort_strategies.table_one import TableOne
from fedcohort_strategies.training import trainer

_METHODS: dict[Kind, Callable[[Study, Stage], Method[Any]]] = {
    "census": Census,
    "coverage": Cover,
    "table_quantiles": Quantiles,
    "table": TableOne,
    "oddities": Oddities,
    "private_census": PrivateCensus,
    "private_table": PrivateTable,
    "private_centring": Centring,
    "private_evaluation": PrivateEvaluate,
    "quantiles": Quantiles,
    "scaling": Standardise,
    "screening": Screening,
    "selection": Selection,
    "tuning": L1Path,
    "training": trainer,
    "intercepts": Intercepts,
    "evaluation": Evaluate,
    "subgroup": Evaluate,
    "gain": Gain,
    "learning": LearningCurves,
}


def method_for(study: Study, stage: Stage) -> Method[Any]:
    return _METHODS[stage.kind](study, stage)
