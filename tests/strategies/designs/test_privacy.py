import math

import numpy as np
import pandas as pd
import pytest
import torch
from opacus import GradSampleModule
from scipy import stats
from sklearn.metrics import roc_auc_score

import public
import synthetic
from bench import Bench
from fedcohort import InputError
from fedcohort_client.gate import protection
from fedcohort_client.policy import Policy
from fedcohort_client.sources import read_rows
from fedcohort_client.state import ledger
from fedcohort_core import arrays
from fedcohort_core.protocol import envelope, secure_sum
from fedcohort_core.protocol.envelope import Envelope
from fedcohort_core.protocol.plan import Release, plan
from fedcohort_core.protocol.refusals import Refusal, RefusedError
from fedcohort_core.protocol.request import Request
from fedcohort_core.site.randomness import Randomness
from fedcohort_strategies.dense.kernel import Batches, Stack
from fedcohort_strategies.dense.network import Network
from fedcohort_strategies.designs.private import requests
from fedcohort_strategies.prepare.census import Census
from private_studies import ALL_KINDS, DP_SGD, conducted, secret
from processes import cli, until, write_study
from rogue import greetings, put, rekey
from synthetic import hospitals, metric, pool, run, study
from torch_twins import torch_model


@pytest.mark.slow
def test_flamby_at_epsilon_one(public_data):
    table, sites = public.flamby(public_data, {"m": synthetic.LOGISTIC, "net": {"type": "mlp"}})
    test, auroc_and_accuracy = pool(sites).query("split == 'test'"), []
    for seed in range(10):
        table["validation"]["seed"] = seed
        risk = run(table | {"privacy": {"epsilon": 1}}, sites).models["m"].risk(test)
        auroc_and_accuracy.append(
            [roc_auc_score(test.num > 0, risk), np.mean((risk > 0.5) == (test.num > 0))]
        )
    print("AUROC and accuracy", np.mean(auroc_and_accuracy, axis=0))
    assert (np.mean(auroc_and_accuracy, axis=0) >= [0.84, 0.77]).all()


def test_mexico_at_epsilon_one(public_data):
    table, sites = public.mexico(public_data, {"m": synthetic.LOGISTIC, "net": {"type": "mlp"}})
    table["validation"] = {"repeats": 1, "compare": []}
    plain, frame = run(table | {"models": {"m": synthetic.LOGISTIC}}, sites), pool(sites)
    noisy = run(table | {"privacy": {"epsilon": 1}}, sites)
    areas = [roc_auc_score(frame.died_7d, r.models["m"].risk(frame)) for r in (plain, noisy)]
    print("AUROC without and with privacy", areas)
    assert areas[1] > areas[0] - 0.02
    reported = noisy.results["models"]["m"]["metrics"]["federated"]["all"]["auroc"]
    assert reported["low"] < areas[1] < reported["high"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"privacy": {"epsilon": 1000}}, "privacy.epsilon"),
        *(
            ({"models": {"m": synthetic.LOGISTIC | {"balance": balance}}}, 'balance of "m"')
            for balance in ("oversample", "undersample", "weights")
        ),
        ({"models": {"m": synthetic.LOGISTIC | {"strategy": "newton"}}}, "remove the strategy"),
        ({"models": {"m": synthetic.LOGISTIC | {"l1": 1}}}, "no private form"),
        ({"preprocessing": {"outliers": [1, 99], "impute": "knn"}}, "quantiles.*knn"),
        ({"validation": {"leave_one_site_out": True}}, "leave_one_site_out"),
        ({"models": {"m": DP_SGD}, "privacy": {"epsilon": 1, "noise": "shared"}}, "private_gd"),
    ],
)
def test_what_has_no_private_form_is_refused_before_the_start(change, message):
    with pytest.raises(InputError, match=message):
        synthetic.parse(secret() | change)


