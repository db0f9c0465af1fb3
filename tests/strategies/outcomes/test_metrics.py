"""Each metric, test and interval against a reference on the pooled rows."""

import numpy as np
import pytest
from scipy import stats
from sklearn import metrics as sk
from statsmodels.stats.meta_analysis import combine_effects

import public
from fedcohort_strategies.outcomes.classes.heterogeneity import random_effects
from fedcohort_strategies.outcomes.classes.metrics import METRICS
from pooled_fits import fitted_risk
from references import references
from synthetic import FIXED, hospitals, metric, pool, run, study, with_split


@pytest.mark.parametrize("threshold", ["prevalence", 0.3])
def test_every_metric_on_all_rows_in_subgroups_and_by_site(threshold):
    subgroups = ["ward", {"feature": "age", "cuts": [30, 60]}]
    table = study(split=FIXED, threshold=threshold, subgroups=subgroups)
    sites = with_split(hospitals((2400, 1500, 900), intercept=-1.5))
    finished, frame = run(table, sites), pool(sites)
    asked = frame.died[frame.split != "test"].mean() if threshold == "prevalence" else threshold
    threshold = finished.results["thresholds"]["positive"]
    assert threshold == pytest.approx(asked, abs=5e-5)
    model = finished.results["models"]["m"]

    def check(reported, rows, tolerance, withheld=()):
        test = rows[rows.split == "test"]
        expected = references(test.died.to_numpy(), finished.models["m"].risk(test), threshold)
        assert expected.keys() == METRICS.keys()
        assert {name for name in METRICS if not reported[name]} == set(withheld)
        for name in expected.keys() - withheld:
            allowed = max(tolerance, 1e-4 * (name == "auroc"))
            assert reported[name]["mean"] == pytest.approx(expected[name], abs=allowed), name
            assert reported[name]["low"] < reported[name]["mean"] < reported[name]["high"]

    check(model["metrics"]["federated"]["all"], frame, 1e-6, {"auprc"})
    check(model["subgroups"]["ward=icu"], frame[frame.ward == "icu"], 1e-6, {"auprc"})
    assert not any(model["subgroups"]["age=<30"].values())
    (host,) = finished.results["subgroups_with_remainder"]
    rows = (
        frame[frame.age < 60] if host == "age=30 to <60" else frame[~frame.age.between(30, 59.99)]
    )
    counted = {name for name in METRICS if not model["subgroups"][host][name]}
    assert not counted & {"auroc", "observed_expected", "log_loss", "calibration_slope"}
    check(model["subgroups"][host], rows, 1e-6, counted)
    for name, rows in sites.items():
        check(model["metrics"]["federated"]["sites"][name], rows, 5.1e-4)


def test_each_point_of_a_curve_is_exact():
    sites = with_split(hospitals((6000, 3000)))
    finished, test = run(study(split=FIXED), sites), pool(sites).query("split == 'test'")
    risk, curves = finished.models["m"].risk(test), finished.results["models"]["m"]["curves"]
    curves, outcome = curves["federated"]["positive"], test.died.to_numpy()
    assert len(curves["thresholds"]) > 25
    assert finished.results["thresholds"]["positive"] in curves["thresholds"]
    for at, threshold in enumerate(curves["thresholds"]):
        flagged = risk >= threshold
        hits, alarms = outcome[flagged].sum(), (1 - outcome[flagged]).sum()
        inside = flagged & (risk < [*curves["thresholds"], 1][at + 1])
        expected = {
            "roc": hits / outcome.sum(),
            "false_positive_rate": alarms / (1 - outcome).sum(),
            "precision_recall": hits / flagged.sum(),
            "net_benefit": (hits - alarms * threshold / (1 - threshold)) / len(risk),
            "predicted": risk[inside].mean(),
            "observed": outcome[inside].mean(),
        }
        assert {key: curves[key][at] for key in expected} == pytest.approx(expected, abs=5.1e-4)
    least, most = curves["auprc_between"]
    assert most - 0.08 < least <= sk.average_precision_score(outcome, risk) <= most


def test_average_precision_is_given_where_the_bins_fix_it():
    sites = with_split(hospitals((90_000, 60_000), intercept=1.5))
    finished, test = run(study(split=FIXED), sites), pool(sites).query("split == 'test'")
    expected = sk.average_precision_score(test.died, finished.models["m"].risk(test))
    assert metric(finished.results, "auprc") == pytest.approx(expected, abs=0.005)


