"""When a logistic model that takes steps has reached its fit.

Its loss has one minimum, which is the aim, so it needs no held-out rows. Batches keep the weights
jittering about that minimum. So they are averaged over windows of rounds (Polyak and Juditsky,
1992), and training ends when two windows in a row agree to a small part of a standard error.
"""

import numpy as np

from fedcohort_core.arrays import Array
from fedcohort_core.study.encoding import Scaling
from fedcohort_core.study.study import Study

WINDOW = 20
# Training ends when no weight drifts by this many standard errors from one window to the next.
SETTLED = 0.05


def outcome_variance(classes: Array) -> Array:
    """The largest p (1 - p) of any class, where p is its share of the rows.

    classes: [..., class] rows. Returns [...].
    """
    shares = (classes + 0.5) / (classes + 0.5).sum(axis=-1, keepdims=True)
    return np.asarray((shares * (1 - shares)).max(axis=-1))


def precision(study: Study, scaling: Scaling, replicates: range) -> Array:
    """About one over each weight's standard error, were it alone, as [replicate, parameter]."""
    mean = scaling.mean[replicates]
    classes = scaling.classes[replicates]
    term_variance: Array = np.where(study.encoding.is_number, 1, mean * (1 - mean))
    variance: Array = np.pad(term_variance, ((0, 0), (0, 1)), constant_values=1)
    information: Array = scaling.rows[replicates] * outcome_variance(classes)
    one_class_precision: Array = np.sqrt(variance * information[:, None])
    return np.tile(one_class_precision, study.outcome.outputs)


def first_intercepts(study: Study, classes: Array) -> Array:
    """The intercepts that give every patient each class's share, as [replicate, output]."""
    logits = np.log(classes + 0.5)
    if study.outcome.outputs == 1:
        return np.asarray(logits[:, 1:] - logits[:, :1])
    return np.asarray(logits - logits.mean(axis=1, keepdims=True))
