"""Testing a private model, from one noisy histogram of test patients by class and band of risk."""

from dataclasses import dataclass, replace

import numpy as np

from fedcohort_core.arrays import Array, Arrays, unknown
from fedcohort_core.disclosure import blur
from fedcohort_core.protocol.history import History
from fedcohort_core.protocol.method import Method, Releases
from fedcohort_core.protocol.request import Request
from fedcohort_core.results.results import Results, StewardResults
from fedcohort_core.site.site import Site
from fedcohort_core.site.splits import TEST
from fedcohort_core.study.validation import Split, Validation
from fedcohort_strategies.designs.private.census import NoisySizes
from fedcohort_strategies.designs.private.noise import noise_in
from fedcohort_strategies.designs.private.requests import RISK_BINS, NoisyHistogram, SharedHistogram
from fedcohort_strategies.outcomes import arms
from fedcohort_strategies.outcomes.arms import Score
from fedcohort_strategies.outcomes.classes import metrics, publishing, scores
from fedcohort_strategies.outcomes.classes.loss import log_odds
from fedcohort_strategies.outcomes.classes.metrics import METRICS


@dataclass(frozen=True)
class Bands:
    """A model under test, its bands of risk, and the noisy test patients in each.

    weights: [replicate, parameter], until the sites have scored their rows.
    thresholds: [replicate, output], the risk from which a patient is flagged.
    edges: as in `NoisyHistogram`.
    patients: [site, replicate, output, negative or positive, band]; one site if noise is shared.
    """

    weights: Array
    thresholds: Array
    edges: Array
    round: int = 0
    patients: Array = unknown()


class PrivateEvaluate(Method[Bands]):
    """Tests the federated arm of a private model, on all test rows and at each site."""

    kind = "private_evaluation"
    activity = "Testing {model}"

    def releases(self) -> Releases:
        return {Score: arms.count_score_requests(self.study, self.stage), self._histogram: 1}

    @property
    def _histogram(self) -> type[SharedHistogram]:
        return SharedHistogram if self.study.shares_noise else NoisyHistogram

    def start(self, history: History) -> Bands:
        """Choose the bands: more of them, the more the rarest class rises above the noise."""
        scaling = history.scaling
        weights = history.parameters(self.stage.model)
        noisy_parts = 1 if self.study.shares_noise else len(history.sites)
        noise = noise_in(history, self.stage) * noisy_parts**0.5
        test_patients: Array = history.get(NoisySizes).patients[:, 0, 1].sum(axis=0)
        signal_to_noise = float(test_patients.min() / noise)
        half_the_bands = np.sqrt(max(signal_to_noise, 0)) / 2 + 0.5
        bands = 2 * int(np.clip(half_the_bands, 2, RISK_BINS // 2))
        prevalence = scaling.prevalence[:, -self.study.outcome.outputs :]
        centres = log_odds(prevalence.clip(1e-6, 0.99))
        offsets = 0.8 * log_odds(np.arange(1, bands) / bands)
        thresholds = scores.thresholds(self.study, scaling)
        edges = np.full((*prevalence.shape, RISK_BINS + 1), np.inf)
        # Accuracy needs an edge at a risk of a half, and sensitivity one at the threshold.
        edges[..., 0] = 0
        edges[..., 1] = log_odds(thresholds)
        edges[..., 2 : bands + 1] = centres[..., None] + offsets
        return Bands(weights=weights, thresholds=thresholds, edges=np.sort(edges))

    def ask(self, state: Bands) -> Request | None:
        if state.round < arms.count_score_requests(self.study, self.stage):
            return arms.score_request(self.study, self.stage, state.round, state.weights)
        if state.patients.size:
            return None
        return self._histogram(stage=self.stage.name, edges=state.edges)

    def tell(self, state: Bands, answer: Arrays) -> Bands:
        if not answer:
            return replace(state, round=state.round + 1)
        patients = answer["patients"].reshape(-1, *answer["patients"].shape[-4:])
        return replace(state, weights=np.empty(0), patients=patients)

    def answer(self, request: Request, site: Site) -> Arrays:
        if isinstance(request, Score):
            arms.score(site, self.stage, request.round, request.weights)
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

    def publish(self, state: Bands, history: History, results: Results) -> None:
        # Imported here because `check` has no use for SciPy's distributions.
        from fedcohort_strategies.designs.private import noisy_results

        results.thresholds = publishing.thresholds(self.study, blur(state.thresholds[0], 4))
        model = results.model(self.stage.model)
        noise = noise_in(history, self.stage)
        model.metrics = {"federated": noisy_results.arm(self.study, history.sites, state, noise)}
        model.curves = {"federated": {}}
        model.heterogeneity = {}
        model.subgroups = {}
        model.learning = None

    def keep_at_site(self, site: Site, results: StewardResults) -> None:
        scores.keep_arm_at_site(site, self.stage, results)
        if "local" in self.study.validation.compare:
            local = metrics.estimates(METRICS, self._alone_without_noise(site))
            results.models[self.stage.model]["metrics"]["local"] = local

    def _alone_without_noise(self, site: Site) -> Array:
        """The summary of the local arm, on the same split. It is never sent, so needs no noise."""
        same_split = Validation(
            split=Split(column="given", test=[1]), threshold=self.study.validation.threshold
        )
        study = self.study.without_privacy().model_copy(update={"validation": same_split})
        plain_site = Site(study, site.rows, site.secret, roles=site.roles)
        stage = replace(self.stage, replicates=study.tested, arm="local")
        arms.score(plain_site, stage, 0, np.empty(0))
        plain_site.scaling = plain_site.alone.scaling
        return scores.TestRows(plain_site, stage).summary()
