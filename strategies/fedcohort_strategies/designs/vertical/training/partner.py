"""The partner's side of training one chunk of replicates."""

import hashlib
import math
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from fedcohort_core.arrays import Array, Arrays, prefixed, under
from fedcohort_core.site.randomness import Randomness
from fedcohort_core.site.splits import HOLDOUT, TEST, generator
from fedcohort_strategies.designs.vertical.alignment import Alignment
from fedcohort_strategies.designs.vertical.conversation import Bookmark, Line, Part
from fedcohort_strategies.designs.vertical.encryption.products import Multiplier
from fedcohort_strategies.designs.vertical.party import Party
from fedcohort_strategies.designs.vertical.training import components
from fedcohort_strategies.designs.vertical.training.layer import SHARE, PartnerLayer
from fedcohort_strategies.designs.vertical.training.schedule import Schedule, runs

if TYPE_CHECKING:
    from fedcohort_strategies.designs.vertical.training.encoder import Encoder

# The standard deviation of the interactive layer's weights before training.
_INITIAL_SPREAD = 0.03


@dataclass(frozen=True)
class Partner:
    """The partner's data, as features of the keys that it has in common with the holder."""

    party: Party
    common: Alignment
    _frozen_features: Arrays = field(default_factory=dict)

    def encoder(self, source: str | Arrays) -> Encoder | None:
        """Build the encoder from its name in the study or its weights; None without scans."""
        if not self.party.study.scans:
            return None
        # Imported here because timm takes seconds, and a second table has no use for it.
        from fedcohort_strategies.designs.vertical.training.encoder import Encoder

        seed = self.party.study.validation.seed
        return Encoder.named(source, seed) if isinstance(source, str) else Encoder(source)

    def features(self, encoder: Encoder | None, keys: Array) -> Array:
        """The scan's features and then the table's, averaged over each key's rows.

        Returns [key, feature], in which NaN is missing.
        """
        (rows,), (slots,) = self.common.rows_of(keys[None])
        values = self.party.terms[rows]
        if encoder:
            has_scan = self.party.rows.scanned[rows] & (rows >= 0)
            encoded = encoder.features(self.party.rows.images[rows[has_scan]])
            scan_features = encoded.shape[1]
            values = np.pad(values, ((0, 0), (scan_features, 0)), constant_values=np.nan)
            values[has_scan, :scan_features] = encoded
        return components.by_key(values, slots, len(keys))

    def frozen(self, name: str) -> Array:
        """The features of every common key under the encoder of that name, computed once."""
        if name not in self._frozen_features:
            self._frozen_features[name] = self._recall_or_compute(name)
        return self._frozen_features[name]

    def _recall_or_compute(self, name: str) -> Array:
        """Keep the features in the party's memory, so that a restart need not encode the scans."""
        digest = hashlib.sha256(repr(self.common.keys).encode()).digest()
        keys_digest = np.frombuffer(digest, np.uint8)
        with suppress(KeyError):
            remembered = self.party.memory[f"features {name}"]
            if np.array_equal(remembered["keys"], keys_digest):
                return remembered["values"]
        values = self.features(self.encoder(name), np.arange(len(self.common.keys)))
        self.party.memory[f"features {name}"] = {"values": values, "keys": keys_digest}
        return values


