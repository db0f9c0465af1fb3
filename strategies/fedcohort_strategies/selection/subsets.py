"""How good a subset of features is: what the searches minimise.

    f = mean log-loss + features * ln(m) / (2 N),

which is Schwarz's criterion for one row. N is the training rows of the whole federation, and m is
the rarest class's rows times the number of classes, so N if they are balanced. Both ways to the
loss have a closed form, so a whole population of subsets is one stacked solve.
"""

from abc import ABC, abstractmethod

import numpy as np

from fedcohort_core.arrays import Array
from fedcohort_core.study.study import Study
from fedcohort_strategies.outcomes.classes.loss import normaliser
from fedcohort_strategies.regression.derivatives import parameters_of

_RIDGE = 16.0
_STACK_VALUES = 2**22


class Objective(ABC):
    """Scores subsets of the features by Schwarz's criterion, and remembers every score.

    uses: [feature, term], the features that each term needs.
    classes: [class], the federation's training rows.
    values_a_subset: about how many numbers it takes to score one subset.
    """

    def __init__(self, uses: Array, classes: Array, values_a_subset: int) -> None:
        self.features = len(uses)
        self._uses = uses
        self._values_a_subset = values_a_subset
        self.known: dict[bytes, float] = {}
        balanced_rows = classes[classes > 0].min() * np.count_nonzero(classes)
        self._feature_penalty = np.log(balanced_rows) / (2 * classes.sum())

    def __call__(self, masks: Array) -> Array:
        """The score of each subset, worked out only once. masks: [subset, feature]."""
        keys = [mask.tobytes() for mask in masks]
        position_of = {key: position for position, key in enumerate(keys)}
        unscored = [position for key, position in position_of.items() if key not in self.known]
        stack_size = max(1, _STACK_VALUES // self._values_a_subset)
        for start in range(0, len(unscored), stack_size):
            stack = unscored[start : start + stack_size]
            scores = self._loss(masks[stack]) + self._feature_penalty * masks[stack].sum(axis=1)
            self.known.update(zip((keys[position] for position in stack), scores, strict=True))
        return np.array([self.known[key] for key in keys])

    def best(self) -> Array:
        """The best subset ever scored, as a flag for each feature."""
        return np.frombuffer(min(self.known, key=self.known.__getitem__), dtype=bool)

    @abstractmethod
    def _loss(self, masks: Array) -> Array:
        """The mean log-loss of each subset."""

    def _terms_of(self, masks: Array) -> Array:
        """Whether each subset has all the features that a term needs, as [subset, term]."""
        lacks_a_feature: Array = ~masks @ self._uses
        return ~lacks_a_feature


class Quadratic(Objective):
    """The federation's loss, by its quadratic approximation about the fit with every feature.

    With b = Bw, the least rise in loss that keeps only the parameters S is
    (w'b - b_S' inverse(B_SS) b_S) / 2 (Lawless and Singhal, 1978).
    weights: w, [parameter]. curvature: B. loss: at w, over all training rows.
    """

    def __init__(
        self, study: Study, weights: Array, curvature: Array, loss: float, classes: Array
    ) -> None:
        super().__init__(study.encoding.uses, classes, curvature.size)
        self._study = study
        self._curvature = curvature
        self._rows = classes.sum()
        self._curvature_times_weights = curvature @ weights
        self._loss_at_zero = loss + weights @ self._curvature_times_weights / 2
        self._feature_penalty *= max(study.outcome.outputs - 1, 1)

    def _loss(self, masks: Array) -> Array:
        parameters, is_in_subset = _packed(parameters_of(self._study, self._terms_of(masks)))
        curvature = self._curvature[parameters[:, :, None], parameters[:, None, :]]
        curvature = np.where(
            is_in_subset[:, :, None] & is_in_subset[:, None, :],
            curvature,
            np.eye(is_in_subset.shape[1]),
        )
        right_side = self._curvature_times_weights[parameters] * is_in_subset
        subset_weights: Array = np.linalg.solve(curvature, right_side[..., None])
        fall = (right_side * subset_weights[..., 0]).sum(axis=1) / 2
        # A model needs a feature, so the empty subset is made worse than any other.
        return np.asarray((self._loss_at_zero - fall) / self._rows + ~masks.any(axis=1))


class Discriminant(Objective):
    """One site's five-fold cross-validated loss of a linear discriminant with a ridge.

    inputs: [row, term]. outcome, folds: [row].
    """

    def __init__(
        self, inputs: Array, outcome: Array, folds: Array, uses: Array, classes: Array
    ) -> None:
        _, outcome, class_rows = np.unique(outcome, return_inverse=True, return_counts=True)
        truth = np.eye(len(class_rows))[outcome]
        fold_masks = [folds == fold for fold in np.unique(folds)]
        self._held_out = [(inputs[in_fold], truth[in_fold].T) for in_fold in fold_masks]
        self._rows = len(outcome)
        means = []
        covariances = []
        log_priors = []
        for in_fold in fold_masks:
            training_inputs = inputs[~in_fold]
            training_truth = truth[~in_fold]
            training_class_rows = training_truth.sum(axis=0)
            class_means = training_inputs.T @ training_truth / np.maximum(training_class_rows, 1)
            residual = training_inputs - training_truth @ class_means.T
            scatter = residual.T @ residual + _RIDGE * np.eye(inputs.shape[1])
            means.append(class_means)
            covariances.append(scatter / len(training_inputs))
            log_priors.append(np.log(training_class_rows + 0.5))
        self._means = np.array(means)
        self._covariances = np.array(covariances)
        self._log_priors = np.array(log_priors)
        super().__init__(uses, classes, self._covariances.size + self._rows * len(class_rows))

    def _loss(self, masks: Array) -> Array:
        has_term = self._terms_of(masks)
        terms, is_in_subset = _packed(has_term)
        covariances = self._covariances[:, terms[:, :, None], terms[:, None, :]]
        covariances = np.where(
            is_in_subset[:, :, None] & is_in_subset[:, None, :], covariances, np.eye(terms.shape[1])
        )
        means = self._means[:, terms] * is_in_subset[..., None]
        packed_slopes = np.linalg.solve(covariances, means)
        intercepts = self._log_priors[:, None] - (packed_slopes * means).sum(axis=2) / 2
        slopes = np.zeros((*packed_slopes.shape[:2], has_term.shape[1], packed_slopes.shape[-1]))
        slopes[:, np.arange(len(has_term))[:, None], terms] = packed_slopes
        loss = np.zeros(len(masks))
        for (inputs, truth), slope, intercept in zip(
            self._held_out, slopes, intercepts, strict=True
        ):
            logits = slope.swapaxes(1, 2) @ inputs.T + intercept[..., None]
            loss += normaliser(logits, axis=1).sum(axis=(1, 2)) - (logits * truth).sum(axis=(1, 2))
        return loss / self._rows


def _packed(flags: Array) -> tuple[Array, Array]:
    """Each subset's flagged positions first, and which of those positions are flagged.

    There are only as many as the largest subset has, so that sparse subsets cost little.
    """
    positions = np.argsort(~flags, axis=1, kind="stable")[:, : max(flags.sum(axis=1).max(), 1)]
    return positions, np.take_along_axis(flags, positions, axis=1)


def budget(features: int) -> int:
    """How many different subsets a search may score."""
    return 100 * min(features, 200)
