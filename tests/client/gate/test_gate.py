"""What the coordinator can learn, and what each end refuses of the other."""

import numpy as np
import pandas as pd
import pytest
from flwr.app import Message, RecordDict

import synthetic
from bench import ADDRESS, Bench
from fedcohort import FedcohortError
from fedcohort.authority import Authority
from fedcohort_client.policy import Policy
from fedcohort_core import arrays
from fedcohort_core.protocol import envelope, secure_sum
from fedcohort_core.protocol.envelope import Envelope
from fedcohort_core.protocol.handshake import Greeting, Roster, SharedKey
from fedcohort_core.protocol.identity import Identity
from fedcohort_core.protocol.plan import plan
from fedcohort_core.protocol.refusals import Refusal
from fedcohort_strategies.averaging.requests import Update
from fedcohort_strategies.dense.settings import network_of
from fedcohort_strategies.prepare.standardise import Standardise
from fedcohort_strategies.regression import requests
from rogue import greetings, put, rekey
from synthetic import hospitals, study

MODELS = {"m": synthetic.LOGISTIC, "net": synthetic.QUICK_MLP}


@pytest.fixture
def bench():
    bench = Bench(study(MODELS), hospitals())
    bench.scaling()
    return bench


def test_nothing_that_the_coordinator_receives_holds_a_sites_own_numbers(monkeypatch):
    plain, received = [], []
    to_fixed = secure_sum.to_fixed

    def spy(*arguments):
        plain.append(to_fixed(*arguments))
        return plain[-1].copy()

    def record(site, message, reply):
        received.append((Envelope.read(message), envelope.body_of(reply)))
        return reply

    monkeypatch.setattr(secure_sum, "to_fixed", spy)
    sites = {n: f.assign(id=[f"{n}-mrn-{i}" for i in f.index]) for n, f in hospitals().items()}
    # Of 301 values, each quartile is one patient's own, which only rounding keeps in.
    sites["A"] = pd.concat([sites["A"], sites["A"][:1].assign(id="A-mrn-last", lab=0.123456789)])
    bench = Bench(study(MODELS, id="id", compare=["local"]), sites, record)
    bench.grid.roll.agree_keys()
    bench.conduct()

    releases = plan(bench.study)
    planned = [(releases[a.stage, a.kind].request, body) for a, body in received if a.stage]
    bodies = [body for kind, body in planned if kind.release == "sum"]
    words = [
        np.frombuffer(body, unmasked.dtype) for body, unmasked in zip(bodies, plain, strict=True)
    ]
    assert sum(map(len, words)) > 100_000
    bits = np.unpackbits(np.frombuffer(b"".join(bodies), np.uint8))
    assert bits.mean() == pytest.approx(0.5, abs=0.001)
    # Eight bytes at a time, since narrow words alone would coincide by chance.
    sent, true, masks = (
        np.concatenate(
            [
                site_words.view(np.uint8)[: site_words.nbytes // 8 * 8].view("<u8")
                for site_words in part
            ]
        )
        for part in (words, plain, map(np.subtract, words, plain, strict=True))
    )
    assert not np.isin(sent, true).any()
    assert len(np.unique(masks)) == len(masks)

    clear = {kind for kind, _ in planned if kind.release != "sum"}
    assert clear == {
        kind for kind in {r.request for r in releases.values()} if kind.release == "each"
    }
    rest = b"".join(body for a, body in received if not a.stage)
    rest += b"".join(body for kind, body in planned if kind in clear)
    assert b"mrn" not in rest
    in_the_clear = [arrays.from_bytes(body) for kind, body in planned if kind in clear]
    numbers = np.concatenate([array.ravel() for reply in in_the_clear for array in reply.values()])
    assert not np.isclose(numbers[:, None], synthetic.pool(sites).lab, rtol=0, atol=1e-9).any()


def test_a_run_stays_within_its_plan_and_its_audit_log_lists_every_reply():
    sent = []
    bench = Bench(study(MODELS), hospitals(), lambda s, m, reply: sent.append(s) or reply)
    bench.grid.roll.agree_keys()
    bench.conduct()
    entries = list(bench.sites["A"].hospital.store.entries())
    assert len(entries) == sent.count("A")
    assert [e.kind for e in entries if e.kind in ("Gram", "Hessian")] == ["Gram", "Hessian"]
    assert {entry.form for entry in entries} == {"control", "masked", "clear"}


def update(bench, round=0, fill=0.1):
    weights = np.full((4, network_of(bench.study, "net").size), fill, "f")
    return Update(stage="training.net.0", round=round, weights=weights, memory=np.empty(0))


def test_a_round_too_many_is_refused(bench):
    assert put(bench, update(bench, 4)) is None
    assert put(bench, update(bench, 5)) is Refusal.UNPLANNED
    third = requests.Hessian(
        stage="training.m.0", round=2, weights=np.zeros(5), estimated=np.ones(5)
    )
    assert put(bench, third) is Refusal.UNPLANNED


def test_there_is_no_way_to_ask_for_an_unmasked_reply(bench):
    fields = '{"stage":"training.net.0","round":0,"release":"each"}'
    assert put(bench, update(bench), fields=fields) is Refusal.UNPLANNED
    assert put(bench, update(bench), kind="SiteSize") is Refusal.UNPLANNED
    assert put(bench, update(bench), keying="") is Refusal.STALE_KEYS


def test_an_exchange_is_answered_again_only_with_the_same_inputs_and_fresh_masks(bench):
    assert put(bench, update(bench)) is None
    assert put(bench, update(bench)) is Refusal.STALE_KEYS
    rekey(bench)
    assert put(bench, update(bench, fill=0.2)) is Refusal.NEW_INPUTS
    assert put(bench, update(bench)) is None


@pytest.mark.parametrize("run", [None, "1" * 16])
def test_a_smaller_set_of_sites_is_refused_in_this_run_and_the_next(bench, run):
    hello = bench.hello.model_copy(update={"run": run or bench.hello.run})
    assert put(bench, Roster(greetings=greetings(bench, "AB", hello))) is Refusal.SITES_CHANGED


def test_only_the_steward_can_agree_to_a_new_run(bench):
    bench.sites["A"].hospital.new_run = True
    hello = bench.hello.model_copy(update={"run": "1" * 16})
    assert put(bench, Roster(greetings=greetings(bench, "AB", hello))) is None


def test_a_mask_key_that_no_site_signed_is_refused(bench):
    a, b, c = greetings(bench, "ABC")
    swapped = c.model_copy(update={"mask_key": "1" * 64})
    assert put(bench, Roster(greetings=[a, b, swapped])) is Refusal.BAD_KEYS
    for kit in (
        Authority.new().kit("C", "site", ADDRESS),
        bench.authority.kit("C", "coordinator", ADDRESS),
    ):
        forged = Greeting.sign(kit, Identity(b"forger"), bench.hello, bytes(range(32)), 10)
        assert put(bench, Roster(greetings=[a, b, forged])) is Refusal.BAD_KEYS


def test_a_shared_key_that_the_first_site_did_not_seal_is_refused(bench):
    assert put(bench, SharedKey(sealed={"A": "00" * 48})) is Refusal.BAD_KEYS
    keys = {responder.hospital.site.shared_key for responder in bench.sites.values()}
    assert [len(key) for key in keys] == [32]


def test_another_protocol_version_is_refused(bench):
    assert put(bench, bench.hello, protocol=99) is Refusal.PROTOCOL
    assert "version 99" in str(bench.sites["A"].gate.refused)


@pytest.mark.parametrize(
    ("policy", "names"), [(Policy(min_other_sites=3), "ABC"), (Policy(min_other_sites=0), "A")]
)
def test_the_policy_can_refuse_too_few_sites(policy, names):
    bench = Bench(study(), hospitals())
    bench.sites["A"].hospital.policy = policy
    assert put(bench, Roster(greetings=greetings(bench, names))) is Refusal.POLICY


def test_the_policy_can_raise_min_cell():
    bench = Bench(study(), hospitals())
    bench.sites["C"].hospital.policy = Policy(min_cell=160)
    bench.grid.roll.agree_keys()
    results = bench.conduct().results.to_json()
    assert results["min_cell"] == 160
    assert results["sites"]["C"]["rows"] is None
    assert not any(results["models"]["m"]["metrics"]["federated"]["sites"]["C"].values())


def test_an_exception_leaves_as_a_fixed_code(monkeypatch):
    def fail(*_):
        raise ValueError("patient 12345")

    monkeypatch.setattr(Standardise, "answer", fail)
    bench = Bench(study(), hospitals())
    with pytest.raises(FedcohortError, match="Site A met an unexpected error") as error:
        bench.scaling()
    assert "12345" not in str(error.value)
    assert "12345" in str(bench.sites["A"].gate.refused)


@pytest.mark.parametrize(
    ("kind", "body"),
    [
        ("Holders", bytes(8)),
        ("Holders", bytes(10**6)),
        ("Holders", None),
        ("SiteSize", arrays.to_bytes({"rows": np.zeros(2)})),
        ("SiteSize", arrays.to_bytes({"rows": np.array(3, "i4")})),
        ("SiteSize", b"text"),
    ],
    ids=["short", "long", "no body", "shape", "dtype", "text"],
)
def test_a_reply_of_the_wrong_shape_type_or_size_is_refused_by_name(kind, body):
    def tamper(site, message, reply):
        if (site, Envelope.read(message).kind) != ("B", kind):
            return reply
        return envelope.reply(message, body) if body else Message(RecordDict(), reply_to=message)

    bench = Bench(study(), hospitals(), tamper)
    bench.grid.roll.agree_keys()
    with pytest.raises(FedcohortError, match="the reply of site B was refused"):
        bench.conduct()
