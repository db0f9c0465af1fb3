"""The published equation: imputed terms, splines, standard errors and odds ratios."""

import logging

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy.special import expit

import fedcohort
import synthetic
from fedcohort_strategies.regression import coefficients
from pooled_fits import published_terms
from synthetic import design, estimates, harrell, hospitals, number, pool, run, study

PLAIN = {"m": {"type": "logistic", "l2": 0}}
INTERACTIONS = {"preprocessing": {"interactions": [["age", "ward"], ["lab", "age"]]}}


def with_gaps(sites, share=0.2):
    random = np.random.default_rng(0)
    for frame in sites.values():
        for column in ("age", "ward"):
            frame.loc[random.random(len(frame)) < share, column] = np.nan
    return sites


@pytest.mark.parametrize("spline", [{}, {"spline": 4}, {"spline": [45, 55, 60, 66, 75]}], ids=str)
def test_features_are_imputed_before_their_terms_are_built(spline):
    table = study(PLAIN, {"age": number(0, 120, **spline)}, repeats=1) | INTERACTIONS
    sites = with_gaps(hospitals((900, 600, 500)))
    sites["C"] = sites["C"].dropna()
    finished, frame = run(table, sites), pool(sites)
    model = finished.results["models"]["m"]
    terms = published_terms(table, frame, model, design(table, frame).mean())
    fit = sm.Logit(frame.died, terms).fit(disp=0, tol=1e-13)
    np.testing.assert_allclose(estimates(finished.results), fit.params, atol=1e-5, rtol=0)
    np.testing.assert_allclose(estimates(finished.results, key="std_error"), fit.bse, rtol=1e-3)
    by_hand = published_terms(table, frame, model, model["imputed"]) @ estimates(finished.results)
    np.testing.assert_allclose(finished.models["m"].risk(frame), expit(by_hand), atol=1e-9)


def test_a_missing_age_has_the_risk_of_the_imputed_age_in_a_private_network():
    table = study({"m": {"type": "mlp", "hidden": [4], "rounds": 3}}, repeats=1) | INTERACTIONS
    table["features"]["age"] = number(0, 120, fill=61, spline=[45, 60, 75])
    model = run(table | {"privacy": {"epsilon": 20}}, with_gaps(hospitals())).models["m"]
    patients = pd.DataFrame({"age": [np.nan, 61], "lab": 1.5, "ward": "icu"})
    assert np.ptp(model.risk(patients)) < 1e-12


def test_harrells_formula_gives_the_risks_of_three_classes_with_tied_knots():
    sites = {
        name: frame.assign(died=frame.died + (frame.index % 3 == 0), lab=frame.lab.clip(lower=0))
        for name, frame in hospitals().items()
    }
    table = study(features={"lab": number(spline=5)}, repeats=1)
    finished = run(table | {"outcome": {"column": "died", "classes": [0, 1, 2]}}, sites)
    frame, knots = pool(sites), finished.results["models"]["m"]["knots"]["lab"]
    terms = design(table, frame).join(harrell(frame.lab, knots)).assign(**{"(intercept)": 1.0})
    assert len(knots) == 4
    logits = np.zeros((len(frame), 3))
    for name, estimate in estimates(finished.results).items():
        outcome, term = name.split(": ")
        logits[:, int(outcome)] += estimate * terms[term]
    risks = np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)
    np.testing.assert_allclose(finished.models["m"].risk(frame), risks, atol=1e-9)


def test_only_terms_that_mean_something_have_odds_ratios():
    table = study(features={"lab": number(spline=3)}, repeats=1)
    table["preprocessing"] = {"interactions": [["age", "ward"]]}
    model = run(table, hospitals()).results["models"]["m"]
    assert list(model["odds_ratios"]) == ["age", "age:ward=surgical", "age:ward=icu"]
    assert model["without_odds_ratio"]["ward=icu"] == 'it is the effect where "age" is 0'
    assert model["without_odds_ratio"]["lab"] == model["without_odds_ratio"]["lab'"]
    age = model["coefficients"]["age"]
    expected = np.exp(age["estimate"] + 1.959964 * age["std_error"] * np.array([0, -1, 1]))
    assert list(model["odds_ratios"]["age"].values()) == pytest.approx(expected)


def visits(sites):
    random = np.random.default_rng(0)
    for name, frame in sites.items():
        rows = frame.index.repeat(random.integers(1, 25, len(frame)))
        frame = frame.assign(id=[f"{name}{row}" for row in frame.index]).loc[rows]
        sites[name] = frame.assign(lab=frame.lab + random.normal(0, 0.3, len(rows)))
    return sites


