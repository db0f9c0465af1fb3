"""A site's own copy of the shared model, fitted to its training rows. It stays at the site."""

from fedcohort_core.arrays import Array
from fedcohort_core.protocol.method import run_alone
from fedcohort_core.site.site import Site
from fedcohort_strategies.dense.intercepts import Intercepts
from fedcohort_strategies.dense.settings import training_of
from fedcohort_strategies.dense.steps import Steps, TrainingSet

# A normal prior on the shift in log-odds, with sd 0.5: a site with few events moves only part way.
_PRECISION = 4.0
_FINE_TUNING = Steps(3, None, "sgd", learning_rate=0.02, l2=0, balanced=False)


def weights(site: Site, model: str, shared: Array) -> Array:
    """The site's copy of the shared weights, [replicate, parameter]: recalibrated, or fine-tuned.

    Fine-tuning is followed by recalibration too.
    """
    settings = training_of(site.study, model)
    replicates = range(len(shared))
    adapted = shared
    if settings.personalise == "fine_tune":
        members = [TrainingSet(replicate) for replicate in replicates]
        adapted = settings.learner(site, model).train(shared, members, -1, _FINE_TUNING)
    recalibration = Intercepts(site.study, model, replicates)
    shifts = run_alone(recalibration, recalibration.initial(adapted, _PRECISION), site)
    return recalibration.shifted(shifts)