def test_clipped_gradients_equal_opacus():
    rng, network = np.random.default_rng(0), Network((6, 9, 4, 1))
    weights, inputs = rng.normal(0, 0.6, (1, network.size)).astype("f"), np.ones((1, 1, 40, 7), "f")
    inputs[..., :-1], truth = (
        rng.normal(size=(40, 6)),
        rng.integers(0, 2, (1, 1, 1, 40)).astype("f"),
    )
    model = GradSampleModule(torch_model(network, weights[0]), loss_reduction="sum")
    logits = model(torch.tensor(inputs[0, 0, :, :-1], requires_grad=True))[:, 0]
    torch.nn.functional.binary_cross_entropy_with_logits(
        logits, torch.tensor(truth.ravel()), reduction="sum"
    ).backward()
    samples = [parameter.grad_sample for parameter in model.parameters()]
    layers = (
        torch.cat([w, b[..., None]], 2) for w, b in zip(samples[::2], samples[1::2], strict=True)
    )
    each = torch.cat([layer.flatten(1) for layer in layers], 1).detach().numpy()
    lengths = np.linalg.norm(each, axis=1, keepdims=True)
    assert 0.2 < (lengths > 2).mean() < 0.8
    for row, expected in enumerate(each * np.minimum(1, 2 / lengths)):
        batch = Batches(inputs, truth, np.eye(40, dtype="f")[row].reshape(truth.shape))
        clipped_gradient = Stack(network, 1, 40).gradient(weights, [batch], clip=2)
        np.testing.assert_allclose(clipped_gradient[0], expected, atol=1e-5)


def test_randomness_has_the_right_distributions():
    randomness = Randomness(b"secret")
    assert stats.kstest(randomness.normal((50_000,)), "norm").pvalue > 0.01
    taken = randomness.poisson_sample(200_000, 0.1)
    assert stats.binomtest(len(taken), 200_000, 0.1).pvalue > 0.01
    assert stats.binomtest(int((np.diff(taken) == 1).sum()), len(taken), 0.1).pvalue > 0.01


@pytest.mark.parametrize("identified", [True, False])
def test_one_more_patient_moves_nobody_elses_split(identified):
    frame = pd.concat([synthetic.patients(150, 0)] * 2).assign(id=range(300))
    parsed = synthetic.parse(secret(**{"id": "id"} if identified else {}))
    more = pd.concat([synthetic.patients(1, 5).assign(id=-1), frame])
    before, after = (parsed.draw_roles(read_rows(parsed, f), b"s")[0] == 0 for f in (frame, more))
    np.testing.assert_array_equal(before, after[1:])
    assert 0.2 < before.mean() < 0.4


def visits(extreme):
    """A site's rows; with one more patient, of twelve extreme rows, if asked."""
    frame = synthetic.patients(200, 0).assign(id=range(200))
    planted = frame[:12].assign(id=extreme, age=120, lab=-10, died=[1] * 11 + [0])
    return pd.concat([frame, planted]) if extreme else frame


@pytest.mark.parametrize("noise", ["own", "shared"])
def test_no_patient_moves_any_answer_past_its_sensitivity(noise):
    asked = []
    table = secret({k: m for k, m in ALL_KINDS.items() if k != "sgd"}, noise=noise, id="id")
    bench, _ = conducted(
        table, {"A": visits(0)}, lambda s, m, r: asked.append(Envelope.read(m)) or r
    )
    releases, moved = plan(bench.study), set()
    for planted in range(1000, 1008):
        pair = [Bench(table, {"A": visits(extreme)}) for extreme in (0, planted)]
        for one in pair:
            one.sites["A"].hospital.join(["A"])
        for letter in (letter for letter in asked if letter.stage):
            release = releases[letter.stage, letter.kind]
            method, request = release.method, letter.open(release.request)
            without, within = (method.answer(request, b.sites["A"].hospital.site) for b in pair)
            distance = math.sqrt(sum(np.square(within[k] - without[k]).sum() for k in without))
            assert distance <= (release.request.sensitivity(bench.study) or 0) * (1 + 1e-4)
            moved |= {release.request} if distance > 0.01 else set()
    assert moved == {release.request for release in releases.values() if release.size}


