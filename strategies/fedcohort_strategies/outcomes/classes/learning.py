"""Learning curves: the test rows under the weights of earlier rounds. They steer no training.

From one round to the next, few patients' predictions change, and a count of right ones would tell
their outcomes. So the coordinator learns accuracy only to a step, through blinded comparisons.
"""

from dataclasses import dataclass, replace

import numpy as np

from fedcohort_core.arrays import Array, Arrays, unknown
from fedcohort_core.protocol.method import Method
from fedcohort_core.protocol.request import Request
from fedcohort_core.site import ranks
from fedcohort_core.site.site import Site
from fedcohort_core.site.splits import TEST
from fedcohort_strategies.outcomes.classes.problems import one_vs_rest
from fedcohort_strategies.outcomes.classes.requests import ACCURACY_STEPS, Learning
from fedcohort_strategies.outcomes.classes.scores import TestRows

_STEPS = 0.01, 0.02, 0.05, 0.1, 0.25
_ROWS_A_STEP = 5


@dataclass(frozen=True)
class Trace:
    """
    weights: [traced round, replicate, parameter], until they are sent.
    step: the multiple to which accuracy is rounded.
    curves: [AUROC within sites, accuracy or log-loss, traced round].
    """

    weights: Array
    step: float
    curves: Array = unknown()


class LearningCurves(Method[Trace]):
    def initial(self, weights: Array, rows: float) -> Trace:
        """rows: the test rows of one split."""
        finest = _ROWS_A_STEP / (rows * len(self.stage.replicates))
        return Trace(weights, next((step for step in _STEPS if step >= finest), _STEPS[-1]))

    def ask(self, state: Trace) -> Request | None:
        if not state.weights.size:
            return None
        return Learning(stage=self.stage.name, weights=state.weights, step=state.step)

    def tell(self, state: Trace, answer: Arrays) -> Trace:
        correct = (answer["exceeds"] > 0).sum(axis=1) * state.step * answer["rows"]
        sums = np.stack([answer["auroc"], correct, answer["loss"]])
        rows = np.stack([answer[name] for name in ("ranked", "rows", "rows")])
        curves = sums / np.where(rows > 0, rows, np.nan)
        return replace(state, weights=np.empty(0), curves=curves[:, : len(state.weights)])

    def answer(self, request: Request, site: Site) -> Arrays:
        assert isinstance(request, Learning)
        shapes, network = (
            request.reply_shape(self.study, self.stage),
            self.study.network(self.stage.model),
        )
        sums, own = (
            {name: np.zeros(shape) for name, shape in shapes.items()},
            TestRows(site, self.stage),
        )
        sums["correct"] = np.zeros(shapes["rows"])
        for index, replicate in enumerate(self.stage.replicates if own.in_totals else ()):
            rows = site.roles[replicate] == TEST
            inputs, truth = site.inputs(replicate, rows).astype(np.float32), site.truth[rows]
            for at, weights in enumerate(request.weights[:, index]):
                logits = network.logits(weights, inputs)
                for problem in one_vs_rest(logits, truth, np.zeros(truth.shape[1])):
                    sums["rows"][at] += len(truth)
                    sums["correct"][at] += problem.correct.sum()
                    sums["loss"][at] += problem.loss.sum()
                    if own.in_within and 0 < problem.truth.sum() < len(truth):
                        area = ranks.placements(problem.scores, problem.truth)[0].mean()
                        sums["ranked"][at] += len(truth)
                        sums["auroc"][at] += area * len(truth)
        midpoints = (np.arange(ACCURACY_STEPS) + 0.5) * request.step
        excess = sums.pop("correct")[:, None] - midpoints * sums["rows"][:, None]
        return sums | {"exceeds": site.blinding(*request.exchange).comparison(excess)}
