import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import accuracy_score, log_loss, roc_auc_score

import synthetic
from bench import Bench
from fedcohort import InputError
from pooled_fits import fitted_risk
from synthetic import FIXED, hospitals, metric, pool, run, study, with_split

REFERENCES = {
    "auroc": roc_auc_score,
    "accuracy": lambda outcome, risk: accuracy_score(outcome, risk > 0.5),
    "log_loss": log_loss,
}


def test_every_arm_and_scope_equals_scikit_learn():
    table, sites = study(compare=["local", "pooled"]), hospitals()
    results, frame = run(table, sites).results, pool(sites)
    site = np.repeat(list(sites), [len(rows) for rows in sites.values()])
    tests = synthetic.tested(table, sites)[1:]
    shared = [fitted_risk(table, frame, test) for test in tests]
    local = [
        np.concatenate([fitted_risk(table, sites[n], test[site == n]) for n in sites])
        for test in tests
    ]
    for arm, risks in {"federated": shared, "pooled": shared, "local": local}.items():
        arm_metrics = results["models"]["m"]["metrics"][arm]
        for name, reference in REFERENCES.items():

            def expected(rows, risks=risks, reference=reference):
                pairs = zip(tests & rows, risks, strict=True)
                return np.mean([reference(frame.died[t], risk[t]) for t, risk in pairs])

            each = [expected(site == n) for n in sites]
            sizes = [tests[:, site == n].sum() for n in sites]
            assert arm_metrics["all"][name]["mean"] == pytest.approx(
                expected(True), abs=3e-4 if name == "auroc" else 1e-6
            )
            assert arm_metrics["within"][name]["mean"] == pytest.approx(
                np.average(each, weights=sizes)
            )
            for n, value in zip(sites, each, strict=True):
                assert arm_metrics["sites"][n][name]["mean"] == pytest.approx(
                    value, abs=6e-4 if name == "auroc" else 1e-5
                )


@pytest.mark.parametrize(("intercept", "l2"), [(-0.5, 1), (-5.8, 1), (-5.8, 1e7)])
def test_the_auroc_of_all_rows_is_within_a_thousandth(intercept, l2):
    sites = with_split(hospitals((4000, 2500, 900), intercept=intercept))
    finished = run(study({"m": {"type": "logistic", "l2": l2}}, split=FIXED), sites)
    test = synthetic.covered(finished.results, sites).query("split == 'test'")
    assert intercept > -1 or test.died.mean() < 0.015
    expected = roc_auc_score(test.died, finished.models["m"].risk(test))
    assert metric(finished.results) == pytest.approx(expected, abs=1e-3)


@pytest.mark.slow
def test_a_shuffled_outcome_gives_an_auroc_near_a_half():
    rng = np.random.default_rng(0)
    sites = {n: f.assign(died=rng.permutation(f.died)) for n, f in hospitals((1500,) * 3).items()}
    table = study({"m": synthetic.LOGISTIC, "net": {"type": "mlp"}}, compare=["local", "pooled"])
    results = run(table, sites).results
    for model, model_results in results["models"].items():
        for arm in model_results["metrics"]:
            assert metric(results, "auroc", model, arm, "within") == pytest.approx(0.5, abs=0.04)


@pytest.mark.parametrize("model", [synthetic.LOGISTIC, {"type": "mlp", "hidden": [8]}])
def test_changing_a_test_row_moves_no_weight_of_its_split(model):
    table, sites = study({"m": model}), hospitals()
    _, before = Bench(table, sites).train()
    row = np.flatnonzero(synthetic.tested(table, sites)[2])[0]
    sites["A"].loc[row, ["age", "lab", "ward"]] = [119, np.nan, "icu"]
    _, after = Bench(table, sites).train()
    assert np.abs(after[2] - before[2]).max() <= 1e-6
    assert np.abs(after[0] - before[0]).max() > 1e-4


