"""Masks cancel only among sites that were asked the same things."""

from dataclasses import replace

import numpy as np
import pytest

from bench import Bench
from fedcohort import FedcohortError
from fedcohort_client.gate import history
from fedcohort_client.state.store import Store
from fedcohort_core.protocol import envelope, secure_sum
from fedcohort_core.protocol.refusals import Refusal, RefusedError
from fedcohort_strategies.prepare.requests.preparation import SetScaling
from fedcohort_strategies.regression.requests import Gradient
from rogue import rekey
from synthetic import hospitals, study

STAGE = "training.m.0"


def ask(bench, site, request):
    (message,) = envelope.address(request, [2])
    envelope.stamp(message, bench.grid.roll.keying)
    return envelope.body_of(bench.sites[site](message))


def silence_all_but(listener):
    """A federation whose other sites were told to multiply every term by zero."""
    scaling = Bench(study(), hospitals()).scaling()
    bench = Bench(study(), hospitals())
    rekey(bench)
    for site in bench.sites:
        told = replace(scaling, factor=scaling.factor * (site == listener))
        fields = {name: getattr(told, name) for name in SetScaling.array_fields()}
        ask(bench, site, SetScaling(stage="scaling", imputes_built_terms=True, **fields))
    shape = bench.grid.plan[STAGE, "Gradient"].shapes["gradient"]
    return bench, Gradient(stage=STAGE, weights=np.zeros(shape))


@pytest.mark.parametrize("is_guarded", [True, False])
def test_silencing_the_other_sites_gives_noise_and_not_one_sites_sums(monkeypatch, is_guarded):
    if not is_guarded:
        monkeypatch.setattr(history, "extend", lambda store, study, key, request, _: request)
    bench, request = silence_all_but("A")
    release = bench.grid.plan[STAGE, "Gradient"]
    words = sum(np.frombuffer(ask(bench, site, request), "<u8") for site in bench.sites)
    total = secure_sum.from_fixed(words, release.shapes)["gradient"][:, :-1]
    alone = release.method.answer(request, bench.sites["A"].hospital.site)["gradient"][:, :-1]
    error = np.median(np.abs(total - alone))
    assert error > 1e6 if is_guarded else error < 1e-6 < np.median(np.abs(alone))


def test_an_honest_coordinator_never_takes_that_noise_for_a_total():
    bench, request = silence_all_but("A")
    messages = envelope.address(request, bench.grid.get_node_ids())
    with pytest.raises(FedcohortError, match=r"B, C answered other requests.*another --out"):
        bench.grid.send_and_receive(messages)


def extend(store, exchange, answer=b""):
    return history.extend(store, "study", exchange, exchange.encode(), answer)


def test_sites_agree_again_after_a_crash_that_only_one_outlived():
    ahead, behind = Store.temporary(b"a"), Store.temporary(b"b")
    for store, exchanges in ((ahead, "wxy"), (behind, "wx")):
        for exchange in exchanges:
            extend(store, exchange)
    assert [extend(ahead, name) for name in "xyz"] == [extend(behind, name) for name in "xyz"]


def test_asking_an_earlier_request_again_does_not_wipe_out_a_later_one():
    silenced, listener = Store.temporary(b"a"), Store.temporary(b"b")
    for store, exchanges in ((silenced, "wsw"), (listener, "ww")):
        for exchange in exchanges:
            extend(store, exchange)
    assert extend(silenced, "z") != extend(listener, "z")


def test_only_the_latest_exchange_may_be_answered_differently():
    store = Store.temporary(b"a")
    assert extend(store, "x", b"on a GPU") == extend(store, "x", b"on a processor")
    extend(store, "silence")
    with pytest.raises(RefusedError) as refusal:
        extend(store, "x", b"zeros")
    assert refusal.value.refusal is Refusal.NEW_INPUTS
