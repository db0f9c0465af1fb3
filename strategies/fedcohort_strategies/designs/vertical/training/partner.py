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

_FIRST_WEIGHTS = 0.03


@dataclass(frozen=True)
class Partner:
    party: Party
    common: Alignment
    _frozen: Arrays = field(default_factory=dict)

    def encoder(self, source: str | Arrays) -> Encoder | None:
        """source: its name in the study, or its weights."""
        if not self.party.study.scans:
            return None
        # Imported here because timm takes seconds, and a second table has no use for it.
        from fedcohort_strategies.designs.vertical.training.encoder import Encoder

        seed = self.party.study.validation.seed
        return Encoder.named(source, seed) if isinstance(source, str) else Encoder(source)

    def features(self, encoder: Encoder | None, keys: Array) -> Array:
        """[key, feature]: the scan's and then the table's, as a mean over each key's rows."""
        (rows,), (slots,) = self.common.rows_of(keys[None])
        own, values = self.party.rows, self.party.terms[rows]
        if encoder:
            scanned = own.scanned[rows] & (rows >= 0)
            found = encoder.features(own.images[rows[scanned]])
            values = np.pad(values, ((0, 0), (found.shape[1], 0)), constant_values=np.nan)
            values[scanned, : found.shape[1]] = found
        return components.by_key(values, slots, len(keys))

    def frozen(self, name: str) -> Array:
        """The features of every common key under the encoder of that name, computed once."""
        memory, slot = self.party.memory, f"features {name}"
        if name not in self._frozen:
            keys = np.frombuffer(hashlib.sha256(repr(self.common.keys).encode()).digest(), np.uint8)
            with suppress(KeyError):
                if np.array_equal((kept := memory[slot])["keys"], keys):
                    return self._frozen.setdefault(name, kept["values"])
            values = self.features(self.encoder(name), np.arange(len(self.common.keys)))
            memory[slot], self._frozen[name] = {"values": values, "keys": keys}, values
        return self._frozen[name]


class Training:
    """With a frozen encoder nothing here changes, and nothing depends on a label."""

    def __init__(self, partner: Partner, plan: Schedule, line: Line, key: Multiplier) -> None:
        self._partner, self._plan, self._line, self._key = partner, plan, line, key
        self._model = plan.model
        self._encoder: Encoder | None = None

    def run(self, bookmark: Bookmark) -> Part[Arrays | None]:
        """The weights to go with the holder's best; None if done before."""
        if not (pending := bookmark.pending(self._plan.epochs + 1)):
            return None
        weights, first = self._initial()
        layer, learns = (
            PartnerLayer(self._line, self._key, weights["share"]),
            self._model.train_encoder,
        )
        if not pending.start:
            self._line.say({"share": first - weights["share"]})
        state = bookmark.state() if pending.start else {}
        best = under("best", state)
        if learns:
            self._encoder = self._partner.encoder(under("now", state) or self._model.encoder)
        for epoch in pending[:-1]:
            yield from self._epoch(layer, weights, epoch)
            yield from self._forward(layer, weights, HOLDOUT)
            if self._encoder:
                now = self._encoder.state()
                best = now if (yield from self._line.hear())["better"][0] else best
                state = prefixed("now", now) | prefixed("best", best)
            bookmark.close_chapter(state)
        if learns:
            self._encoder = self._partner.encoder(best)
        yield from self._forward(layer, weights, TEST)
        bookmark.close_chapter({})
        if not learns and (frozen := self._partner.encoder(self._model.encoder)):
            best = frozen.state()
        return prefixed("weights", weights) | prefixed("encoder", best)

    def _initial(self) -> tuple[Arrays, Array]:
        """Its own weights, and the layer's first, which are split into shares.

        All replicates have the saved model's components. Were each to fit its own, the holder
        could put them together into many more.
        """
        party, model, members = self._partner.party, self._model, self._plan.members
        features, seed = self._partner.frozen(model.encoder), party.study.validation.seed
        scan, draw = features.shape[1] - party.terms.shape[1], generator(party.secret, seed, "turn")
        mean, projection = components.fit(features[self._plan.fitted], scan, model.components, draw)
        shape = len(members), projection.shape[1], model.width
        randomness = Randomness(party.secret, "share", party.study.digest, model, members)
        share = (2 * randomness.uniform(math.prod(shape)).reshape(shape) - 1) * SHARE
        draws = (generator(party.secret, seed, "partner", replicate) for replicate in members)
        first = np.stack([draw.normal(0, _FIRST_WEIGHTS, shape[1:]) for draw in draws])
        return {"mean": mean[None], "projection": projection[None], "share": share}, first

    def _epoch(self, layer: PartnerLayer, weights: Arrays, epoch: int) -> Part[None]:
        batches, encoder = self._plan.batches(epoch), self._encoder
        for keys in batches:
            found, last = self._components(weights, keys), keys is batches[-1]
            yield from layer.forward(found)
            step = yield from layer.backward(
                found, self._plan.decay, last=last, feedback=bool(encoder)
            )
            if encoder and step is not None:
                step = step * (np.abs(found) < components.LIMIT) / self._model.learning_rate
                self._backward(encoder, keys, step[0] @ weights["projection"][0].T)
                # As if each patient's components took a step down that patient's own loss.
                encoder.descend(
                    self._model.encoder_learning_rate * keys.size * np.square(step).sum()
                )

    def _backward(self, encoder: Encoder, keys: Array, gradient: Array) -> None:
        """gradient: [slot, feature], which a key's scans share."""
        party = self._partner.party
        (rows,), (slots,) = self._partner.common.rows_of(keys)
        scanned = party.rows.scanned[rows] & (rows >= 0)
        rows, slots, scan = rows[scanned], slots[scanned], gradient.shape[1] - party.terms.shape[1]
        shared = gradient[slots, :scan] / np.bincount(slots)[slots, None]
        encoder.backward(party.rows.images[rows], shared)

    def _forward(self, layer: PartnerLayer, weights: Arrays, role: int) -> Part[None]:
        for keys in runs(self._plan.keys(role), self._model.width):
            yield from layer.forward(self._components(weights, keys))

    def _components(self, weights: Arrays, keys: Array) -> Array:
        if self._encoder:
            features = self._partner.features(self._encoder, keys[0])[None]
        else:
            features = self._partner.frozen(self._model.encoder)[keys]
        found = components.project(features, weights["mean"], weights["projection"])
        return np.asarray(found * (keys >= 0)[..., None])
