"""The method that carries out a stage."""

from collections.abc import Callable
from typing import Any

from fedcohort_core.protocol.method import Method
from fedcohort_core.protocol.stages import Kind, Stage
from fedcohort_core.study.study import Study
from fedcohort_strategies.dense.intercepts import Intercepts
from fedcohort_strategies.designs.private.census import PrivateCensus, PrivateTable
from fedcohort_strategies.designs.private.centring import Centring
from fedcohort_strategies.designs.private.evaluate import PrivateEvaluate
from fedcohort_strategies.outcomes.classes.evaluate import Evaluate
from fedcohort_strategies.outcomes.classes.gain import Gain
from fedcohort_strategies.outcomes.classes.learning import LearningCurves
from fedcohort_strategies.prepare.census import Census
from fedcohort_strategies.prepare.coverage import Cover
from fedcohort_strategies.prepare.oddities import SiteOutlierCheck
from fedcohort_strategies.prepare.quantiles import Quantiles
from fedcohort_strategies.prepare.standardise import Standardise
from fedcohort_strategies.prepare.table_one import TableOne
from fedcohort_strategies.regression.l1_path import L1Path
from fedcohort_strategies.selection.screening import Screening
from fedcohort_strategies.selection.selection import Selection
from fedcohort_strategies.training import trainer

_METHODS: dict[Kind, Callable[[Study, Stage], Method[Any]]] = {
    "census": Census,
    "coverage": Cover,
    "table_quantiles": Quantiles,
    "table": TableOne,
    "oddities": SiteOutlierCheck,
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
