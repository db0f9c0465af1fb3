"""Outcomes with more than two classes."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import accuracy_score, log_loss, roc_auc_score

from graded_outcome import CLASSES, graded
from processes import cli
from synthetic import FIXED, design, estimates, metric, pool, run, standardised


def test_maximum_likelihood_equals_statsmodels():
    table, sites = graded({"m": {"type": "logistic", "l2": 0}})
    results, frame = run(table, sites).results, pool(sites)
    inputs = sm.add_constant(design(table, frame))
    fit = sm.MNLogit(frame.fate.map(CLASSES.index), inputs).fit(disp=0, tol=1e-13)
    assert estimates(results).index[[0, 6]].tolist() == ["ward: (intercept)", "died: age"]
    np.testing.assert_allclose(estimates(results), fit.params.T.to_numpy().ravel(), atol=1e-5)
    errors = estimates(results, key="std_error")
    np.testing.assert_allclose(errors, fit.bse.T.to_numpy().ravel(), rtol=1e-3)


@pytest.mark.parametrize(("l1", "l2"), [(0, 1), (6, 0)])
def test_risks_and_metrics_equal_scikit_learn(l1, l2):
    table, sites = graded({"m": {"type": "logistic", "l1": l1, "l2": l2}}, split=FIXED)
    finished, frame = run(table, sites), pool(sites)
    test, outcome = frame.split == "test", frame.fate.map(CLASSES.index)
    inputs = standardised(design(table, frame), ~test)
    reference = LogisticRegression(
        alpha=l1 + l2, l1_ratio=l1 / (l1 + l2), solver="saga", tol=1e-11, max_iter=100_000
    )
    risks = reference.fit(inputs[~test], outcome[~test]).predict_proba(inputs[test])
    np.testing.assert_allclose(finished.models["m"].risk(frame[test]), risks, atol=1e-5)
    expected = {
        "auroc": roc_auc_score(outcome[test], risks, multi_class="ovr"),
        "accuracy": accuracy_score(outcome[test], risks.argmax(axis=1)),
        "log_loss": log_loss(outcome[test], risks),
    }
    for name, value in expected.items():
        assert metric(finished.results, name) == pytest.approx(value, abs=1e-4)


def test_an_mlp_keeps_up_and_predict_writes_a_column_a_class(tmp_path):
    models = {
        "m": {"type": "mlp", "personalise": "fine_tune"},
        "lr": {"type": "logistic", "balance": "oversample"},
    }
    table, sites = graded(models, compare=["local", "pooled"])
    finished = run(table, sites, out=tmp_path / "run")
    for arm in ("federated", "pooled", "personalised"):
        mlp_log_loss = metric(finished.results, "log_loss", "m", arm)
        assert mlp_log_loss == pytest.approx(metric(finished.results, "log_loss", "lr"), abs=0.02)
    assert set(finished.models["m"].predict(sites["A"])) == set(CLASSES)
    sites["A"].to_csv(tmp_path / "in.csv")
    cli("predict", tmp_path / "run/models/m", tmp_path / "in.csv", "--out", tmp_path / "out.csv")
    risks = pd.read_csv(tmp_path / "out.csv")
    assert risks.columns.tolist() == ["risk_home", "risk_ward", "risk_died"]
    np.testing.assert_allclose(risks.sum(axis=1), 1)


@pytest.mark.parametrize("seed", range(3))
def test_a_small_sites_separated_baseline_does_not_end_the_run(seed):
    options = {"repeats": 20, "seed": seed, "compare": ["local"]}
    table, sites = graded({"m": {"type": "logistic", "l2": 0}}, (300, 300, 20, 15), **options)
    assert metric(run(table, sites).results, arm="local") > 0.6