def every_request(kind=Request):
    return {
        request_type
        for subclass in kind.__subclasses__()
        for request_type in (subclass, *every_request(subclass))
    }


def test_no_request_can_leave_a_private_study_uncharged(monkeypatch):
    exact, seen, noises = [], set(), {}
    protect = protection.protect

    def spy(hospital, release, request, answer, digest):
        assert ledger.spent(hospital.store) == (1, 1e-5)
        exact.append((release, answer, protect(hospital, release, request, answer, digest)))
        return exact[-1][2]

    monkeypatch.setattr(protection, "protect", spy)
    conducted(secret(noise="shared"), hospitals((300,)))
    bench, _ = conducted(secret(ALL_KINDS), hospitals((300,)))
    for release, answer, body in exact:
        seen.add(release.request)
        if release.size and not release.request.noised_in_steps:
            clear = release.request.release == "each"
            words = None if clear else np.frombuffer(body, "<u8")
            sent = (
                arrays.from_bytes(body) if clear else secure_sum.from_fixed(words, release.shapes)
            )
            added = np.concatenate([(sent[key] - answer[key]).ravel() for key in answer])
            noises.setdefault(release.request, []).extend(added / release.noise)
            assert np.abs(added).max() > release.noise / 10
    assert min(stats.kstest(noise, "norm").pvalue for noise in noises.values()) > 1e-3

    hospital = bench.sites["A"].hospital
    for kind in every_request() - seen:
        assert not any(release.request is kind for release in hospital.plan.values())
        refusal = put(bench, bench.hello, kind=kind.wire_name, stage="training.m.0")
        assert refusal is Refusal.UNPLANNED
        smuggled = Release(Census(bench.study), kind, 1, {"x": (1,)})
        with pytest.raises(RefusedError, match="without noise"):
            protect(hospital, smuggled, Request(stage=""), {"x": np.ones(1)}, b"")


def test_local_steps_carry_the_accounted_noise():
    model = {"type": "mlp", "hidden": [1000], "rounds": 1, "batch_size": 20, "learning_rate": 0.01}
    _, findings = conducted(secret({"m": model}, epsilon=0.1), hospitals((4000,)))
    (site,) = findings.results.to_json()["privacy"]["sites"].values()
    multiplier, rate, steps = site["history"][-1].values()
    parsed = synthetic.parse(secret({"m": model}))
    start = next(parsed.fitting("m")).first_weights(findings.history.scaling)
    expected = 0.01 * multiplier * math.sqrt(steps) / (findings.history.scaling.sites[0] * rate)
    assert np.std(findings.history.parameters("m") - start) == pytest.approx(expected, rel=0.15)


def lower_bound(trials=1500):
    """An attack on the planted patient's presence, as a 95% lower bound on epsilon."""
    table = secret(
        {"m": {"type": "logistic", "rounds": 1, "clip": 0.1}}, split=synthetic.FIXED, repeats=1
    )
    frame = synthetic.patients(60, 0).assign(split="train")
    worlds = frame, pd.concat([frame, frame[:1].assign(age=120, lab=10, died=0)])
    counts, sent = np.full((1, 1, 2, 2), 30.0), []
    for rows in worlds:
        bench = Bench(table, {"A": rows})
        bench.grid.roll.agree_keys()
        assert put(bench, requests.Sizes(stage="private_census", patients=counts)) is None
        hospital = bench.sites["A"].hospital
        release = hospital.plan["training.m.0", "NoisyGradient"]
        request = release.request(
            stage="", weights=np.zeros((1, 5), "f"), shares=np.ones(1), clip=0.1
        )
        answer = release.method.answer(request, hospital.site)
        replies = []
        for trial in range(trials):
            digest = trial.to_bytes(4)
            protection.charge(hospital, digest)
            replies.append(protection.protect(hospital, release, request, answer, digest))
        sent.append(
            (answer["change"][0], np.frombuffer(b"".join(replies), "<i8").reshape(-1, 5) / 2**32)
        )
    (absent, without), (present, within) = sent
    direction, bounds = present - absent, [0]
    for threshold in (present @ direction, (present + absent) @ direction / 2):
        hits, alarms = (int((s @ direction > threshold).sum()) for s in (within, without))
        least = stats.binomtest(hits, trials).proportion_ci(0.975).low
        most = stats.binomtest(alarms, trials).proportion_ci(0.975).high
        bounds.append(math.log((least - 1e-5) / most))
    return max(bounds)


