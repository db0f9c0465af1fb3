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

# The largest size of an entry of E.
SHARE = 2.0**12
# D is sent this many times too large, to stand further above the cipher's noise.
_GAIN = 16.0
# What is sent back is rounded, since a decryption's noise tells of the key.
_GRAIN = 2.0**-18


class HolderLayer:
    """The holder's half of the layer.

    share: S, [replicate, component, unit].
    """

    def __init__(self, line: Line, key: Key, share: Array) -> None:
        self._line = line
        self._key = key
        self.share = share

    def forward(self, slots: int) -> Part[Array]:
        """Learn H W for a batch of so many slots. Returns [replicate, slot, unit]."""
        self._line.say(self._key.encrypt(self.share, slots))
        product = yield from self._line.hear()
        return self._key.decrypt(product, self.share, slots)

    def backward(self, step: Array, decay: Array, *, feedback: bool) -> Part[None]:
        """Move the holder's share by one step.

        step: D, [replicate, slot, unit]. decay: what a step leaves of a weight.
        feedback: whether to give the partner the step for its components, to train the encoder.
        """
        old_share = self.share
        components = old_share.shape[1]
        step = step * _GAIN
        transposed_step = step.mT
        letter = prefixed("step", self._key.encrypt(step, components))
        if feedback:
            letter |= prefixed("turned", self._key.encrypt(transposed_step, components))
        self._line.say(letter)
        reply = yield from self._line.hear()
        change = self._key.decrypt(under("step", reply), step, components) / _GAIN
        self.share = old_share * decay - change
        if feedback:
            partner_part = self._key.decrypt(under("turned", reply), transposed_step, components)
            masked_step = partner_part + old_share @ transposed_step
            self._line.say({"gradient": np.rint(masked_step / _GRAIN) * _GRAIN})


class PartnerLayer:
    """The partner's half of the layer.

    resting: its share E between epochs, [replicate, component, unit].
    """

    def __init__(self, line: Line, key: Multiplier, resting: Array) -> None:
        self._line = line
        self._key = key
        self._resting = resting
        self._share = resting

    def forward(self, components: Array) -> Part[None]:
        """Give the holder H W, under encryption. components: H, [replicate, slot, component]."""
        holder_share = yield from self._line.hear()
        self._line.say(self._key.multiply(components, holder_share, components @ self._share))

    def backward(
        self, components: Array, decay: Array, *, last: bool, feedback: bool
    ) -> Part[Array | None]:
        """Draw a new share, and give the holder the step for its own, which makes up for that.

        last: whether the step ends an epoch.
        With `feedback`, returns the step for the components: [replicate, slot, component].
        """
        letter = yield from self._line.hear()
        old_share = self._share
        self._share = self._resting if last else uniform(old_share.shape, SHARE)
        share_change = (self._share - old_share * decay) * _GAIN
        holder_change = self._key.multiply(components.mT, under("step", letter), share_change)
        reply = prefixed("step", holder_change)
        if not feedback:
            self._line.say(reply)
            return None
        mask = uniform(components.mT.shape, SHARE * _GAIN)
        partner_part = self._key.multiply(old_share, under("turned", letter), mask)
        self._line.say(reply | prefixed("turned", partner_part))
        answer = yield from self._line.hear()
        transposed_step: Array = answer["gradient"] - mask
        return np.asarray(transposed_step.mT / _GAIN)
