"""Each averaging strategy against a plain loop over sites and replicates."""

import numpy as np
import pytest
import torch
from torch.nn.functional import binary_cross_entropy_with_logits

import public
import synthetic
from bench import Bench
from fedcohort_client.policy import Policy
from fedcohort_core.protocol.refusals import Refusal
from fedcohort_core.site.splits import generator
from rogue import put
from synthetic import hospitals, metric, run, study
from torch_twins import flat, torch_model

RATE, WHOLE = 0.03, {"local_epochs": 3, "batch_size": 10_000}


def gradient(network, weights, rows):
    model = torch_model(network, weights)
    binary_cross_entropy_with_logits(model(rows[0]), rows[1]).backward()
    for parameter in model.parameters():
        parameter.data = parameter.grad
    return flat(model)


def reference(settings, network, weights, sites):
    strategy, sizes = settings["strategy"], np.array([len(rows[0]) for rows in sites])
    m, v, controls = 0, 1e-6, np.zeros((len(sites), len(weights)))
    for round in range(settings["rounds"]):
        shares, trained = sizes.astype(float), []
        if "site_fraction" in settings:
            shares *= generator(b"", 0, "sites", "m", round).permutation(3) < 2
        for rows, control in zip(sites, controls, strict=True):
            site_weights = torch.tensor(weights)
            kind = torch.optim.Adam if settings.get("optimizer") == "adam" else torch.optim.SGD
            optimiser = kind([site_weights], lr=RATE)
            for _ in range(settings.get("local_epochs", 1)):
                step = gradient(network, site_weights.numpy(), rows) + settings.get("mu", 0) * (
                    site_weights.numpy() - weights
                )
                site_weights.grad = torch.tensor(step - control + np.average(controls, 0, sizes))
                optimiser.step()
            trained.append(site_weights.numpy())
        if strategy == "scaffold":
            controls = np.array([gradient(network, weights, rows) for rows in sites])
        change = np.average(trained, 0, shares) - weights
        if strategy in ("fedadam", "fedyogi"):
            m = 0.9 * m + 0.1 * change
            v -= 0.01 * (
                v - change**2 if strategy == "fedadam" else change**2 * np.sign(v - change**2)
            )
            change = 0.02 * m / (np.sqrt(v) + 1e-3)
        weights = weights + change
    return weights


@pytest.mark.parametrize(
    "settings",
    [
        {"strategy": "fedavg", **WHOLE},
        {"strategy": "fedavg", "optimizer": "adam", **WHOLE},
        {"strategy": "fedavg", "site_fraction": 0.6, **WHOLE},
        {"strategy": "fedsgd"},
        {"strategy": "fedprox", "mu": 2.0, **WHOLE},
        {"strategy": "fedadam", **WHOLE},
        {"strategy": "fedyogi", **WHOLE},
        {"strategy": "scaffold", **WHOLE},
    ],
    ids=lambda settings: "-".join(map(str, settings.values())),
)
def test_a_strategy_equals_its_plain_reference(settings):
    settings = settings | {"rounds": 4, "learning_rate": RATE}
    bench = Bench(study({"m": {"type": "mlp", "hidden": [5], **settings}}), hospitals())
    scaling, trained_weights = bench.train()
    method = bench.study.models["m"].trainer(bench.study, "m")
    for r, start in enumerate(method.first_weights(scaling)):
        sites = []
        for site in (responder.hospital.site for responder in bench.sites.values()):
            training = site.roles[r] > 0
            sites.append(
                (torch.tensor(site.inputs(r, training)), torch.tensor(site.truth[training]))
            )
        expected = reference(settings, method.network, start.astype(float), sites)
        tolerance = 1e-4 if "optimizer" in settings else 3e-6
        np.testing.assert_allclose(trained_weights[r], expected, atol=tolerance)


def test_fedprox_without_its_term_is_fedavg():
    models = synthetic.QUICK_MLP, synthetic.QUICK_MLP | {"strategy": "fedprox", "mu": 0}
    plain, proximal = (Bench(study({"m": model}), hospitals()).train()[1] for model in models)
    np.testing.assert_array_equal(plain, proximal)


STRATEGIES = "fedavg", "fedsgd", "fedprox", "fedadam", "fedyogi", "scaffold", "fedma"


@pytest.mark.slow
def test_with_no_settings_each_keeps_up_with_logistic_regression_on_mexico(public_data):
    models = {name: {"type": "mlp", "strategy": name} for name in STRATEGIES}
    table, sites = public.mexico(public_data, models | {"m": synthetic.LOGISTIC})
    table["validation"]["repeats"] = 2
    results = run(table, sites).results
    aurocs = {name: metric(results, model=name) for name in table["models"]}
    print(aurocs)
    assert min(aurocs.values()) > aurocs["m"] - 0.015


@pytest.mark.slow
def test_with_no_settings_each_keeps_up_on_synthetic_sites():
    models = {name: {"type": "mlp", "strategy": name} for name in STRATEGIES}
    results = run(study(models | {"m": synthetic.LOGISTIC}), hospitals((900, 600, 100))).results
    assert min(metric(results, model=name) for name in models) > metric(results) - 0.015


@pytest.mark.slow
def test_the_best_reaches_0_795_on_flambys_split(public_data):
    table, sites = public.flamby(
        public_data, {n: {"type": "mlp", "strategy": n} for n in STRATEGIES}
    )
    accuracies = []
    for seed in range(10):
        table["validation"]["seed"] = seed
        results = run(table, sites).results
        accuracies.append([metric(results, "accuracy", name) for name in STRATEGIES])
    print(dict(zip(STRATEGIES, np.mean(accuracies, axis=0).round(4).tolist(), strict=True)))
    assert np.mean(accuracies, axis=0).max() >= 0.795


@pytest.mark.parametrize("exposing", [{"strategy": "fedma"}, {"site_fraction": 0.5}])
def test_a_policy_refuses_methods_that_show_one_sites_model(exposing):
    bench = Bench(study({"m": synthetic.QUICK_MLP | exposing}), hospitals())
    bench.sites["A"].hospital.policy = Policy()
    assert put(bench, bench.hello) is Refusal.POLICY
