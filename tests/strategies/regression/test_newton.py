import numpy as np
import pytest
from flwr.app import ArrayRecord
from sklearn.linear_model import LogisticRegression

import public
import synthetic
from bench import Bench
from fedcohort import InputError
from fedcohort_core.protocol import stages
from fedcohort_strategies.flower import MethodStrategy
from fedcohort_strategies.regression import newton
from pooled_fits import PLAIN, assert_equals_statsmodels
from synthetic import design, estimates, hospitals, number, pool, run, standardised, study


@pytest.mark.parametrize("data", [public.flamby, public.mexico])
def test_maximum_likelihood_equals_statsmodels(public_data, data):
    table, sites = data(public_data, PLAIN)
    results = run(table, sites).results
    assert not results["omitted_terms"]
    assert_equals_statsmodels(table, sites, results)
    assert results["models"]["m"]["rounds"] <= 30


@pytest.mark.parametrize("data", [public.flamby, public.mexico])
def test_ridge_equals_scikit_learn_in_every_replicate(public_data, data):
    table, sites = data(public_data, {"m": synthetic.LOGISTIC})
    table["validation"] = {"repeats": 20}
    frame, (scaling, weights) = pool(sites), Bench(table, sites).train()
    terms, outcome = design(table, frame), frame[table["outcome"]["column"]] > 0
    assert scaling.factor[0].all()
    tests = synthetic.tested(table, sites)
    for coefficients, test, is_used in zip(weights, tests, scaling.factor > 0, strict=True):
        reference = LogisticRegression(alpha=1, solver="newton-cholesky", tol=1e-12)
        reference.fit(standardised(terms, ~test)[~test] * is_used, outcome[~test])
        np.testing.assert_allclose(coefficients[:-1], reference.coef_[0], atol=1e-6)


def test_flamby_accuracy(public_data):
    results = run(*public.flamby(public_data, {"m": synthetic.LOGISTIC})).results
    assert synthetic.metric(results, "accuracy") >= 0.79


def test_a_level_or_a_whole_column_may_be_absent_at_one_site():
    sites = hospitals()
    sites["A"]["lab"] = np.nan
    sites["B"] = sites["B"][sites["B"].ward != "icu"]
    sites["C"].loc[::4, "ward"] = None
    assert_equals_statsmodels(study(PLAIN), sites, run(study(PLAIN), sites).results)


@pytest.mark.parametrize(
    ("centre", "spread", "declared"),
    [(1e9, 1e8, 2e9), (1e9, 1.0, 3e9), (3e-9, 1e-9, 1e-8), (3e-9, 1e-9, 1.0)],
)
def test_very_large_and_very_small_features(centre, spread, declared):
    sites = {n: f.assign(lab=centre + spread * f.lab) for n, f in hospitals().items()}
    table = study(PLAIN | {"net": synthetic.QUICK_MLP}, {"lab": number(-declared, declared)})
    results = run(table, sites).results
    assert_equals_statsmodels(table, sites, results, rtol=1e-5)
    plain = run(study({"net": synthetic.QUICK_MLP}), hospitals()).results
    loss = synthetic.metric(results, "log_loss", "net")
    assert loss == pytest.approx(synthetic.metric(plain, "log_loss", "net"), abs=1e-4)


def test_constant_and_rare_terms_are_left_out_and_named():
    sites = {n: f.assign(dose=0.1, flag=0, kind="usual") for n, f in hospitals().items()}
    sites["A"].loc[:3, ["flag", "kind"]] = [1, "odd"]
    features = {"dose": number(), "flag": number()}
    features["kind"] = {"type": "category", "levels": ["odd", "usual"]}
    table = study(PLAIN, features)
    results = run(table, sites).results
    assert results["omitted_terms"].keys() == {"dose", "flag", "kind=usual"}
    assert "constant" in results["omitted_terms"]["dose"]
    assert_equals_statsmodels(table, sites, results)


def test_a_duplicated_feature_is_named_or_shares_its_weight():
    sites = {n: f.assign(copy=f.lab) for n, f in hospitals().items()}
    with pytest.raises(InputError, match='"lab", "copy" are duplicated or collinear'):
        run(study(PLAIN, {"copy": number()}), sites)
    coefficients = estimates(run(study(features={"copy": number()}), sites).results)
    assert coefficients["lab"] == pytest.approx(coefficients["copy"], abs=1e-6)


def test_perfect_separation_is_named_or_penalised():
    sites = {n: f.assign(died=(f.lab > 0).astype(int)) for n, f in hospitals().items()}
    with pytest.raises(InputError, match="perfect separation"):
        run(study(PLAIN), sites)
    assert synthetic.metric(run(study(), sites).results) > 0.99


def test_a_level_that_always_has_the_outcome_is_named():
    sites = {n: f.assign(died=f.died | (f.ward == "icu")) for n, f in hospitals().items()}
    with pytest.raises(InputError, match=r'perfect separation.*"ward=icu"'):
        run(study(PLAIN), sites)


def test_rounds_that_the_user_sets_are_run_in_full():
    results = run(study({"m": {"type": "logistic", "rounds": 40}}), hospitals()).results
    assert results["models"]["m"]["rounds"] == 40
    short = run(study({"m": {"type": "logistic", "rounds": 4}}), hospitals()).results
    assert "not converged" in short["models"]["m"]["cautions"][0]


def test_chunks_of_replicates_give_the_same_results(monkeypatch):
    table = study({"m": synthetic.LOGISTIC, "net": synthetic.QUICK_MLP}, compare=["local"])
    whole = run(table, hospitals()).results
    monkeypatch.setattr(newton, "CURVATURE_VALUES", 60)
    monkeypatch.setattr(stages, "MESSAGE_VALUES", 60)
    chunked = run(table, hospitals()).results
    for model in table["models"]:
        assert chunked["models"][model]["rounds"] > whole["models"][model]["rounds"]
        for arm in ("federated", "local"):
            chunked_log_loss, expected = (
                synthetic.metric(r, "log_loss", model, arm) for r in (chunked, whole)
            )
            assert chunked_log_loss == pytest.approx(expected, abs=1e-5)


def test_it_runs_under_flowers_own_strategy_start():
    _, expected = Bench(study(), hospitals()).train()
    bench = Bench(study(), hospitals())
    method = bench.study.models["m"].trainer(bench.study, "m")
    strategy = MethodStrategy(method, method.start(bench.history))
    strategy.start(bench.grid, ArrayRecord(), num_rounds=30)
    np.testing.assert_array_equal(method.weights(strategy.state), expected)
