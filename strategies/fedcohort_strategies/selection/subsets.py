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
    """uses: [feature, term], what each term needs. classes: [class] rows in the federation."""

    def __init__(self, uses: Array, classes: Array, values_a_subset: int) -> None:
        self.features, self._uses, self._values_a_subset = len(uses), uses, values_a_subset
        self.known: dict[bytes, float] = {}
        balanced_rows = classes[classes > 0].min() * np.count_nonzero(classes)
        self._price = np.log(balanced_rows) / (2 * classes.sum())

    def __call__(self, masks: Array) -> Array:
        """masks: [subset, feature]. Returns [subset]; one that is known is not scored again."""
        keys = [mask.tobytes() for mask in masks]
        new = list({key: at for at, key in enumerate(keys) if key not in self.known}.values())
        size = max(1, _STACK_VALUES // self._values_a_subset)
        for start in range(0, len(new), size):
            chosen = new[start : start + size]
            values = self._loss(masks[chosen]) + self._price * masks[chosen].sum(axis=1)
            self.known.update(zip((keys[at] for at in chosen), values, strict=True))
        return np.array([self.known[key] for key in keys])

    def best(self) -> Array:
        """[feature]: the best subset ever scored."""
        return np.frombuffer(min(self.known, key=self.known.__getitem__), dtype=bool)

    @abstractmethod
    def _loss(self, masks: Array) -> Array:
        """[subset]: the mean log-loss."""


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
        self._study, self._curvature, self._rows = study, curvature, classes.sum()
        self._pull = curvature @ weights
        self._loss_at_zero = loss + weights @ self._pull / 2
        self._price *= max(study.outcome.outputs - 1, 1)

    def _loss(self, masks: Array) -> Array:
        parameters, kept = _packed(parameters_of(self._study, ~(~masks @ self._uses)))
        curvature = self._curvature[parameters[:, :, None], parameters[:, None, :]]
        curvature = np.where(kept[:, :, None] & kept[:, None, :], curvature, np.eye(kept.shape[1]))
        pull = self._pull[parameters] * kept
        fall = (pull * np.linalg.solve(curvature, pull[..., None])[..., 0]).sum(axis=1) / 2
        # A model needs a feature, so the empty subset is made worse than any other.
        return np.asarray((self._loss_at_zero - fall) / self._rows + ~masks.any(axis=1))


class Discriminant(Objective):
    """One site's five-fold cross-validated loss of a linear discriminant with a ridge.

    inputs: [row, term]. outcome, folds: [row].
    """

    def __init__(
        self, inputs: Array, outcome: Array, folds: Array, uses: Array, classes: Array
    ) -> None:
        _, outcome, counts = np.unique(outcome, return_inverse=True, return_counts=True)
        truth, held = np.eye(len(counts))[outcome], [folds == fold for fold in np.unique(folds)]
        self._held = [(inputs[rows], truth[rows].T) for rows in held]
        self._rows = len(outcome)
        means, spreads, priors = [], [], []
        for rows in held:
            x, y = inputs[~rows], truth[~rows]
            means.append(x.T @ y / np.maximum(y.sum(axis=0), 1))
            residual = x - y @ means[-1].T
            spreads.append((residual.T @ residual + _RIDGE * np.eye(x.shape[1])) / len(x))
            priors.append(np.log(y.sum(axis=0) + 0.5))
        self._means, self._spreads, self._priors = map(np.array, (means, spreads, priors))
        super().__init__(uses, classes, self._spreads.size + self._rows * len(counts))

    def _loss(self, masks: Array) -> Array:
        on = ~(~masks @ self._uses)
        terms, kept = _packed(on)
        spreads = self._spreads[:, terms[:, :, None], terms[:, None, :]]
        spreads = np.where(kept[:, :, None] & kept[:, None, :], spreads, np.eye(terms.shape[1]))
        means = self._means[:, terms] * kept[..., None]
        solved = np.linalg.solve(spreads, means)
        intercepts = self._priors[:, None] - (solved * means).sum(axis=2) / 2
        slopes = np.zeros((*solved.shape[:2], on.shape[1], solved.shape[-1]))
        slopes[:, np.arange(len(on))[:, None], terms] = solved
        loss = np.zeros(len(masks))
        for (x, truth), slope, intercept in zip(self._held, slopes, intercepts, strict=True):
            logits = slope.swapaxes(1, 2) @ x.T + intercept[..., None]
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
