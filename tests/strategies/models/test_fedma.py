import numpy as np
import pytest
from sklearn.metrics import log_loss

import fedcohort
import public
import synthetic
from bench import Bench
from fedcohort_strategies.dense.learner import DenseLearner
from fedcohort_strategies.dense.network import Network
from fedcohort_strategies.dense.settings import Matching, network_of
from fedcohort_strategies.models.mlp.fedma import FedMa
from fedcohort_strategies.models.mlp.matching import match
from graded_outcome import graded
from synthetic import FIXED, hospitals, metric, pool, run, study


def test_the_published_test_vector():
    sites = np.array([[(2, 0), (0, 2)], [(0, 2.2), (1.8, 0)], [(2.2, 0), (-3, -3)]])
    shared, maps = match(list(sites), np.zeros(2), Matching(), 6, np.random.default_rng(0))
    theta = np.array([(1.5, 0), (0, 1.4), (-1.5, -1.5)])
    assert len(shared) == 3
    for assignment, expected in zip(maps, [(0, 1), (1, 0), (0, 2)], strict=True):
        np.testing.assert_allclose(shared[assignment], theta[list(expected)], atol=1e-12)


@pytest.mark.parametrize("hidden", [[6], [6, 5], [6, 5, 4]])
def test_permuted_copies_of_a_network_match_back_to_it(monkeypatch, hidden):
    rng, small = np.random.default_rng(0), Network((4, *hidden, 1))
    original = rng.normal(size=small.size)

    def permuted(self, site):
        permuted_weights, before = np.zeros((1, self.network.size), "f"), np.arange(4)
        for layer, source in zip(
            self.network.layers(permuted_weights[0]), small.layers(original), strict=True
        ):
            order = rng.permutation(len(source))
            layer[: len(order), : len(before)] = source[order][:, before]
            layer[: len(order), -1], before = source[order, -1], order
        return permuted_weights

    monkeypatch.setattr(FedMa, "_random_start", permuted)
    monkeypatch.setattr(DenseLearner, "train", lambda self, weights, *_: weights)
    model = {"type": "mlp", "hidden": hidden, "strategy": "fedma", "rounds": 2}
    table = study({"m": model | {"matching": {"variance": 1e-5}}}, split=FIXED)
    sites = synthetic.with_split(hospitals((100,) * 5))
    assert run(table, sites).results["models"]["m"]["widths"] == hidden
    bench, inputs = Bench(table, sites), rng.normal(size=(50, 4))
    matched_logits = network_of(bench.study, "m").logits(bench.train()[1][0], inputs)
    np.testing.assert_allclose(matched_logits, small.logits(original, inputs), rtol=1e-4, atol=1e-4)


def test_widths_grow_under_their_cap_with_odd_sites_and_predict_agrees(tmp_path):
    odd = {"one class": synthetic.patients(60, 7).assign(died=1), "tiny": synthetic.patients(4, 8)}
    sites = synthetic.with_split(hospitals() | odd)
    model = {"type": "mlp", "hidden": [8, 4], "strategy": "fedma"}
    model["matching"] = {"variance": 0.001, "gamma": 7, "growth": 2.5}
    table = study({"m": model, "lr": synthetic.LOGISTIC}, split=FIXED, compare=["local", "pooled"])
    results = run(table, sites, out=tmp_path).results
    first, second = results["models"]["m"]["widths"]
    assert (8 < first <= 20, 4 < second <= 10) == (True, True)
    assert metric(results) > metric(results, model="lr") - 0.03
    test = synthetic.covered(results, sites).query("split == 'test'")
    risk = fedcohort.load_model(tmp_path / "models" / "m").risk(test)
    assert metric(results, "log_loss") == pytest.approx(log_loss(test.died, risk), abs=1e-6)
    assert "own model" in (tmp_path / "report.html").read_text()


def test_a_class_may_be_absent_everywhere(tmp_path):
    models = {"m": {"type": "mlp", "hidden": [8], "strategy": "fedma"}, "lr": synthetic.LOGISTIC}
    table, sites = graded(models, compare=["local"])
    table["outcome"]["classes"] = [*table["outcome"]["classes"], "transferred"]
    finished = run(table, sites, out=tmp_path)
    assert metric(finished.results) > metric(finished.results, model="lr") - 0.02
    assert finished.models["m"].risk(sites["A"])[:, 3].mean() < 0.02


@pytest.mark.parametrize(
    "data", [public.flamby, pytest.param(public.mexico, marks=pytest.mark.slow)]
)
def test_one_pass_beats_averaging_independent_starts(public_data, data):
    model = {"type": "mlp", "hidden": [16], "rounds": 1, "local_epochs": 10, "l2": 0}
    table, sites = data(public_data, {"m": model | {"strategy": "fedma"}, "shared": model})
    if data is public.mexico:
        table, sites = table | {"validation": {"split": FIXED}}, synthetic.with_split(sites)
    test, losses = pool(sites).query("split == 'test'"), []
    for seed in range(10):
        table["validation"]["seed"] = seed
        bench = Bench(table, sites)
        (scaling, matched), (_, shared) = bench.train(), bench.train("shared")
        trained_sites = [responder.hospital.site for responder in bench.sites.values()]
        starts = [site.memory["training.m.0.0"]["weights"] for site in trained_sites]
        averaged = np.average(starts, 0, [(site.roles[0] > 0).sum() for site in trained_sites])
        rows = synthetic.read_rows(bench.study, test)
        risks = (
            bench.study.saved_model(name, weights[0], scaling).predictions(rows.values)
            for name, weights in (("m", matched), ("m", averaged), ("shared", shared))
        )
        losses.append([log_loss(rows.outcome, risk[:, 0]) for risk in risks])
    matched, averaged, shared = np.mean(losses, axis=0)
    print(f"FedMA {matched:.4f}, averaging {averaged:.4f}, from a shared start {shared:.4f}")
    assert matched < averaged
