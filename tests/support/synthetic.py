"""Small synthetic studies, and the pooled references to compare them with."""

import numpy as np
import pandas as pd
from scipy.special import expit

import fedcohort
from fedcohort.simulating.simulated_sites import secret_of
from fedcohort_client.sources import read_rows
from fedcohort_core.site.splits import TEST
from fedcohort_strategies.studies import study_from_table

LOGISTIC = {"type": "logistic"}
QUICK_MLP = {"type": "mlp", "hidden": [6], "rounds": 5}


def number(low=-10, high=10, **more):
    return {"type": "number", "range": [low, high], **more}


def patients(rows, seed, intercept=-0.5):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "age": rng.normal(60, 10, rows).round(1),
            "lab": rng.normal(0.2 * (seed % 3), 1, rows),
            "ward": rng.choice(["medical", "surgical", "icu"], rows),
        }
    )
    logit = intercept + (frame.age - 60) / 10 + 0.8 * frame.lab + (frame.ward == "icu")
    return frame.assign(died=(rng.random(rows) < expit(logit)).astype(int))


def hospitals(sizes=(300, 200, 150), seed=0, **more):
    return {chr(65 + at): patients(n, 10 * seed + at, **more) for at, n in enumerate(sizes)}


def study(models=None, features=None, **validation):
    top = {key: validation.pop(key) for key in ("id", "missing") if key in validation}
    defaults = {} if "split" in validation else {"repeats": 3}
    return {
        "name": "synthetic",
        **top,
        "outcome": {"column": "died", "positive": [1], "negative": [0]},
        "features": {
            "age": number(0, 120),
            "lab": number(),
            "ward": {"type": "category", "levels": ["medical", "surgical", "icu"]},
            **(features or {}),
        },
        "models": models or {"m": LOGISTIC},
        "validation": {"compare": [], **defaults, **validation},
    }


FIXED = {"column": "split", "test": ["test"]}


def with_split(sites):
    return {
        name: frame.assign(split=np.where(np.arange(len(frame)) % 3, "train", "test"))
        for name, frame in sites.items()
    }


def parse(table):
    return study_from_table(table, "study")


def run(table, sites, **options):
    return fedcohort.simulate(table, sites, in_process=True, **options)


def pool(sites):
    return pd.concat(sites.values(), ignore_index=True)


def tested(table, sites):
    """[replicate, pooled row]: the test rows that a simulation draws."""
    parsed = parse(table)
    roles = [
        parsed.draw_roles(read_rows(parsed, f), secret_of(parsed, n)) for n, f in sites.items()
    ]
    return np.hstack(roles) == TEST


def design(table, frame):
    """The terms as a data frame, written independently of the product's encoding."""
    columns = {}
    for name, feature in table["features"].items():
        cells = frame[name].mask(frame[name].isin(feature.get("missing", [])))
        if feature["type"] == "number":
            columns[name] = cells.astype(float)
        for level in feature.get("levels", [])[1:]:
            columns[f"{name}={level}"] = (cells == level).astype(float).mask(cells.isna())
    return pd.DataFrame(columns)


def harrell(column, knots):
    """The non-linear terms of a restricted cubic spline, by the formula in the report."""
    first, penultimate, last = knots[0], knots[-2], knots[-1]

    def cube(knot):
        return (column - knot).clip(lower=0) ** 3

    terms = {}
    for index, knot in enumerate(knots[:-2], start=1):
        tail = cube(last) * (penultimate - knot) - cube(penultimate) * (last - knot)
        term = cube(knot) + tail / (last - penultimate)
        terms[column.name + "'" * index] = term / (last - first) ** 2
    return pd.DataFrame(terms)


def covered(results, sites):
    """The pooled rows of the sites that are in the results on all rows."""
    return pool({n: f for n, f in sites.items() if n not in results["sites_left_out_of_all"]})


def standardised(terms, training=slice(None)):
    """Imputed and scaled by the training rows; indicators stay 0/1."""
    terms = terms.fillna(terms[training].mean())
    numbers = [name for name in terms if "=" not in name]
    fitted = terms[training][numbers]
    terms[numbers] = (terms[numbers] - fitted.mean()) / fitted.std(ddof=0)
    return terms


def estimates(results, model="m", key="estimate"):
    return pd.Series({t: v[key] for t, v in results["models"][model]["coefficients"].items()})


def metric(results, name="auroc", model="m", arm="federated", scope="all"):
    return results["models"][model]["metrics"][arm][scope][name]["mean"]


def timeless(value):
    if isinstance(value, dict):
        timed = "train_seconds", "run"
        return {key: timeless(item) for key, item in value.items() if key not in timed}
    return value
