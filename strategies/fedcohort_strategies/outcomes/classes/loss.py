"""From logits to risks, and the log-loss: the likelihood of logistic and multinomial regression."""

import numpy as np

from fedcohort_core.arrays import Array
from fedcohort_core.study.outcome import NullFit


def normaliser(logits: Array, axis: int = -1) -> Array:
    """The log of the sum of exp(logit) over classes. A single logit is set against a zero."""
    if logits.shape[axis] == 1:
        return np.asarray(np.maximum(logits, 0) + np.log1p(np.exp(-np.abs(logits))))
    top = logits.max(axis=axis, keepdims=True)
    return np.asarray(top + np.log(np.exp(logits - top).sum(axis=axis, keepdims=True)))


def risk(logits: Array) -> Array:
    """The risk of the positive class, or of each of more than two, from logits, [..., output]."""
    return np.asarray(np.exp(logits - normaliser(logits)))


def log_odds(share: Array) -> Array:
    """The logit of a probability."""
    return np.asarray(np.log(share / (1 - share)))


def targets(outcome: Array, outputs: int) -> Array:
    """The classes as [row, output], with 1 where the row is of that output's class."""
    return np.asarray(outcome[:, None] == (np.arange(outputs) if outputs > 1 else 1), dtype=float)


def log_loss(logits: Array, truth: Array) -> Array:
    """Each row's negative log-likelihood. The logits and the truth are [row, output]."""
    return np.asarray(normaliser(logits)[:, 0] - (logits * truth).sum(axis=1))


class LogLoss:
    """The `Loss` of an outcome of classes. The scores are logits."""

    def with_gradient(self, scores: Array, truth: Array) -> tuple[Array, Array]:
        log_total = normaliser(scores, axis=1)
        loss = log_total[:, 0] - (scores * truth).sum(axis=1)
        return loss, np.exp(scores - log_total) - truth

    def add_hessian(self, total: Array, inputs: Array, scores: Array) -> None:
        risks = risk(scores)
        if scores.shape[1] == 1:
            inputs *= np.sqrt(risks * (1 - risks))
            total += inputs.T @ inputs
            return
        rows, width = inputs.shape
        by_class = (risks[:, :, None] * inputs[:, None]).reshape(rows, len(total))
        total -= by_class.T @ by_class
        for start in range(0, len(total), width):
            one_class = slice(start, start + width)
            total[one_class, one_class] += by_class[:, one_class].T @ inputs

    def null_fit(self, loss: Array, gradient: Array) -> NullFit:
        """Give each class its share of the rows, with a part of one more row so that none is 0.

        At logits of zero every class is as likely, so each row's loss is the logarithm of their
        number. The loss and the gradient there thus give the rows and each class's count, as
        balancing and the folds have them, and no site need send those.
        """
        outputs = gradient.shape[1]
        classes = max(outputs, 2)
        rows = loss[:, None] / np.log(classes)
        counts = rows / classes - gradient
        if outputs == 1:
            counts = np.hstack([rows - counts, counts])
        shares = (counts + 1 / classes) / (rows + 1)
        log_shares: Array = np.log(shares)
        logits = log_shares - log_shares[:, :1] if outputs == 1 else log_shares
        return NullFit(
            intercepts=logits[:, -outputs:],
            gradient=(rows * shares - counts)[:, -outputs:],
            loss=-(counts * log_shares).sum(axis=1),
            # One row's curvature at a logit of zero is a quarter.
            curvature=_covariance(shares[:, -outputs:]) * 4 * np.maximum(rows, 1)[:, :, None],
        )


def _covariance(shares: Array) -> Array:
    """The multinomial covariance, [member, output, output], of one row with those risks."""
    outputs = shares.shape[1]
    covariance: Array = shares[:, :, None] * (np.eye(outputs) - shares[:, None, :])
    if outputs > 1:
        # Adding the same to every class's logit changes nothing, which would make it singular.
        covariance += 1e-3 / outputs
    return covariance