def test_the_gain_is_paired_with_delongs_variance():
    table, sites = study(split=FIXED, compare=["local"]), with_split(hospitals((150, 900, 600)))
    finished, site_rows = run(table, sites), sites["A"]
    test = (site_rows.split == "test").to_numpy()
    died = site_rows.died[test].to_numpy() == 1
    risks = finished.models["m"].risk(site_rows)[test], fitted_risk(table, site_rows, test)[test]
    shared, alone = (np.sign(risk[died, None] - risk[~died]) / 2 for risk in risks)
    pairs = shared - alone
    variance = sum(pairs.mean(axis).var(ddof=1) / pairs.shape[1 - axis] for axis in (0, 1))
    gain = finished.results["models"]["m"]["gain"]["sites"]["A"]["auroc"]
    assert gain["mean"] == pytest.approx(pairs.mean(), abs=1e-4)
    assert gain["high"] - gain["mean"] == pytest.approx(1.96 * np.sqrt(variance), rel=0.05)


def test_a_left_out_site_is_scored_by_a_model_that_never_saw_it():
    table, sites = study(leave_one_site_out=True, compare=["local", "pooled"]), hospitals()
    results, frame = run(table, sites).results, pool(sites)
    site = np.repeat(list(sites), [len(rows) for rows in sites.values()])
    risk = np.concatenate([fitted_risk(table, frame, site == n)[site == n] for n in sites])
    left_out_metrics = results["models"]["m"]["metrics"]["left_out"]
    assert left_out_metrics["all"]["log_loss"]["mean"] == pytest.approx(
        sk.log_loss(frame.died, risk)
    )
    for name in sites:
        expected = sk.log_loss(sites[name].died, risk[site == name])
        assert left_out_metrics["sites"][name]["log_loss"]["mean"] == pytest.approx(
            expected, abs=5.1e-6
        )
    assert "leave_one_site_out" in results["notes"][0]
    assert metric(results) == metric(run(study(), sites).results)


def test_random_effects_equal_statsmodels():
    rng = np.random.default_rng(0)
    effect, variance = rng.normal(size=9), rng.uniform(0.05, 0.3, 9)
    expected = combine_effects(effect, variance, method_re="dl")
    mean, tau, reach = random_effects(effect, variance)
    assert (mean, tau**2) == pytest.approx((expected.mean_effect_re, expected.tau2))
    spread = np.sqrt(expected.tau2 + expected.var_eff_w_re)
    assert reach == pytest.approx(stats.t.ppf(0.975, 7) * spread)


def test_recalibration_narrows_the_spread_between_mexicos_states(public_data):
    table, sites = public.mexico(
        public_data, {"m": {"type": "logistic", "personalise": "recalibrate"}}
    )
    model = run(table, sites).results["models"]["m"]
    before, after = (
        model["heterogeneity"][a]["observed_expected"] for a in ("federated", "personalised")
    )
    assert after["largest"] - after["smallest"] < (before["largest"] - before["smallest"]) / 2
    assert model["personal_gain"]["within"]["log_loss"]["high"] < 0


def covered(rows, seed, repeats=20):
    """Whether the interval holds the saved model's AUROC on a large new sample; and its width."""
    table = study(repeats=repeats) | {"report": {"table_one": False}}
    finished = run(table, hospitals(rows, seed=3 * seed))
    new = pool(hospitals([30 * size for size in rows], seed=3 * 10**6))
    auroc = finished.results["models"]["m"]["metrics"]["federated"]["all"]["auroc"]
    truth = sk.roc_auc_score(new.died, finished.models["m"].risk(new))
    return auroc["low"] <= truth <= auroc["high"], auroc["high"] - auroc["low"]


@pytest.mark.slow
def test_the_auroc_interval_covers_the_truth():
    coverage = np.mean([covered((300, 200), seed)[0] for seed in range(500)])
    print("coverage", coverage)
    assert 0.9 <= coverage <= 0.99


def test_the_interval_does_not_shrink_away_with_repeats():
    assert covered((300, 200), 0, 490)[1] / covered((300, 200), 0, 20)[1] > 0.85
