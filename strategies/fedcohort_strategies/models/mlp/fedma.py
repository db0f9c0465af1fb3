"""FedMA, federated matched averaging (Wang et al., 2020), for networks of any depth.

In one pass, sites train whole models, and then for each hidden layer in turn: the coordinator
matches the sites' neurons, and each site takes the matched layer, rewires the next to it, and
retrains the layers above. The output layers are averaged by each site's share of each class. In
later passes a site starts from the neurons of the shared model that its own were matched to.

Every model is laid out at the widest that it may grow. A neuron not in use has no weights in or
out, so it gets no gradient and stays so. The coordinator sees each site's hidden layers.
"""

import math
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from fedcohort_core.arrays import Array, Arrays, Shapes
from fedcohort_core.disclosure import resting_on
from fedcohort_core.errors import InputError
from fedcohort_core.protocol.history import History
from fedcohort_core.protocol.method import Releases
from fedcohort_core.protocol.request import Request
from fedcohort_core.results.results import ModelResults
from fedcohort_core.site.site import Site
from fedcohort_core.site.splits import generator
from fedcohort_core.study.encoding import Scaling
from fedcohort_core.study.study import Study
from fedcohort_strategies.dense.network import Network
from fedcohort_strategies.dense.steps import GradientCorrection, Steps, TrainingSet, usual_steps
from fedcohort_strategies.dense.trainer import Trainer
from fedcohort_strategies.models.mlp.requests import HiddenLayer, OutputLayer

if TYPE_CHECKING:
    from fedcohort_strategies.models.mlp.model import Mlp


_PRIOR_BIAS = 0.1
_LOCAL_STEPS = 100
_USUAL_PASSES = 3


@dataclass(frozen=True)
class Matched:
    """
    round: exchanges made. weights: [replicate, parameter], after the last whole pass.
    building: the same, with the layers matched so far in this pass.
    maps: [site, replicate, hidden layer, neuron] the shared neuron that each is; -1 for none.
    ratios: as in `Trainer`. used: [replicate, term], not left out.
    """

    round: int
    weights: Array
    building: Array
    maps: Array
    ratios: Array
    used: Array


