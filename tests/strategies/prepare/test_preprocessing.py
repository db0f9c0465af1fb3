import numpy as np
import pandas as pd
import patsy
import pytest
import statsmodels.api as sm
from sklearn.impute import KNNImputer
from sklearn.linear_model import LogisticRegression

import fedcohort
import synthetic
from bench import Bench
from fedcohort_client.sources import read_rows
from fedcohort_core.site.neighbours import Neighbours
from synthetic import (
    FIXED,
    design,
    harrell,
    hospitals,
    metric,
    number,
    pool,
    run,
    standardised,
    study,
)

PLAIN = {"m": {"type": "logistic", "l2": 0}}


def prepared(models=PLAIN, features=None, validation=None, **rules):
    return study(models, features, **validation or {}) | {"preprocessing": rules}


def gappy(sites, share=0.2):
    rng = np.random.default_rng(0)
    for frame in sites.values():
        for column in ("lab", "ward"):
            frame.loc[rng.random(len(frame)) < share, column] = np.nan
    return sites


def assert_fits_like(inputs, frame, finished, tmp_path=None, is_whole=True):
    expected = sm.Logit(frame.died, inputs).fit(disp=0, tol=1e-12).predict()
    model = fedcohort.load_model(tmp_path / "models/m") if tmp_path else finished.models["m"]
    # A row with an imputed value feels the rounding of the saved means.
    is_complete = frame.notna().all(axis=1).to_numpy() & is_whole
    np.testing.assert_allclose(model.risk(frame)[is_complete], expected[is_complete], atol=1e-5)
    np.testing.assert_allclose(model.risk(frame), expected, atol=1e-3)


def test_incomplete_rows_can_be_dropped_and_are_counted():
    sites = gappy(hospitals())
    sites["A"].loc[:4, "died"] = np.nan
    table = prepared(incomplete_rows="drop")
    finished, frame = run(table, sites), pool(sites).dropna()
    assert_fits_like(sm.add_constant(design(table, frame)), frame, finished)
    kept = len(sites["A"].dropna())
    site_counts = finished.results["sites"]["A"]
    assert (site_counts["rows"], site_counts["excluded"]) == (kept, round((300 - kept) / 5) * 5)


def test_a_feature_missing_too_often_is_dropped_with_its_interactions():
    sites = hospitals()
    sites["A"]["lab"] = np.nan
    results = run(prepared(max_missing=0.3, interactions=[["lab", "age"]]), sites).results
    assert list(results["omitted_terms"]) == ["lab", "lab:age"]
    assert "missing in over 30%" in results["omitted_terms"]["lab"]
    assert "lab" in synthetic.estimates(run(prepared(max_missing=0.5), sites).results)


def test_quantiles_are_those_of_each_replicates_training_rows():
    sites = gappy(hospitals())
    table = prepared(features={"age": number(0, 120, bins=3)}, outliers=[3, 96.5])
    bench, frame = Bench(table, sites), pool(sites)
    for replicate_quantiles, test in zip(
        bench.scaling().quantiles, synthetic.tested(table, sites), strict=True
    ):
        for value, (feature, share) in zip(
            replicate_quantiles, bench.study.encoding.targets, strict=True
        ):
            column = frame.iloc[~test, feature].dropna()
            expected = np.quantile(column, share, method="inverted_cdf")
            spread = np.subtract(*np.percentile(column, [75, 25]))
            assert value == pytest.approx(expected, abs=1e-3 * spread if feature else 1e-12)
            assert not feature or value not in set(column)


@pytest.mark.parametrize("action", ["clip", "missing"])
def test_outliers_are_cut_in_training_and_in_use(tmp_path, action):
    table, sites = prepared(outliers=[5, 95], outlier_action=action), hospitals()
    finished, frame = run(table, sites, out=tmp_path), pool(sites)
    terms = design(table, frame)
    for name, limits in finished.results["quantiles"].items():
        inside = terms[name].between(*limits.values())
        terms[name] = (
            terms[name].clip(*limits.values()) if action == "clip" else terms[name][inside]
        )
    inputs, is_whole = sm.add_constant(terms.fillna(terms.mean())), terms.notna().all(axis=1)
    assert_fits_like(inputs, frame, finished, tmp_path, is_whole.to_numpy())


@pytest.mark.parametrize(
    ("age", "formula"),
    [
        ({"bins": [50, 60.5]}, "pd.cut(age, [0, 50, 60.5, 200], right=False)"),
        ({"bins": 4}, "pd.cut(age, [0, *learnt, 200])"),
        (
            {"spline": [45, 58, 62, 75]},
            "cr(age, knots=[58, 62], lower_bound=45, upper_bound=75, constraints='center')",
        ),
        (
            {"spline": 3},
            "cr(age, knots=learnt[1:2], lower_bound=learnt[0], upper_bound=learnt[2], "
            "constraints='center')",
        ),
    ],
)
def test_bins_splines_and_interactions_span_what_patsy_spans(tmp_path, age, formula):
    table = prepared(features={"age": number(0, 120, **age)}, interactions=[["lab", "ward"]])
    finished, frame = run(table, hospitals(), out=tmp_path), pool(hospitals())
    learnt = list(finished.results["quantiles"].get("age", {}).values())
    names = patsy.EvalEnvironment([{"pd": pd, "learnt": learnt}])
    inputs = patsy.dmatrix(f"{formula} + lab * ward", frame, eval_env=names)
    assert_fits_like(inputs, frame, finished, tmp_path)


