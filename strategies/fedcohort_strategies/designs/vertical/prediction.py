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
    """The holder's part in a prediction, which gives the risks of its rows.

    Returns [row, output], with NaN for a patient whom the partner doesn't have.
    """
    key = SecretKey()
    weights = under("weights", share.tensors)
    line.say(key.public() | {"pair": share.tensors["pair"]})
    common = yield from alignment.as_holder(line, party.rows.keys)
    if not common.keys:
        raise RefusedError(Refusal.FEW_IN_COMMON, "The parties have no patient in common.")
    layer = HolderLayer(line, key, weights["share"])
    all_keys = np.arange(len(common.keys))[None]
    # A share holds a single replicate.
    (rows,), (logits,) = yield from holder.joint_logits(
        layer, weights, party.terms, common, all_keys
    )
    risks = np.full((len(party.rows), logits.shape[1]), np.nan)
    risks[rows] = risk(logits)
    party.memory["risks"] = arrays.named(risks=risks)
    party.memory["common"] = {"key": common.key, "patient": common.patient}
    return risks


def as_partner(party: Party, share: Share, line: Line) -> Part[None]:
    """The partner's part in a prediction: it feeds its components to the encrypted layer."""
    opening = yield from line.hear()
    weights = under("weights", share.tensors)
    if not np.array_equal(opening["pair"], share.tensors["pair"]):
        raise RefusedError(Refusal.OTHER_SHARE, "The two shares are not from the same run.")
    common = yield from alignment.as_partner(line, party.rows.keys)
    partner = Partner(party, common)
    layer = PartnerLayer(line, PublicKey(opening), weights["share"])
    encoder = partner.encoder(under("encoder", share.tensors))
    all_keys = np.arange(len(common.keys))[None]
    _, _, width = weights["share"].shape
    for (keys,) in runs(all_keys, width):
        features = partner.features(encoder, keys)[None]
        projected = components.project(features, weights["mean"], weights["projection"])
        yield from layer.forward(projected)
    party.memory["common"] = {"key": common.key, "patient": common.patient}