class Training:
    """The partner's steps in training one chunk, each of which answers one of the holder's.

    With a frozen encoder nothing here changes, and nothing depends on a label.
    """

    def __init__(self, partner: Partner, plan: Schedule, line: Line, key: Multiplier) -> None:
        self._partner = partner
        self._plan = plan
        self._line = line
        self._key = key
        self._model = plan.model
        # Set only if it is being trained.
        self._encoder: Encoder | None = None

    def run(self, bookmark: Bookmark) -> Part[Arrays | None]:
        """Train from the bookmark on, with a chapter for each epoch and one for the test rows.

        Returns the weights to go with the holder's best, or None if all was done before.
        """
        pending = bookmark.pending(self._plan.epochs + 1)
        if not pending:
            return None
        weights, layer_weights = self._initial()
        layer = PartnerLayer(self._line, self._key, weights["share"])
        if pending.start:
            state = bookmark.state()
        else:
            state = {}
            holder_share = layer_weights - weights["share"]
            self._line.say({"share": holder_share})
        best_encoder = under("best", state)
        if self._model.train_encoder:
            self._encoder = self._partner.encoder(under("now", state) or self._model.encoder)

        for epoch in pending[:-1]:
            yield from self._epoch(layer, weights, epoch)
            yield from self._forward(layer, weights, HOLDOUT)
            if self._encoder:
                current_encoder = self._encoder.state()
                verdict = yield from self._line.hear()
                if verdict["better"][0]:
                    best_encoder = current_encoder
                state = prefixed("now", current_encoder) | prefixed("best", best_encoder)
            bookmark.close_chapter(state)

        if self._model.train_encoder:
            self._encoder = self._partner.encoder(best_encoder)
        yield from self._forward(layer, weights, TEST)
        bookmark.close_chapter({})
        if not self._model.train_encoder and (frozen := self._partner.encoder(self._model.encoder)):
            best_encoder = frozen.state()
        return prefixed("weights", weights) | prefixed("encoder", best_encoder)

    def _initial(self) -> tuple[Arrays, Array]:
        """The partner's weights, and the layer's whole first weights, of which it has a share.

        All replicates have the saved model's components. Were each to fit its own, the holder
        could put them together into many more.
        """
        party = self._partner.party
        model = self._model
        members = self._plan.members
        seed = party.study.validation.seed

        features = self._partner.frozen(model.encoder)
        mean, projection = components.fit(
            features[self._plan.fitted],
            scan_features=features.shape[1] - party.terms.shape[1],
            most=model.components,
            draw=generator(party.secret, seed, "turn"),
        )

        layer_shape = projection.shape[1], model.width
        share_shape = len(members), *layer_shape
        randomness = Randomness(party.secret, "share", party.study.digest, model, members)
        fractions = randomness.uniform(math.prod(share_shape)).reshape(share_shape)
        share = (2 * fractions - 1) * SHARE

        draws = (generator(party.secret, seed, "partner", replicate) for replicate in members)
        layer_weights = np.stack([draw.normal(0, _INITIAL_SPREAD, layer_shape) for draw in draws])
        return {"mean": mean[None], "projection": projection[None], "share": share}, layer_weights

    def _epoch(self, layer: PartnerLayer, weights: Arrays, epoch: int) -> Part[None]:
        batches = self._plan.batches(epoch)
        encoder = self._encoder
        for keys in batches:
            batch_components = self._components(weights, keys)
            yield from layer.forward(batch_components)
            step = yield from layer.backward(
                batch_components, self._plan.decay, last=keys is batches[-1], feedback=bool(encoder)
            )
            if encoder and step is not None:
                is_unclipped = np.abs(batch_components) < components.LIMIT
                gradient = step * is_unclipped / self._model.learning_rate
                # A chunk that trains its encoder has a single member.
                self._backward(encoder, keys, gradient[0] @ weights["projection"][0].T)
                # As if each patient's components took a step down that patient's own loss.
                rate = self._model.encoder_learning_rate * keys.size
                encoder.descend(fall=rate * np.square(gradient).sum())

    def _backward(self, encoder: Encoder, keys: Array, gradient: Array) -> None:
        """Carry a [slot, feature] gradient into the encoder, shared among each key's scans."""
        party = self._partner.party
        (rows,), (slots,) = self._partner.common.rows_of(keys)
        has_scan = party.rows.scanned[rows] & (rows >= 0)
        rows = rows[has_scan]
        slots = slots[has_scan]
        scan_features = gradient.shape[1] - party.terms.shape[1]
        scans_in_slot = np.bincount(slots)[slots, None]
        encoder.backward(party.rows.images[rows], gradient[slots, :scan_features] / scans_in_slot)

    def _forward(self, layer: PartnerLayer, weights: Arrays, role: int) -> Part[None]:
        """Feed the layer all keys of a role, for the holder to score."""
        for keys in runs(self._plan.keys(role), self._model.width):
            yield from layer.forward(self._components(weights, keys))

    def _components(self, weights: Arrays, keys: Array) -> Array:
        """The layer's inputs, [member, slot, component], which are zero in an empty slot."""
        if self._encoder:
            features = self._partner.features(self._encoder, keys[0])[None]
        else:
            features = self._partner.frozen(self._model.encoder)[keys]
        projected = components.project(features, weights["mean"], weights["projection"])
        return np.asarray(projected * (keys >= 0)[..., None])