def test_missing_value_indicators():
    table, sites = prepared(missing_indicators=True), gappy(hospitals())
    finished, frame = run(table, sites), pool(sites)
    terms = design(table, frame)
    terms = terms.fillna(terms.mean()).assign(a=frame.lab.isna() * 1, b=frame.ward.isna() * 1)
    assert_fits_like(sm.add_constant(terms), frame, finished)
    assert "lab missing" in synthetic.estimates(finished.results)
    assert not finished.results["omitted_terms"]


def test_neighbours_equal_scikit_learns_on_the_training_rows():
    rng, names = np.random.default_rng(0), [f"x{index}" for index in range(6)]
    values = np.where(rng.random((300, 6)) < 0.15, np.nan, rng.normal(size=(300, 6)))
    table = prepared(impute="knn") | {"features": dict.fromkeys(names, number())}
    parsed, training = synthetic.parse(table), rng.random(300) < 0.7
    rows = read_rows(parsed, pd.DataFrame(values, columns=names).assign(died=0))
    filled = Neighbours(parsed, rows, [0, 300]).fill(training)
    np.testing.assert_allclose(filled[training], KNNImputer().fit_transform(values[training]))
    np.testing.assert_array_equal(filled[~training], values[~training])


@pytest.mark.parametrize("model", [synthetic.LOGISTIC, synthetic.QUICK_MLP])
def test_no_preprocessing_learns_from_a_test_row(model):
    rules = {"impute": "knn", "outliers": [1, 99], "missing_indicators": True, "max_missing": 0.5}
    balanced = {"m": model | {"balance": "oversample"}}
    table, sites = (
        prepared(balanced, {"age": number(0, 120, spline=4)}, **rules),
        gappy(hospitals()),
    )
    _, before = Bench(table, sites).train()
    rows = np.flatnonzero(synthetic.tested(table, sites)[2, :300])
    sites["A"].loc[rows, ["age", "lab", "ward"]] = [119, 9.5, "icu"]
    _, after = Bench(table, sites).train()
    assert np.abs(after[2] - before[2]).max() <= 1e-6


def test_with_neighbours_the_reported_metrics_are_the_saved_models():
    table = prepared(validation={"split": FIXED, "compare": ["pooled"]}, impute="knn")
    sites = synthetic.with_split(gappy(hospitals()))
    finished, test = run(table, sites), pool(sites).query("split == 'test'")
    brier = np.mean((finished.models["m"].risk(test) - test.died) ** 2)
    for arm in ("federated", "pooled"):
        assert metric(finished.results, "brier", arm=arm) == pytest.approx(brier, abs=1e-6)


@pytest.mark.parametrize("weights", [None, [0.05, 0.95]])
def test_class_weights_equal_scikit_learns_with_the_intercept_corrected(weights):
    model = {"type": "logistic", "balance": "weights", "class_weights": weights}
    table = study({"m": {key: value for key, value in model.items() if value}})
    sites = hospitals(intercept=-2.5)
    frame, weighted_model = pool(sites), run(table, sites).models["m"]
    ratio = np.array(weights or 1 / np.bincount(frame.died))
    inputs, each = standardised(design(table, frame)), ratio[frame.died]
    reference = LogisticRegression(solver="newton-cholesky", tol=1e-12)
    reference.fit(inputs, frame.died, sample_weight=each / each.mean())
    offset = reference.decision_function(inputs)
    refitted = sm.Logit(frame.died, np.ones(len(frame)), offset=offset).fit(disp=0)
    np.testing.assert_allclose(weighted_model.risk(frame), refitted.predict(), atol=1e-5)


@pytest.mark.parametrize("balance", ["oversample", "undersample", "weights"])
@pytest.mark.parametrize("kind", ["logistic", pytest.param("mlp", marks=pytest.mark.slow)])
def test_balanced_models_stay_calibrated(kind, balance):
    models = {"m": {"type": kind, "balance": balance}, "plain": {"type": kind}}
    results = run(study(models, compare=["local"]), hospitals((3000, 2000), intercept=-3.2)).results
    assert metric(results, "log_loss") != metric(results, "log_loss", "plain")
    for arm in ("federated", "local"):
        assert metric(results, "observed_expected", arm=arm) == pytest.approx(1, abs=0.15)
        assert metric(results, arm=arm) == pytest.approx(metric(results, model="plain"), abs=0.02)


@pytest.mark.parametrize("knots", [5, 7])
def test_a_spline_of_a_skewed_number_has_statsmodels_standard_errors(knots):
    sites = {name: frame.assign(lab=np.exp(frame.lab)) for name, frame in hospitals().items()}
    table = prepared(features={"lab": number(0, 100, spline=knots)})
    results, frame = run(table, sites).results, pool(sites)
    terms = design(table, frame).join(harrell(frame.lab, results["models"]["m"]["knots"]["lab"]))
    inputs = sm.add_constant(terms[synthetic.estimates(results).index[1:]])
    fit = sm.Logit(frame.died, inputs).fit(disp=0, tol=1e-7)
    np.testing.assert_allclose(synthetic.estimates(results, key="std_error"), fit.bse, rtol=1e-3)
