"""Joint prediction: each party applies its own share, and the holder alone learns the risks."""

import numpy as np

from fedcohort_core import arrays
from fedcohort_core.arrays import Array, under
from fedcohort_core.protocol.refusals import Refusal, RefusedError
from fedcohort_strategies.designs.vertical import alignment
from fedcohort_strategies.designs.vertical.conversation import Line, Part
from fedcohort_strategies.designs.vertical.encryption.products import PublicKey, SecretKey
from fedcohort_strategies.designs.vertical.party import Party
from fedcohort_strategies.designs.vertical.share import Share
from fedcohort_strategies.designs.vertical.training import components, holder
from fedcohort_strategies.designs.vertical.training.layer import HolderLayer, PartnerLayer
from fedcohort_strategies.designs.vertical.training.partner import Partner
from fedcohort_strategies.designs.vertical.training.schedule import runs
from fedcohort_strategies.outcomes.classes.loss import risk


def as_holder(party: Party, share: Share, line: Line) -> Part[Array]:
    """[row, output]; NaN for a patient whom the partner doesn't have."""
    key, weights = SecretKey(), under("weights", share.tensors)
    line.say(key.public() | {"pair": share.tensors["pair"]})
    common = yield from alignment.as_holder(line, party.rows.keys)
    if not common.keys:
        raise RefusedError(Refusal.FEW_IN_COMMON, "The parties have no patient in common.")
    layer, keys = HolderLayer(line, key, weights["share"]), np.arange(len(common.keys))[None]
    (rows,), (logits,) = yield from holder.joint_logits(layer, weights, party.terms, common, keys)
    risks = np.full((len(party.rows), logits.shape[1]), np.nan)
    risks[rows] = risk(logits)
    party.memory["risks"] = arrays.named(risks=risks)
    party.memory["common"] = {"key": common.key, "patient": common.patient}
    return risks


def as_partner(party: Party, share: Share, line: Line) -> Part[None]:
    opening, weights = (yield from line.hear()), under("weights", share.tensors)
    if not np.array_equal(opening["pair"], share.tensors["pair"]):
        raise RefusedError(Refusal.OTHER_SHARE, "The two shares are not from the same run.")
    common = yield from alignment.as_partner(line, party.rows.keys)
    own, layer = Partner(party, common), PartnerLayer(line, PublicKey(opening), weights["share"])
    encoder = own.encoder(under("encoder", share.tensors))
    for (keys,) in runs(np.arange(len(common.keys))[None], weights["share"].shape[2]):
        features = own.features(encoder, keys)[None]
        yield from layer.forward(
            components.project(features, weights["mean"], weights["projection"])
        )
    party.memory["common"] = {"key": common.key, "patient": common.patient}