def test_results_do_not_depend_on_the_other_models():
    options = {"compare": ["local", "pooled"]}
    alone = run(study({"m": synthetic.QUICK_MLP}, **options), hospitals()).results
    models = {"a": synthetic.LOGISTIC, "b": synthetic.QUICK_MLP, "m": synthetic.QUICK_MLP}
    among = run(study(models, **options), hospitals()).results
    assert synthetic.timeless(alone["models"]["m"]) == synthetic.timeless(among["models"]["m"])
    reseeded = run(study({"m": synthetic.QUICK_MLP}, seed=1), hospitals()).results
    assert metric(reseeded) != metric(alone)


def test_splits_are_stratified_and_keep_a_patient_whole():
    frame = synthetic.patients(200, 0).assign(id=range(200))
    visits = pd.concat([frame, frame[:50], frame[:20]], ignore_index=True)
    tests = synthetic.tested(study(id="id"), {"A": visits})
    assert not tests[0].any()
    for test in tests[1:]:
        assert not set(visits.id[test]) & set(visits.id[~test])
        assert visits[test].drop_duplicates("id").died.sum() == round(0.3 * frame.died.sum())
    assert (tests[1] != tests[2]).any()


@pytest.mark.parametrize(
    "odd",
    [synthetic.patients(3, 7), synthetic.patients(80, 7).assign(died=1)],
    ids=["3", "1 class"],
)
def test_a_tiny_or_one_class_site_trains_but_shows_no_result(odd):
    sites = hospitals() | {"odd": odd}
    table = study(
        {"m": synthetic.LOGISTIC, "net": {"type": "mlp", "rounds": 30}}, compare=["local"]
    )
    finished = run(table, sites)
    results, frame = finished.results, pool(sites)
    expected = fitted_risk(table, frame, np.zeros(len(frame), bool))
    np.testing.assert_allclose(finished.models["m"].risk(frame), expected, atol=1e-6)
    assert results["sites"]["odd"]["rows"] == (80 if len(odd) == 80 else None)
    for model in results["models"].values():
        for arm in model["metrics"].values():
            assert not any(arm["sites"]["odd"].values())
            assert arm["within"]["auroc"]["mean"] > 0.6


def test_a_total_does_not_give_a_withheld_site_away():
    table, tiny = study(split=FIXED), with_split({"tiny": synthetic.patients(6, 7)})
    metrics_by_outcome = []
    for died in (0, 1):
        tiny["tiny"].loc[tiny["tiny"].split == "test", "died"] = died
        metrics_by_outcome.append(
            run(table, with_split(hospitals()) | tiny).results["models"]["m"]["metrics"]
        )
    assert metrics_by_outcome[0] == metrics_by_outcome[1]


def test_many_small_sites_still_give_a_mean_within_sites():
    results = run(study(), hospitals((16,) * 12)).results
    federated_metrics = results["models"]["m"]["metrics"]["federated"]
    assert not any(site["auroc"] for site in federated_metrics["sites"].values())
    assert federated_metrics["within"]["auroc"]["mean"] > 0.6


def test_a_single_site_works_and_says_what_that_means():
    results = run(study(compare=["local"]), hospitals((400,))).results
    assert metric(results) == pytest.approx(metric(results, arm="local"), abs=1e-6)
    assert "single site" in results["notes"][0]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"split": "train"}, "test split is empty"),
        ({"split": "test"}, "training split is empty"),
        ({"died": 0}, 'Too few training patients have "died" positive'),
    ],
)
def test_an_empty_split_or_class_is_named(change, message):
    sites = {name: frame.assign(**change) for name, frame in with_split(hospitals()).items()}
    with pytest.raises(InputError, match=message):
        run(study(split=FIXED), sites)


def test_a_site_with_no_rows_is_named():
    with pytest.raises(InputError, match=r"Site empty: .* has no rows"):
        run(study(), hospitals() | {"empty": synthetic.patients(0, 0)})