def test_an_audit_passes_and_catches_less_noise_or_no_clipping(monkeypatch):
    from fedcohort_strategies.designs.private import budget

    epsilon_bounds = {"as built": lower_bound()}
    with monkeypatch.context() as patch:
        multiplier = budget.multiplier
        patch.setattr(budget, "multiplier", lambda *given: multiplier(*given) / 10)
        epsilon_bounds["a tenth of the noise"] = lower_bound()
    with monkeypatch.context() as patch:
        patch.setattr(Stack, "_clip", lambda self, _, weight, clip: self._deltas[0].mul_(weight))
        epsilon_bounds["no clipping"] = lower_bound()
    print(epsilon_bounds)
    assert epsilon_bounds.pop("as built") < 1 < min(epsilon_bounds.values())


def first_counts(bench):
    (message,) = envelope.address(requests.NoisyCounts(stage="private_census"), [2])
    envelope.stamp(message, bench.grid.roll.keying)
    return arrays.from_bytes(envelope.body_of(bench.sites["A"](message)))["patients"]


def test_noise_repeats_for_the_same_answer_and_for_no_other():
    sites, noises = hospitals(), []
    for rows in (sites["A"], sites["A"][:-1]):
        bench = Bench(secret(epsilon=0.1), sites | {"A": rows})
        rekey(bench)
        noises.append(first_counts(bench))
        rekey(bench)
        np.testing.assert_array_equal(first_counts(bench), noises[-1])
        assert ledger.spent(bench.sites["A"].hospital.store) == (0.1, 1e-5)
    assert (np.abs(noises[0] - noises[1]) > 1).all()


def test_a_coordinator_cannot_ask_for_less_noise_or_for_another_run():
    bench, _ = conducted(secret(), hospitals())
    counts = requests.NoisyCounts(stage="private_census")
    fields = '{"stage":"private_census","round":0,"noise":0.1}'
    assert put(bench, counts, fields=fields) is Refusal.UNPLANNED
    weaker = synthetic.parse(secret(epsilon=50)).canonical
    assert put(bench, bench.hello.model_copy(update={"study": weaker})) is Refusal.STUDY
    assert put(bench, bench.hello.model_copy(update={"run": "1" * 16})) is Refusal.SPENT
    assert greetings(bench, "A")


@pytest.mark.parametrize(
    ("policy", "table"),
    [
        (Policy(require_privacy=True), study()),
        (Policy(lifetime_epsilon=5), study()),
        (Policy(lifetime_delta=1e-6), secret()),
        (Policy(), secret(noise="shared")),
    ],
)
def test_a_policy_can_demand_privacy_and_refuse_shared_noise(policy, table):
    bench = Bench(table, hospitals())
    bench.sites["A"].hospital.policy = policy
    assert put(bench, bench.hello) is Refusal.POLICY


