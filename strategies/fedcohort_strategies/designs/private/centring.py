"""Tightening the declared scaling with two noisy sums.

A range is declared wide, to catch errors. Scaled by it alone, most of a row's length is an offset
that all patients share, and clipping spends the budget on that. So each term is moved towards its
noisy mean, and each number narrowed towards its noisy spread, as far as the noise allows. A feature
with a `fill` keeps it as its centre.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from fedcohort_core.arrays import Array, Arrays, pack, unpack
from fedcohort_core.protocol.history import History
from fedcohort_core.protocol.method import Method
from fedcohort_core.protocol.request import Request
from fedcohort_core.site.site import Site
from fedcohort_core.site.splits import TEST
from fedcohort_core.study.encoding import Scaling, standardise
from fedcohort_strategies.designs.private.noise import noise_in
from fedcohort_strategies.designs.private.requests import NoisyMoments, Settle
from fedcohort_strategies.designs.private.training.trainer import site_shares, total_noise

# How far a mean is expected to lie from its declared centre, and from its first estimate.
_EXPECTED_OFFSETS = 0.7, 0.2
_NARROWEST = 0.15


@dataclass(frozen=True)
class Centres(Scaling):
    """The scaling as it is known so far, and the rounds that have refined it.

    noise: the standard deviation that the exit gate adds to each number.
    """

    noise: float = 0
    round: int = 0


class Centring(Method[Centres]):
    """Moves the declared centres and scales towards the patients', and tells the sites."""

    kind = "private_centring"
    activity = "Standardising features"
    requests = NoisyMoments, Settle

    def start(self, history: History) -> Centres:
        declared = unpack(Centres, pack(history.scaling))
        return replace(declared, noise=noise_in(history, self.stage))

    def ask(self, state: Centres) -> Request | None:
        stage = self.stage.name
        if state.round < NoisyMoments.times:
            return NoisyMoments(
                stage=stage,
                round=state.round,
                shares=self._shares(state),
                mean=state.mean,
                factor=state.factor,
            )
        if state.round == NoisyMoments.times:
            return Settle(stage=stage, mean=state.mean, factor=state.factor)
        return None

    def tell(self, state: Centres, answer: Arrays) -> Centres:
        if not answer:
            return replace(state, round=state.round + 1)
        shares = self._shares(state)
        encoding = self.study.encoding
        patients = state.rows[:, None] * np.average(shares, weights=state.sites)
        sum_to_mean = self._clip_length / patients
        noise = total_noise(self.study, state.noise, shares) * sum_to_mean
        has_fill = [feature.fill is not None for feature in self.study.features.values()]
        may_move = np.array(
            [not any(has_fill[feature] for feature in term.features) for term in encoding.made_of]
        )
        # As under a normal prior, the noisier a mean is, the less of it is taken.
        shrinkage = 1 + (noise / _EXPECTED_OFFSETS[state.round]) ** 2
        shift = answer["sums"] * sum_to_mean * may_move / shrinkage
        mean = state.mean + shift / np.where(state.factor > 0, state.factor, np.inf)
        mean_deviation: Array = np.maximum(answer["distances"] * sum_to_mean, 0)
        # For a normal variable, the standard deviation is 1.25 mean absolute deviations.
        spread = np.hypot(1.25 * mean_deviation, 2.5 * noise)
        may_narrow = encoding.is_number & (state.round > 0)
        narrowing = np.where(may_narrow, spread.clip(_NARROWEST, 1), 1)
        return replace(state, round=state.round + 1, mean=mean, factor=state.factor / narrowing)

    def answer(self, request: Request, site: Site) -> Arrays:
        assert isinstance(request, NoisyMoments | Settle)
        if isinstance(request, Settle):
            site.adopt(replace(site.scaling, mean=request.mean, factor=request.factor))
            return {}
        sums = np.zeros(request.mean.shape)
        distances = np.zeros(request.mean.shape)
        for rows in site.slabs():
            for replicate, role in enumerate(site.roles[:, rows]):
                terms = site.terms(replicate, site.scaling.quantiles, rows, request.mean[replicate])
                inputs = standardise(terms, request.mean[replicate], request.factor[replicate])
                inputs = inputs.clip(-4, 4)
                # The first round needs no distances, so its rows have all their length for sums.
                length = np.linalg.norm(inputs, axis=1) * math.sqrt(1 + request.round)
                weight = (
                    site.rows.shares[rows] * (role != TEST) / np.maximum(length, self._clip_length)
                )
                sums[replicate] += weight @ inputs
                distances[replicate] += weight @ np.abs(inputs) * request.round
        return {"sums": sums, "distances": distances}

    def conclude(self, state: Centres, history: History) -> None:
        history.scaling = state

    @property
    def _clip_length(self) -> float:
        """The length to which a row is clipped, a little over that of a typical one."""
        return 1.1 * math.sqrt(len(self.study.encoding.terms))

    def _shares(self, state: Centres) -> Array:
        return site_shares(self.study, state.sites, state.noise * self._clip_length)
