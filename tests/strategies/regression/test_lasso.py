import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

import public
import synthetic
from bench import Bench
from fedcohort_strategies.regression.l1_path import PATH
from synthetic import design, estimates, hospitals, metric, number, pool, run, standardised, study


def reference(l1, l2, inputs, outcome, tol=1e-11):
    model = LogisticRegression(
        alpha=l1 + l2,
        l1_ratio=l1 / (l1 + l2),
        solver="saga",
        tol=tol,
        max_iter=100_000,
        random_state=0,
    )
    return model.fit(inputs, outcome)


@pytest.mark.parametrize(("l1", "l2"), [(1, 0), (8, 0), (30, 0), (5, 3)])
def test_lasso_and_elastic_net_equal_scikit_learn_with_the_same_zeros(public_data, l1, l2):
    table, sites = public.flamby(public_data, {"m": {"type": "logistic", "l1": l1, "l2": l2}})
    table["validation"] = {"repeats": 3}
    frame, (scaling, weights) = pool(sites), Bench(table, sites).train()
    terms, outcome = design(table, frame), frame.num > 0
    assert scaling.factor[0].all()
    tests = synthetic.tested(table, sites)
    for coefficients, test, is_used in zip(weights, tests, scaling.factor > 0, strict=True):
        inputs = standardised(terms, ~test)[~test] * is_used
        expected = reference(l1, l2, inputs, outcome[~test]).coef_[0]
        np.testing.assert_allclose(coefficients[:-1], expected, atol=1e-5)
        np.testing.assert_array_equal(coefficients[:-1] == 0, expected == 0)
    assert l1 < 8 or (weights == 0).any()


def noisy(columns=25):
    rng, names = np.random.default_rng(0), [f"noise{index}" for index in range(columns)]
    sites = {
        site: frame.assign(**{name: rng.normal(size=len(frame)) for name in names})
        for site, frame in hospitals().items()
    }
    return dict.fromkeys(names, number()), sites


def test_federation_does_not_trail_pooling():
    features, sites = noisy()
    table = study({"m": {"type": "logistic", "l1": 6, "l2": 0}}, features, compare=["pooled"])
    results = run(table, sites).results
    assert metric(results) == pytest.approx(metric(results, arm="pooled"), abs=1e-6)
    zeros = [v for v in results["models"]["m"]["coefficients"].values() if v["estimate"] == 0]
    assert zeros
    assert all(zero["std_error"] is None for zero in zeros)


def test_auto_picks_the_strength_that_cross_validation_picks():
    features, sites = noisy()
    table = study({"m": {"type": "logistic", "l1": "auto", "l2": 0}}, features, compare=["local"])
    results, frame = run(table, sites).results, pool(sites)
    inputs, bench = standardised(design(table, frame)), Bench(table, sites)
    bench.scaling()
    folds = np.concatenate([site.hospital.site.roles[0] for site in bench.sites.values()])

    def held_out_loss(l1):
        total = 0
        for held in (folds == fold for fold in range(1, 6)):
            fit = reference(0.8 * l1, 0, inputs[~held], frame.died[~held], tol=1e-6)
            total += log_loss(frame.died[held], fit.predict_proba(inputs[held]), normalize=False)
        return total

    chosen, step = results["models"]["m"]["l1"], PATH[0] / PATH[1]
    assert held_out_loss(chosen) < min(held_out_loss(chosen * step), held_out_loss(chosen / step))
    coefficients = estimates(results)
    assert (coefficients[["age", "lab"]] != 0).all()
    assert (coefficients.filter(like="noise") == 0).any()
