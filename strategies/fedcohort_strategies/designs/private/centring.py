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
_OFFSETS = 0.7, 0.2
_NARROWEST = 0.15


@dataclass(frozen=True)
class Centres(Scaling):
    """noise: that the exit gate adds to each number."""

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
        given = {"stage": self.stage.name, "mean": state.mean, "factor": state.factor}
        if state.round < NoisyMoments.times:
            more = {"round": state.round, "shares": self._shares(state)}
            return NoisyMoments.model_validate(given | more)
        return Settle.model_validate(given) if state.round == NoisyMoments.times else None

    def tell(self, state: Centres, answer: Arrays) -> Centres:
        if not answer:
            return replace(state, round=state.round + 1)
        shares, encoding = self._shares(state), self.study.encoding
        unit = self._length / (state.rows[:, None] * np.average(shares, weights=state.sites))
        noise = total_noise(self.study, state.noise, shares) * unit
        filled = [feature.fill is not None for feature in self.study.features.values()]
        free = np.array([not any(filled[at] for at in term.features) for term in encoding.made_of])
        shift = answer["sums"] * unit * free / (1 + (noise / _OFFSETS[state.round]) ** 2)
        mean = state.mean + shift / np.where(state.factor > 0, state.factor, np.inf)
        # For a normal variable, the standard deviation is 1.25 mean absolute deviations.
        spread = np.hypot(1.25 * np.maximum(answer["distances"] * unit, 0), 2.5 * noise)
        narrowed = np.where(encoding.is_number & (state.round > 0), spread.clip(_NARROWEST, 1), 1)
        return replace(state, round=state.round + 1, mean=mean, factor=state.factor / narrowed)

    def answer(self, request: Request, site: Site) -> Arrays:
        assert isinstance(request, NoisyMoments | Settle)
        if isinstance(request, Settle):
            site.adopt(replace(site.scaling, mean=request.mean, factor=request.factor))
            return {}
        sums = np.zeros((2, *request.mean.shape))
        for rows in site.slabs():
            for replicate, role in enumerate(site.roles[:, rows]):
                terms = site.terms(replicate, site.scaling.quantiles, rows, request.mean[replicate])
                inputs = standardise(terms, request.mean[replicate], request.factor[replicate])
                inputs = inputs.clip(-4, 4)
                # The first round needs no distances, so its rows have all their length for sums.
                length = np.linalg.norm(inputs, axis=1) * math.sqrt(1 + request.round)
                weight = site.rows.shares[rows] * (role != TEST) / np.maximum(length, self._length)
                sums[:, replicate] += weight @ inputs, weight @ np.abs(inputs) * request.round
        return {"sums": sums[0], "distances": sums[1]}

    def conclude(self, state: Centres, history: History) -> None:
        history.scaling = state

    @property
    def _length(self) -> float:
        return 1.1 * math.sqrt(len(self.study.encoding.terms))

    def _shares(self, state: Centres) -> Array:
        return site_shares(self.study, state.sites, state.noise * self._length)