def test_shared_noise_is_that_of_one_curator():
    errors = {}
    for noise in ("own", "shared"):
        table = secret({"m": {"type": "logistic", "rounds": 1}}, noise=noise, repeats=200)
        bench, _ = conducted(table, hospitals((40,) * 9))
        rekey(bench)
        release = bench.grid.plan["training.m.0", "NoisyGradient"]
        for responder in bench.sites.values():
            responder.hospital.store.forget_answers(bench.study.digest)
        request = release.request(
            stage="training.m.0", weights=np.zeros((200, 5), "f"), shares=np.ones(9), clip=1e5
        )
        (total,) = bench.grid.send_and_receive(envelope.address(request, [2]))
        errors[noise] = arrays.from_bytes(envelope.body_of(total))["change"].std() / release.noise
    assert errors == pytest.approx({"own": 3, "shared": 1}, rel=0.1)


def test_intervals_include_the_noise_and_swamped_metrics_are_withheld():
    sites = hospitals((3000, 2000, 30))
    metrics_by_epsilon = [
        run(secret(epsilon=e), sites).results["models"]["m"]["metrics"] for e in (0.5, 50)
    ]
    widths = [
        m["federated"]["all"]["auroc"]["high"] - m["federated"]["all"]["auroc"]["low"]
        for m in metrics_by_epsilon
    ]
    assert widths[0] > 1.5 * widths[1]
    assert metrics_by_epsilon[0].keys() == {"federated"}
    assert not any(metrics_by_epsilon[0]["federated"]["sites"]["C"].values())
    exact = run(study(), sites).results
    for name in ("auroc", "accuracy", "sensitivity", "f1"):
        assert metrics_by_epsilon[1]["federated"]["all"][name]["mean"] == pytest.approx(
            metric(exact, name), abs=0.04
        )
    precision = metrics_by_epsilon[1]["federated"]["all"]["auprc"]["mean"]
    assert precision == pytest.approx(metric(exact, "auprc", scope="within"), abs=0.04)


def test_the_trade_off_is_one_command(tmp_path):
    arguments = write_study(tmp_path, secret(repeats=5), hospitals())
    done = cli("simulate", *arguments, "--epsilons=8,0.05", "--out", tmp_path / "run")
    assert done.returncode == 0, done.stderr
    table = pd.read_csv(tmp_path / "run" / "tables" / "tradeoff.csv")
    areas = table.AUROC.str[:5].astype(float)
    assert table.Epsilon.tolist() == [0.05, 8, math.inf]
    assert areas[0] + 0.05 < areas[1] == pytest.approx(areas[2], abs=0.04)
    assert "what-if" in (tmp_path / "run" / "report.html").read_text()


def test_the_ledger_survives_a_kill_and_caps_the_next_study(deploy, tmp_path):
    table = secret({"m": {"type": "logistic", "rounds": 600}}, repeats=20, compare=["local"])
    deployment = deploy(table, hospitals((300, 200)))
    deployment.allow_two_sites("lifetime_epsilon = 1.5")
    server, a, b = deployment.server(), *map(deployment.client, "AB")
    server.says("Training m")
    until(lambda: len(deployment.audit("A")) > 20)
    for victim in (a, server):
        victim.kill()
        victim.start()
    for party in (server, a, b):
        party.ends(0)
    assert [entry.kind for entry in deployment.audit("A")].count("Charge") == 1
    assert "spent in all: epsilon 1," in cli("audit", deployment.kit("A")).stdout
    assert not any("what-if" in note for note in deployment.results()["notes"])
    assert '"local"' in next(deployment.kit("A").glob("results/*/results.json")).read_text()

    write_study(tmp_path, table | {"name": "second"}, {})
    checked = cli(
        "check", tmp_path / "study.toml", tmp_path / "A.csv", "--kit", deployment.kit("A")
    )
    assert (checked.returncode, "at epsilon 1 and" in checked.stdout) == (2, True)
    server, a = deployment.server(out="second"), deployment.client("A")
    a.ends(2)
    assert "passes lifetime_epsilon = 1.5" in a.text
