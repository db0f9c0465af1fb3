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
    """The coordinator's state between two exchanges of FedMA.

    round: the exchanges made.
    weights: [replicate, parameter], after the last whole pass.
    building: the same, with the layers matched so far in this pass.
    maps: [site, replicate, hidden layer, neuron], the shared neuron that each is; -1 for none.
    ratios: [replicate, class], how often the rows of each class count.
    used: [replicate, term], false for a term that is left out.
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
        replicates = len(self.stage.replicates)
        hidden = self._hidden
        weights = np.zeros((replicates, self.network.size), np.float32)
        maps = np.full((self.study.sites or 1, replicates, len(hidden), max(hidden)), -1, np.int32)
        used = scaling.factor[self.stage.replicates] > 0
        return Matched(
            round=0,
            weights=weights,
            building=weights,
            maps=maps,
            ratios=self.ratios(scaling),
            used=used,
        )

    def ask(self, state: Matched) -> Request | None:
        if state.round == self.most_rounds:
            return None
        request_class = HiddenLayer if self._depth(state.round) < len(self._hidden) else OutputLayer
        return request_class(
            stage=self.stage.name, round=state.round, weights=state.building, maps=state.maps
        )

    def tell(self, state: Matched, answer: Arrays) -> Matched:
        depth = self._depth(state.round)
        building = state.building.copy()
        maps = state.maps.copy()
        layer = self.network.layers(building)[depth]
        if "output" in answer:
            layer[:] = answer["output"]
            return replace(state, round=state.round + 1, weights=building, building=building)
        width = self._hidden[depth]
        most_neurons, inputs = layer.shape[1:]
        unpadded = answer["neurons"][..., : width * inputs]
        site_neurons = unpadded.reshape(len(maps), -1, width, inputs)
        layer[:] = 0
        maps[:, :, depth] = -1
        for member, replicate in enumerate(self.stage.replicates):
            # A site with too few patients withholds its layer, which then reads as NaN.
            senders = np.flatnonzero(~np.isnan(site_neurons[:, member, 0, 0]))
            labels = self.study.validation.seed, self.stage.model, replicate, state.round
            shared_neurons, assignments = self._match(
                list(site_neurons[senders, member]), most_neurons, generator(b"", *labels)
            )
            layer[member, : len(shared_neurons)] = shared_neurons
            maps[senders, member, depth, :width] = assignments
        if not depth:
            layer[..., :-1] *= state.used[:, None]
        return replace(state, round=state.round + 1, building=building, maps=maps)

    def answer(self, request: Request, site: Site) -> Arrays:
        assert isinstance(request, HiddenLayer | OutputLayer)
        depth = self._depth(request.round)
        maps = request.maps[site.place]
        if depth:
            site_weights = site.memory[f"{self.stage.name}.{request.round - 1}"]["weights"]
            site_weights = self._rewired(site_weights, request.weights, maps, depth)
        elif request.round:
            site_weights = self._site_neurons(request.weights, maps)
        else:
            site_weights = self._random_start(site)
        frozen_parameters = sum(neurons * inputs for neurons, inputs in self.network.shapes[:depth])
        members = list(map(TrainingSet, self.stage.replicates))
        site_weights = self.learner(site).train(
            site_weights,
            members,
            request.round,
            self._steps(site),
            GradientCorrection(frozen=frozen_parameters),
        )
        self.refuse_divergence(site_weights)
        layer = self.network.layers(site_weights)[depth]
        if isinstance(request, OutputLayer):
            return {"output": layer * self._class_shares(site)[..., None]}
        site.memory[f"{self.stage.name}.{request.round}"] = {"weights": site_weights}
        neurons = np.zeros(self.reply_shape(HiddenLayer)["neurons"])
        trained_neurons = layer[:, : self._hidden[depth]].reshape(len(layer), -1)
        neurons[:, : trained_neurons.shape[1]] = trained_neurons
        return resting_on(self.site_classes(site).sum(axis=1, keepdims=True), neurons=neurons)

    def current(self, state: Matched) -> Array:
        return self.corrected(state.weights, state.ratios)

    def describe(self, state: Matched, history: History, results: ModelResults) -> None:
        results.kept_round = state.round // len(self.network.shapes)
        results.local_epochs = self._epochs(history.scaling)
        results.widths = (state.maps[:, 0].max(axis=(0, 2)) + 1).tolist()

    def _depth(self, round: int) -> int:
        """The layer that the exchange is about, counted from 0 at the inputs."""
        return round % len(self.network.shapes)

    def _match(
        self, site_layers: list[Array], most_neurons: int, draw: np.random.Generator
    ) -> tuple[Array, Any]:
        """The shared neurons, and the one to which each site's neurons are assigned."""
        # Imported here because the solver's module takes a third of a second.
        from fedcohort_strategies.models.mlp.matching import match

        if not site_layers:
            raise InputError("FedMA needs a site with min_cell training patients or more.")
        if len(site_layers) == 1:
            # The prior would only halve its weights, which would handicap the baselines.
            return site_layers[0], np.arange(len(site_layers[0]))
        prior_mean = np.append(np.zeros(site_layers[0].shape[1] - 1), _PRIOR_BIAS)
        return match(site_layers, prior_mean, self.model.matching, most_neurons, draw)

    def _epochs(self, scaling: Scaling) -> int:
        if self.model.states_epochs:
            return self.model.local_epochs
        return math.ceil(_LOCAL_STEPS / usual_steps(scaling.rows[0]))

    def _steps(self, site: Site) -> Steps:
        return replace(Steps.of(self.model, penalised=True), epochs=self._epochs(site.scaling))

    def _random_start(self, site: Site) -> Array:
        """The site's own random starting weights, laid out with room for each layer to grow."""
        widths = self.network.widths
        site_network = Network((widths[0], *self._hidden, widths[-1]))
        labels = site.secret, self.study.validation.seed, "start", self.stage.model
        draws = (generator(*labels, replicate) for replicate in self.stage.replicates)
        starts = np.stack([site_network.initial(draw) for draw in draws])
        site_weights = np.zeros((len(starts), self.network.size), np.float32)
        layers = self.network.layers(site_weights)
        for layer, start in zip(layers, site_network.layers(starts), strict=True):
            layer[:, : start.shape[1], : start.shape[2] - 1] = start[..., :-1]
        return site_weights

    def _site_neurons(self, shared: Array, maps: Array) -> Array:
        """The site's own neurons, out of the shared model. maps: [replicate, layer, neuron]."""
        site_weights = np.zeros_like(shared)
        widths = self.network.widths
        for site_replicate, shared_replicate, replicate_maps in zip(
            site_weights, shared, maps, strict=True
        ):
            # A site too small to have been matched takes the first neurons.
            matched = [
                layer_map[:width] if layer_map[0] >= 0 else np.arange(width)
                for layer_map, width in zip(replicate_maps, self._hidden, strict=True)
            ]
            neurons_by_layer = [np.arange(widths[0]), *matched, np.arange(widths[-1])]
            layers = zip(
                self.network.layers(site_replicate),
                self.network.layers(shared_replicate),
                strict=True,
            )
            for (layer, shared_layer), (columns, rows) in zip(
                layers, pairwise(neurons_by_layer), strict=True
            ):
                layer[: len(rows), : len(columns)] = shared_layer[np.ix_(rows, columns)]
                layer[: len(rows), -1] = shared_layer[rows, -1]
        return site_weights

    def _rewired(self, site_weights: Array, shared: Array, maps: Array, depth: int) -> Array:
        """The site's weights with the matched layers below `depth` in place of its own.

        The inputs of the layer at `depth` are moved to the places of the neurons that they match.
        """
        site_weights = site_weights.copy()
        width = self._hidden[depth - 1]
        layers = self.network.layers(site_weights)
        for layer, matched in zip(layers[:depth], self.network.layers(shared), strict=False):
            layer[:] = matched
        for layer, places in zip(layers[depth], maps[:, depth - 1, :width], strict=True):
            before = layer[:, :width].copy()
            layer[:, :-1] = 0
            layer[:, places[places >= 0]] = before[:, places >= 0]
        return site_weights

    def _class_shares(self, site: Site) -> Array:
        """The site's share of each class's rows, as [replicate, output].

        A single logit is the difference of two, so it takes their mean.
        """
        site_classes = self.site_classes(site)
        federation_classes = site.scaling.classes[self.stage.replicates]
        share_of_rows = site_classes.sum(axis=1) / site.scaling.rows[self.stage.replicates]
        share_of_class = site_classes / np.maximum(federation_classes, 1)
        shares = np.where(federation_classes > 0, share_of_class, share_of_rows[:, None])
        if self.network.widths[-1] == 1:
            shares = shares.mean(axis=1, keepdims=True)
        return np.asarray(shares)
