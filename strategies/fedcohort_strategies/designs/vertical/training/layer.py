"""The encrypted interactive layer: FATE's (version 1), with the key on the holder's side.

The partner has components H. Their weights are W = S + E, where the holder has S and the partner
E, which is random and drawn afresh at every step. [.] is encrypted under the holder's key.

    forward    holder: [S]    partner: [H S + H E]                    holder reads H W
    backward   holder: [D]    partner: [H'D + E' - E], then E = E'    holder: S -= what it reads

D is the loss's gradient at the layer's output, times the learning rate. So the partner receives
only ciphertexts, and its share never depends on a label. Every epoch ends on the same E, which lets
the holder keep its best epoch without saying which that was.

Only to train the encoder, the partner also sends [D E' + R], and gets back D W' + R.
"""

import numpy as np

from fedcohort_core.arrays import Array, prefixed, under
from fedcohort_strategies.designs.vertical.conversation import Line, Part
from fedcohort_strategies.designs.vertical.encryption.products import Key, Multiplier, uniform

SHARE = 2.0**12
# D is sent this many times too large, to stand further above the cipher's noise.
_GAIN = 16.0
# What is sent back is rounded, since a decryption's noise tells of the key.
_GRAIN = 2.0**-18


class HolderLayer:
    """share: [replicate, component, unit]"""

    def __init__(self, line: Line, key: Key, share: Array) -> None:
        self._line, self._key, self.share = line, key, share

    def forward(self, slots: int) -> Part[Array]:
        """[replicate, slot, unit]"""
        self._line.say(self._key.encrypt(self.share, slots))
        return self._key.decrypt((yield from self._line.hear()), self.share, slots)

    def backward(self, step: Array, decay: Array, *, feedback: bool) -> Part[None]:
        """step: [replicate, slot, unit], which is D."""
        key, share, step = self._key, self.share, step * _GAIN
        components, turned = share.shape[1], step.transpose(0, 2, 1)
        letter = prefixed("step", key.encrypt(step, components))
        if feedback:
            letter |= prefixed("turned", key.encrypt(turned, components))
        self._line.say(letter)
        reply = yield from self._line.hear()
        self.share = share * decay - key.decrypt(under("step", reply), step, components) / _GAIN
        if feedback:
            masked = key.decrypt(under("turned", reply), turned, components) + share @ turned
            self._line.say({"gradient": np.rint(masked / _GRAIN) * _GRAIN})


class PartnerLayer:
    """resting: [replicate, component, unit], its share between epochs."""

    def __init__(self, line: Line, key: Multiplier, resting: Array) -> None:
        self._line, self._key, self._resting, self._share = line, key, resting, resting

    def forward(self, components: Array) -> Part[None]:
        """components: [replicate, slot, component]"""
        letter = yield from self._line.hear()
        self._line.say(self._key.multiply(components, letter, components @ self._share))

    def backward(
        self, components: Array, decay: Array, *, last: bool, feedback: bool
    ) -> Part[Array | None]:
        """Returns, if asked, the step for the components. last: of its epoch."""
        letter, old = (yield from self._line.hear()), self._share
        self._share = self._resting if last else uniform(old.shape, SHARE)
        turned, change = components.transpose(0, 2, 1), (self._share - old * decay) * _GAIN
        reply = prefixed("step", self._key.multiply(turned, under("step", letter), change))
        if not feedback:
            self._line.say(reply)
            return None
        mask = uniform(turned.shape, SHARE * _GAIN)
        self._line.say(
            reply | prefixed("turned", self._key.multiply(old, under("turned", letter), mask))
        )
        masked = (yield from self._line.hear())["gradient"]
        return np.asarray((masked - mask).transpose(0, 2, 1) / _GAIN)
