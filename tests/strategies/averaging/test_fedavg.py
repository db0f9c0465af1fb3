import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn.metrics import roc_auc_score

import public
import synthetic
from fedcohort import FedcohortError
from synthetic import hospitals, metric, number, run, study


@pytest.mark.slow
def test_flamby_accuracy_over_ten_seeds(public_data):
    table, sites = public.flamby(public_data, {"m": {"type": "mlp"}})
    accuracies = []
    for seed in range(10):
        table["validation"]["seed"] = seed
        accuracies.append(metric(run(table, sites).results, "accuracy"))
    assert np.mean(accuracies) >= 0.79


def interacting(rows, seed):
    rng = np.random.default_rng(seed)
    frame = synthetic.patients(rows, seed).assign(other=rng.normal(size=rows))
    truth = 2.5 * frame.lab * frame.other
    return frame.assign(died=(rng.random(rows) < expit(truth)).astype(int), truth=truth)


@pytest.mark.parametrize(("rows", "gap"), [(500, 0.05), (20_000, 0.01)])
def test_the_default_mlp_learns_an_interaction(rows, gap):
    sites = {name: interacting(rows // 2, seed) for seed, name in enumerate("AB")}
    model = run(study({"m": {"type": "mlp"}}, {"other": number()}, repeats=1), sites).models["m"]
    new = pd.concat([interacting(5000, 9), interacting(5000, 10)])
    assert roc_auc_score(new.died, model.risk(new)) > roc_auc_score(new.died, new.truth) - gap


def test_no_arm_of_the_default_mlp_overfits():
    table = study({"m": {"type": "mlp"}, "lr": synthetic.LOGISTIC}, compare=["local", "pooled"])
    results = run(table, hospitals()).results
    for arm in ("federated", "local", "pooled"):
        assert metric(results, "log_loss", "m", arm) < metric(results, "log_loss", "lr", arm) + 0.03


def test_rounds_that_the_user_sets_are_run_in_full():
    results = run(study({"m": synthetic.QUICK_MLP | {"rounds": 230}}), hospitals()).results
    assert results["models"]["m"]["rounds"] == 230


def test_diverging_weights_are_an_error():
    with pytest.raises(FedcohortError, match=r"diverged.*learning_rate"):
        run(study({"m": synthetic.QUICK_MLP | {"learning_rate": 1e6}}), hospitals())
