"""Training on one site's rows and nothing else, by the methods that a federation uses."""

from fedcohort_core.arrays import Array
from fedcohort_core.protocol.history import History
from fedcohort_core.protocol.method import run_alone
from fedcohort_core.site.site import Site
from fedcohort_strategies.prepare.quantiles import Quantiles
from fedcohort_strategies.prepare.standardise import Standardise


def train_alone(site: Site, model: str, min_cell: int) -> Array:
    """Train a model for the local or the pooled arm. Returns [replicate, parameter]."""
    study = site.study
    history = History(min_cell)
    methods = list(study.models[model].fitting(study, model))
    try:
        history.scaling = site.scaling
    except KeyError:
        methods = [Quantiles(study), Standardise(study), *methods]
    for method in methods:
        final_state = run_alone(method, method.start(history), site)
        method.conclude(final_state, history)
    return history.parameters(model)
