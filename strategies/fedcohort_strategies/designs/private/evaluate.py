"""Testing a private model, from one noisy histogram of test patients by class and band of risk."""

from dataclasses import dataclass, replace

import numpy as np

from fedcohort_core.arrays import Array, Arrays, unknown
from fedcohort_core.protocol import stages
from fedcohort_core.protocol.method import Method
from fedcohort_core.protocol.request import Request
from fedcohort_core.site.site import Site
from fedcohort_core.site.splits import TEST
from fedcohort_core.study.encoding import Scaling
from fedcohort_strategies.dense.network import log_odds
from fedcohort_strategies.designs.private.requests import RISK_BINS, NoisyHistogram, SharedHistogram
from fedcohort_strategies.outcomes.classes import scores
from fedcohort_strategies.outcomes.classes.requests import Score


@dataclass(frozen=True)
class Bands:
    """
    thresholds: [replicate, output]. edges: as in `NoisyHistogram`.
    patients: [site, replicate, output, negative or positive, band]; one site if noise is shared.
    """

    weights: Array
    thresholds: Array
    edges: Array
    round: int = 0
    patients: Array = unknown()


class PrivateEvaluate(Method[Bands]):
    def initial(self, weights: Array, scaling: Scaling, signal: float) -> Bands:
        """signal: test patients in the rarest class, over the noise on one count of the total."""
        bands = 2 * int(np.clip(np.sqrt(max(signal, 0)) / 2 + 0.5, 2, RISK_BINS // 2))
        share = np.arange(1, bands) / bands
        shares = scaling.prevalence[:, -self.study.outcome.outputs :]
        thresholds = scores.thresholds(self.study, scaling)
        edges = np.full((*shares.shape, RISK_BINS + 1), np.inf)
        edges[..., 0], edges[..., 1] = 0, log_odds(thresholds)
        edges[..., 2 : bands + 1] = log_odds(shares.clip(1e-6, 0.99))[..., None] + 0.8 * log_odds(
            share
        )
        return Bands(weights, thresholds, np.sort(edges))

    def ask(self, state: Bands) -> Request | None:
        stage, chunks = self.stage.name, stages.scored(self.study, self.stage)
        if state.round < len(chunks):
            return Score(stage=stage, round=state.round, weights=state.weights[chunks[state.round]])
        kind = SharedHistogram if self.study.shares_noise else NoisyHistogram
        return None if state.patients.size else kind(stage=stage, edges=state.edges)

    def tell(self, state: Bands, answer: Arrays) -> Bands:
        if not answer:
            return replace(state, round=state.round + 1)
        patients = answer["patients"].reshape(-1, *answer["patients"].shape[-4:])
        return replace(state, weights=np.empty(0), patients=patients)

    def answer(self, request: Request, site: Site) -> Arrays:
        if isinstance(request, Score):
            scores.score(site, self.stage, request.round, request.weights)
            return {}
        assert isinstance(request, SharedHistogram)
        counts = np.zeros(request.reply_shape(self.study, self.stage)["patients"])
        problems = scores.TestRows(site, self.stage).splits.problems
        for replicate, output in np.ndindex(*counts.shape[:2]):
            problem = problems[replicate][output]
            shares = site.rows.shares[site.roles[replicate] == TEST]
            band = request.edges[replicate, output].searchsorted(np.nan_to_num(problem.scores))
            np.add.at(counts[replicate, output], (problem.truth.astype(int), band), shares)
        return {"patients": counts}
