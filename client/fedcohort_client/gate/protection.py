"""What the exit gate does to an answer: noise, then a mask or the disclosure rules."""

import math

import numpy as np

from fedcohort_client.gate.membership import Membership
from fedcohort_client.hospital import Hospital
from fedcohort_client.state import ledger
from fedcohort_core import arrays, disclosure
from fedcohort_core.arrays import Array, Arrays
from fedcohort_core.protocol import secure_sum
from fedcohort_core.protocol.plan import Release
from fedcohort_core.protocol.refusals import Refusal, RefusedError
from fedcohort_core.protocol.request import Request
from fedcohort_core.site.randomness import Randomness
from fedcohort_strategies.designs.vertical.study import VerticalStudy


def charge(hospital: Hospital, digest: bytes) -> None:
    """Pay for a private run, and key this exchange's noise, before the answer is worked out.

    The key holds all that the answer depends on. So answering again gives the same noise and
    reveals nothing new, while a rerun with one more patient shares none of it.
    """
    store = hospital.store
    study = hospital.study
    run = Membership(hospital).engagement.run
    if isinstance(study, VerticalStudy) and (study.predicts or hospital.party.name != study.holder):
        return
    if not ledger.is_charged(store, study, run):
        hospital.policy.require(study, hospital.kit.name, ledger.spent(store))
        ledger.charge(store, study, run)
    if study.noised:
        site = hospital.site
        site.randomness = Randomness(store.secret, study.digest, run, digest, site.rows.digest)


def protect(
    hospital: Hospital, release: Release, request: Request | None, answer: Arrays, history: bytes
) -> bytes:
    """Turn an answer into the bytes that leave.

    request: needed in a private study. history: the hash of this request and all that led to it.
    """
    clear = release.request.release == "each"
    private = hospital.study.noised
    expected = disclosure.supported(release.shapes) if clear and not private else release.shapes
    if arrays.shapes_of(answer) != expected:
        raise RefusedError(Refusal.UNPLANNED, "An answer did not have its planned shape.")
    membership = Membership(hospital)
    masks = membership.masks()
    if private:
        assert request
        answer = _noisy(hospital, release, request, answer, masks.sites)
    elif clear:
        answer = disclosure.disclose(answer, hospital.policy.min_cell, release.request.counts)
    if clear:
        return arrays.to_bytes(answer)
    words = secure_sum.to_fixed(answer, release.shapes, masks.sites, release.request.words)
    # So the masks cancel only among sites that were shown the same roster and the same requests.
    masks.apply(words, membership.engagement.keying.encode() + history)
    return words.tobytes()


def _noisy(
    hospital: Hospital, release: Release, request: Request, answer: Arrays, sites: int
) -> Arrays:
    """Add the release's noise to an answer, and weight it by the site's share."""
    site = hospital.site
    clear = release.request.release == "each"
    if release.size and not (release.noise or release.request.noised_in_steps):
        raise RefusedError(Refusal.UNPLANNED, "A release without noise was not sent.")
    noise = release.noise
    share = request.share(site.place)
    if hospital.study.shares_noise and not clear:
        # Unequal shares would leave one site's part under less than the whole noise.
        noise = noise / math.sqrt(sites)
        share = 1.0
    assert site.randomness
    # Rounding comes before any scaling, and hides the last bits of floating-point noise.
    grain = 1.0 if clear else 2.0**-20
    noisy_answer = {}
    for name, shape in release.shapes.items():
        noisy: Array = answer[name] + noise * site.randomness.normal(shape)
        rounded: Array = np.rint(noisy / grain) * grain
        noisy_answer[name] = rounded * share
    return noisy_answer