@pytest.mark.parametrize("classes", [2, 3])
def test_standard_errors_are_clustered_by_patient(classes):
    sites, table = visits(hospitals((150, 100, 80))), study(PLAIN, id="id", repeats=1)
    if classes == 3:
        sites = {n: f.assign(died=f.died + (f.index % 3 == 0)) for n, f in sites.items()}
        table["outcome"] = {"column": "died", "classes": [0, 1, 2]}
    results, frame = run(table, sites).results, pool(sites)
    model = (sm.Logit if classes == 2 else sm.MNLogit)(
        frame.died, sm.add_constant(design(table, frame))
    )
    fit = model.fit(disp=0, cov_type="cluster", cov_kwds={"groups": frame.id.factorize()[0]})
    errors = estimates(results, key="std_error")
    np.testing.assert_allclose(errors, fit.bse.to_numpy().T.ravel(), rtol=5e-3)
    assert errors.min() > 2 * model.fit(disp=0).bse.to_numpy().min()
    assert results["models"]["m"]["standard_errors"] == "clustered"


def test_with_one_row_a_patient_an_identifier_changes_no_standard_error():
    sites = {name: frame.assign(id=frame.index) for name, frame in hospitals().items()}
    named, plain = (run(study(repeats=1, **more), sites).results for more in ({"id": "id"}, {}))
    np.testing.assert_allclose(estimates(named, key="std_error"), estimates(plain, key="std_error"))
    assert "PatientGradients" not in {release["kind"] for release in named["releases"]}


@pytest.mark.parametrize("penalty", [{}, {"l2": 30}, {"l1": 1}, {"balance": "weights"}], ids=str)
@pytest.mark.parametrize("rows_a_patient", [1, 2])
def test_a_penalty_does_not_hide_collinear_terms(penalty, rows_a_patient):
    sites = {
        name: frame.assign(ventilated=(frame.ward == "icu") * 1, id=frame.index // rows_a_patient)
        for name, frame in hospitals().items()
    }
    models = {"m": synthetic.LOGISTIC | penalty}
    table = study(models, {"ventilated": {"type": "category", "levels": [0, 1]}}, id="id")
    model = run(table, sites).results["models"]["m"]
    collinear = ["ward=icu", "ventilated=1"]
    assert model["without_odds_ratio"] == dict.fromkeys(collinear, coefficients.COLLINEAR)
    assert not any(model["coefficients"][term]["std_error"] for term in collinear)
    assert '"ward=icu", "ventilated=1" are duplicated or collinear' in model["cautions"][0]
    if not penalty:
        alone = run(study(models, id="id"), sites).results["models"]["m"]["odds_ratios"]
        assert model["odds_ratios"]["age"] == pytest.approx(alone["age"], rel=1e-3)


def test_closely_related_terms_keep_their_odds_ratios():
    sites = {n: f.assign(months=12 * f.age + f.index % 12) for n, f in hospitals().items()}
    model = run(study(features={"months": number(0, 2000)}), sites).results["models"]["m"]
    assert (model["without_odds_ratio"], model["cautions"]) == ({}, [])


OTHER_STRATEGIES = "fedsgd", "fedprox", "fedadam", "fedyogi", "scaffold"


@pytest.mark.parametrize(
    "strategy", ["fedavg", *(pytest.param(s, marks=pytest.mark.slow) for s in OTHER_STRATEGIES)]
)
def test_steps_reach_the_fit_of_a_rare_outcome(strategy):
    sites = hospitals((12_000, 8_000, 5_000), seed=3, intercept=-7.1)
    models = {"m": synthetic.LOGISTIC, "steps": {"type": "logistic", "strategy": strategy}}
    results = run(study(models, repeats=1), sites).results
    assert pool(sites).died.mean() < 0.004
    gaps = (estimates(results, "steps") - estimates(results)) / estimates(results, key="std_error")
    assert gaps.abs().max() < 0.35
    assert results["models"]["steps"]["odds_ratios"] == {}


def test_steps_that_fall_short_say_so():
    slow = {"type": "logistic", "strategy": "fedsgd", "learning_rate": 0.01}
    cautions = run(study({"m": slow}, repeats=1), hospitals()).results["models"]["m"]["cautions"]
    assert "still moving" in cautions[0]


def test_a_new_model_warns_of_no_gap(tmp_path, caplog):
    sites = with_gaps(hospitals())
    run(study(repeats=1) | INTERACTIONS, sites, out=tmp_path)
    with caplog.at_level(logging.WARNING):
        fedcohort.load_model(tmp_path / "models" / "m").risk(sites["A"])
    assert "saved by" not in caplog.text
