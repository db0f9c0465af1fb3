"""Learning curves: the test rows under the weights of earlier rounds. They steer no training.

From one round to the next, few patients' predictions change, and a count of right ones would tell
their outcomes. So the coordinator learns accuracy only to a step, through blinded comparisons.
"""

from dataclasses import dataclass, replace

import numpy as np

from fedcohort_core.arrays import Array, Arrays, Shapes, unknown
from fedcohort_core.protocol.history import History
from fedcohort_core.protocol.method import Method
from fedcohort_core.protocol.request import Request
from fedcohort_core.results.results import LearningCurve, Results
from fedcohort_core.site import ranks
from fedcohort_core.site.site import Site
from fedcohort_core.site.splits import TEST
from fedcohort_core.study.model import CurvePoints
from fedcohort_core.study.study import Study
from fedcohort_strategies.outcomes.classes import metrics, publishing
from fedcohort_strategies.outcomes.classes.assessment import Assessment
from fedcohort_strategies.outcomes.classes.metrics import METRICS
from fedcohort_strategies.outcomes.classes.problems import one_vs_rest
from fedcohort_strategies.outcomes.classes.requests import ACCURACY_STEPS, Learning
from fedcohort_strategies.outcomes.classes.scores import TestRows

# Accuracy is rounded to the finest of these steps that spans `_ROWS_A_STEP` test rows.
_STEPS = 0.01, 0.02, 0.05, 0.1, 0.25
_ROWS_A_STEP = 5


@dataclass(frozen=True)
class Trace:
    """The weights of some rounds of training, and then how they did on the test rows.

    weights: [traced round, replicate, parameter], until they are sent.
    step: the multiple to which accuracy is rounded.
    curves: [AUROC within sites, accuracy or log-loss, traced round].
    """

    weights: Array
    step: float
    curves: Array = unknown()


class LearningCurves(Method[Trace]):
    """Tests the parameters that training kept at its `CurvePoints`."""

    kind = "learning"
    activity = "Testing {model} round by round"
    requests = (Learning,)

    def __init__(self, study: Study, model: str, points: CurvePoints) -> None:
        super().__init__(study, model, points.replicates)
        self._points = points

    def reply_shape(self, request: type[Request]) -> Shapes:
        rounds = len(self._points.rounds)
        sums: Shapes = dict.fromkeys(("rows", "loss", "ranked", "auroc"), (rounds,))
        return sums | {"exceeds": (rounds, ACCURACY_STEPS)}

    def start(self, history: History) -> Trace:
        """Start with nothing to ask, if the model's AUROC on all rows is withheld."""
        federated = history.get(Assessment, self.stage.model)
        trace = history.costs[self._points.stage.name].trace
        if not trace or not metrics.estimates(METRICS, federated.overall)["auroc"]:
            return Trace(weights=np.empty(0), step=0)
        finest = _ROWS_A_STEP / (federated.totals["rows"][0] * len(self.stage.replicates))
        step = next((step for step in _STEPS if step >= finest), _STEPS[-1])
        return Trace(np.stack([trace[round] for round in sorted(trace)]), step)

    def ask(self, state: Trace) -> Request | None:
        if not state.weights.size:
            return None
        return Learning(stage=self.stage.name, weights=state.weights, step=state.step)

    def tell(self, state: Trace, answer: Arrays) -> Trace:
        correct = (answer["exceeds"] > 0).sum(axis=1) * state.step * answer["rows"]
        sums = np.stack([answer["auroc"], correct, answer["loss"]])
        rows = np.stack([answer["ranked"], answer["rows"], answer["rows"]])
        curves = sums / np.where(rows > 0, rows, np.nan)
        return replace(state, weights=np.empty(0), curves=curves[:, : len(state.weights)])

    def answer(self, request: Request, site: Site) -> Arrays:
        assert isinstance(request, Learning)
        model = self.study.models[self.stage.model]
        test_rows = TestRows(site, self.stage)
        sums = {name: np.zeros(shape) for name, shape in self.reply_shape(Learning).items()}
        correct = np.zeros(len(self._points.rounds))
        replicates = self.stage.replicates if test_rows.in_totals else range(0)
        for place, replicate in enumerate(replicates):
            rows = site.roles[replicate] == TEST
            inputs = site.inputs(replicate, rows).astype(np.float32)
            truth = site.truth[rows]
            for point, weights in enumerate(request.weights[:, place]):
                logits = model.scores(self.study, weights, inputs)
                for scored in one_vs_rest(logits, truth, np.zeros(truth.shape[1])):
                    sums["rows"][point] += len(truth)
                    sums["loss"][point] += scored.loss.sum()
                    correct[point] += scored.correct.sum()
                    if test_rows.in_within and 0 < scored.truth.sum() < len(truth):
                        placements, _ = ranks.placements(scored.scores, scored.truth)
                        area = placements.mean()
                        sums["ranked"][point] += len(truth)
                        sums["auroc"][point] += area * len(truth)
        midpoints = (np.arange(ACCURACY_STEPS) + 0.5) * request.step
        excess = correct[:, None] - midpoints * sums["rows"][:, None]
        return sums | {"exceeds": site.blinding(*request.exchange).comparison(excess)}

    def publish(self, state: Trace, history: History, results: Results) -> None:
        if not state.curves.size:
            return
        training = self._points.stage
        rounds = sorted(history.costs[training.name].trace)
        split_bytes = history.bytes_sent(history.releases_of(training)) // len(training.replicates)
        auroc, accuracy, loss = map(publishing.to_three_decimals, state.curves)
        results.model(self.stage.model).learning = LearningCurve(
            rounds=rounds,
            auroc=auroc,
            accuracy=accuracy,
            log_loss=loss,
            accuracy_step=state.step,
            bytes_sent=[split_bytes * round // rounds[-1] for round in rounds],
        )