class FedMa(Trainer[Matched]):
    """Trains a perceptron by matching the sites' neurons, one layer an exchange."""

    keys = frozenset({"local_epochs", "batch_size", "optimizer", "learning_rate", "matching"})
    exposure = "FedMA"

    def __init__(self, study: Study, model: str, replicates: range | None = None) -> None:
        super().__init__(study, model, replicates)
        self._hidden = cast("Mlp", self.model).hidden

    @property
    def most_rounds(self) -> int:
        """The model's `rounds` are passes, each of which takes one exchange for each layer."""
        return (self.model.rounds or _USUAL_PASSES) * len(self.network.shapes)

    def releases(self) -> Releases:
        return {HiddenLayer: self.most_rounds, OutputLayer: self.most_rounds}

    def reply_shape(self, request: type[Request]) -> Shapes:
        replicates = len(self.stage.replicates)
        if request is OutputLayer:
            return {"output": (replicates, *self.network.shapes[-1])}
        layers = zip(self._hidden, self.network.shapes, strict=False)
        return {"neurons": (replicates, max(width * inputs for width, (_, inputs) in layers))}

    def start(self, history: History) -> Matched:
        scaling = history.scaling_of(self.stage.model)
        replicates, hidden = len(self.stage.replicates), self._hidden
        weights = np.zeros((replicates, self.network.size), np.float32)
        maps = np.full((self.study.sites or 1, replicates, len(hidden), max(hidden)), -1, np.int32)
        used = scaling.factor[self.stage.replicates] > 0
        return Matched(0, weights, weights, maps, self.ratios(scaling), used)

    def ask(self, state: Matched) -> Request | None:
        if state.round == self.most_rounds:
            return None
        kind = HiddenLayer if self._depth(state.round) < len(self._hidden) else OutputLayer
        return kind(
            stage=self.stage.name, round=state.round, weights=state.building, maps=state.maps
        )

    def tell(self, state: Matched, answer: Arrays) -> Matched:
        depth, building, maps = self._depth(state.round), state.building.copy(), state.maps.copy()
        layer = self.network.layers(building)[depth]
        if "output" in answer:
            layer[:] = answer["output"]
            return replace(state, round=state.round + 1, weights=building, building=building)
        width, (cap, inputs) = self._hidden[depth], layer.shape[1:]
        sent = answer["neurons"][..., : width * inputs].reshape(len(maps), -1, width, inputs)
        layer[:], maps[:, :, depth] = 0, -1
        for at, replicate in enumerate(self.stage.replicates):
            shown = np.flatnonzero(~np.isnan(sent[:, at, 0, 0]))
            labels = self.study.validation.seed, self.stage.model, replicate, state.round
            shared, own = self._match(list(sent[shown, at]), cap, generator(b"", *labels))
            layer[at, : len(shared)], maps[shown, at, depth, :width] = shared, own
        if not depth:
            layer[..., :-1] *= state.used[:, None]
        return replace(state, round=state.round + 1, building=building, maps=maps)

    def answer(self, request: Request, site: Site) -> Arrays:
        assert isinstance(request, HiddenLayer | OutputLayer)
        depth, maps = self._depth(request.round), request.maps[site.place]
        if depth:
            own = site.memory[f"{self.stage.name}.{request.round - 1}"]["weights"]
            own = self._rewired(own, request.weights, maps, depth)
        else:
            own = self._cut(request.weights, maps) if request.round else self._fresh(site)
        frozen = sum(neurons * inputs for neurons, inputs in self.network.shapes[:depth])
        members = list(map(TrainingSet, self.stage.replicates))
        own = self.learner(site).train(
            own, members, request.round, self._steps(site), GradientCorrection(frozen=frozen)
        )
        self.refuse_divergence(own)
        layer = self.network.layers(own)[depth]
        if isinstance(request, OutputLayer):
            return {"output": layer * self._class_shares(site)[..., None]}
        site.memory[f"{self.stage.name}.{request.round}"] = {"weights": own}
        neurons = np.zeros(self.reply_shape(HiddenLayer)["neurons"])
        sent = layer[:, : self._hidden[depth]].reshape(len(layer), -1)
        neurons[:, : sent.shape[1]] = sent
        return resting_on(self.site_classes(site).sum(axis=1, keepdims=True), neurons=neurons)

    def current(self, state: Matched) -> Array:
        return self.corrected(state.weights, state.ratios)

    def describe(self, state: Matched, history: History, results: ModelResults) -> None:
        results.kept_round = state.round // len(self.network.shapes)
        results.local_epochs = self._epochs(history.scaling)
        results.widths = (state.maps[:, 0].max(axis=(0, 2)) + 1).tolist()

    def _depth(self, round: int) -> int:
        return round % len(self.network.shapes)

    def _match(self, sites: list[Array], cap: int, draw: np.random.Generator) -> tuple[Array, Any]:
        # Imported here because the solver's module takes a third of a second.
        from fedcohort_strategies.models.mlp.matching import match

        if not sites:
            raise InputError("FedMA needs a site with min_cell training patients or more.")
        if len(sites) == 1:
            # The prior would only halve its weights, which would handicap the baselines.
            return sites[0], np.arange(len(sites[0]))
        prior = np.append(np.zeros(sites[0].shape[1] - 1), _PRIOR_BIAS)
        return match(sites, prior, self.model.matching, cap, draw)

    def _epochs(self, scaling: Scaling) -> int:
        if self.model.states_epochs:
            return self.model.local_epochs
        return math.ceil(_LOCAL_STEPS / usual_steps(scaling.rows[0]))

    def _steps(self, site: Site) -> Steps:
        return replace(Steps.of(self.model, penalised=True), epochs=self._epochs(site.scaling))

    def _fresh(self, site: Site) -> Array:
        """Each site's own random start."""
        widths = self.network.widths
        small = Network((widths[0], *self._hidden, widths[-1]))
        labels = site.secret, self.study.validation.seed, "start", self.stage.model
        starts = np.stack([small.initial(generator(*labels, r)) for r in self.stage.replicates])
        own = np.zeros((len(starts), self.network.size), np.float32)
        for layer, start in zip(self.network.layers(own), small.layers(starts), strict=True):
            layer[:, : start.shape[1], : start.shape[2] - 1] = start[..., :-1]
        return own

    def _cut(self, shared: Array, maps: Array) -> Array:
        """The site's own neurons, out of the shared model. maps: [replicate, layer, neuron]."""
        own, widths = np.zeros_like(shared), self.network.widths
        for mine, theirs, places in zip(own, shared, maps, strict=True):
            # A site too small to have been matched takes the first neurons.
            matched = [
                line[:width] if line[0] >= 0 else np.arange(width)
                for line, width in zip(places, self._hidden, strict=True)
            ]
            kept = [np.arange(widths[0]), *matched, np.arange(widths[-1])]
            layers = zip(self.network.layers(mine), self.network.layers(theirs), strict=True)
            for (layer, whole), (columns, rows) in zip(layers, pairwise(kept), strict=True):
                layer[: len(rows), : len(columns)] = whole[np.ix_(rows, columns)]
                layer[: len(rows), -1] = whole[rows, -1]
        return own

    def _rewired(self, own: Array, shared: Array, maps: Array, depth: int) -> Array:
        """With the matched layers below `depth`, and that layer's inputs moved to their places."""
        own, width = own.copy(), self._hidden[depth - 1]
        layers = self.network.layers(own)
        for layer, matched in zip(layers[:depth], self.network.layers(shared), strict=False):
            layer[:] = matched
        for layer, places in zip(layers[depth], maps[:, depth - 1, :width], strict=True):
            before, layer[:, :-1] = layer[:, :width].copy(), 0
            layer[:, places[places >= 0]] = before[:, places >= 0]
        return own

    def _class_shares(self, site: Site) -> Array:
        """[replicate, output]. A single logit is the difference of two, so it takes their mean."""
        own, total = self.site_classes(site), site.scaling.classes[self.stage.replicates]
        by_size = (own.sum(axis=1) / site.scaling.rows[self.stage.replicates])[:, None]
        shares = np.where(total > 0, own / np.maximum(total, 1), by_size)
        if self.network.widths[-1] == 1:
            shares = shares.mean(axis=1, keepdims=True)
        return np.asarray(shares)
