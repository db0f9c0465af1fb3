"""A site's own copy of the shared model, fitted to its training rows. It stays at the site."""

from dataclasses import replace

from fedcohort_core.arrays import Array
from fedcohort_core.protocol.method import fit_alone
from fedcohort_core.protocol.stages import Stage
from fedcohort_core.site.site import Site
from fedcohort_strategies.dense.intercepts import Intercepts
from fedcohort_strategies.dense.steps import Steps, TrainingSet

# A normal prior on the shift in log-odds, with sd 0.5: a site with few events moves only part way.
_PRECISION = 4.0
_FINE_TUNING = Steps(3, None, "sgd", learning_rate=0.02, l2=0, balanced=False)


def weights(site: Site, stage: Stage, shared: Array) -> Array:
    """shared: [replicate, parameter]. Fine-tuning is followed by recalibration too."""
    study, replicates, own = site.study, range(len(shared)), shared
    if study.models[stage.model].personalise == "fine_tune":
        members = [TrainingSet(replicate) for replicate in replicates]
        own = site.learner(stage.model).train(shared, members, -1, _FINE_TUNING)
    refit = Intercepts(study, replace(stage, replicates=replicates))
    shift = fit_alone(refit, refit.initial(own, _PRECISION), site).shift
    return study.network(stage.model).shifted(own, shift)
