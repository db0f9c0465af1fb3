"""What other libraries fit on the pooled rows, to compare a federation's models with."""

import numpy as np
import statsmodels.api as sm
from sklearn.linear_model import LogisticRegression

from synthetic import design, estimates, harrell, pool, standardised

PLAIN = {"m": {"type": "logistic", "l2": 0}}


def assert_equals_statsmodels(table, sites, results, rtol=0.0):
    frame = pool(sites)
    if "split" in table["validation"]:
        frame = frame[frame.split != "test"]
    coefficients = estimates(results)
    terms = design(table, frame)[coefficients.index[1:]]
    outcome = frame[table["outcome"]["column"]] > 0
    terms = terms.fillna(terms.mean())
    centred = sm.add_constant((terms - terms.mean()) / terms.std())
    fit = sm.Logit(outcome, centred).fit(disp=0, tol=1e-13)
    to_units = np.diag([1, *1 / terms.std()])
    to_units[0, 1:] = -terms.mean() / terms.std()
    errors = np.sqrt(np.diag(to_units @ fit.cov_params().to_numpy() @ to_units.T))
    np.testing.assert_allclose(coefficients, to_units @ fit.params, atol=1e-5, rtol=rtol)
    np.testing.assert_allclose(estimates(results, key="std_error"), errors, rtol=1e-3)


def fitted_risk(table, frame, test):
    inputs = standardised(design(table, frame), ~test)
    model = LogisticRegression(solver="newton-cholesky", tol=1e-12)
    return model.fit(inputs[~test], frame.died[~test]).predict_proba(inputs)[:, 1]


def published_terms(table, frame, model, means):
    """The design of a reader, who imputes each feature and then builds its terms."""
    terms = design(table, frame).fillna(means)
    for feature, knots in model["knots"].items():
        terms = terms.join(harrell(terms[feature], knots))
    for name in model["coefficients"]:
        if ":" in name:
            terms[name] = terms[name.split(":")].prod(axis=1)
    return terms.assign(**{"(intercept)": 1.0})[list(model["coefficients"])]
