import itertools
import tomllib

import numpy as np
import pandas as pd
import pytest

import synthetic
from fedcohort import examples
from fedcohort.examples import dealt_cleveland
from fedcohort_client.sources import read_rows
from fedcohort_core.protocol.method import run_alone
from fedcohort_core.site.site import Site
from fedcohort_strategies.prepare.standardise import Moments, Standardise
from fedcohort_strategies.selection.screening import SEARCHES
from fedcohort_strategies.selection.subsets import Discriminant
from synthetic import metric, number, run, study


def cleveland():
    table = tomllib.loads(examples.HEART_STUDY.with_name("heart-methods.toml").read_text())
    table["models"] = {"m": table["models"]["fedma_bee_colony"]}
    table["validation"]["compare"] = []
    return table, dealt_cleveland.generate()


@pytest.mark.parametrize("search", SEARCHES)
def test_a_search_ends_near_the_exhaustive_optimum(search):
    table, frame = cleveland()
    parsed = synthetic.parse(table)
    site = Site(parsed, read_rows(parsed, frame), b"")
    run_alone(Standardise(parsed), Moments(10, np.empty((parsed.replicates, 0))), site)
    given = (
        site.inputs(0),
        site.rows.outcome,
        site.roles[0],
        parsed.encoding.uses,
        site.scaling.classes[0],
    )
    optimum = Discriminant(*given)(
        np.array(list(itertools.product([False, True], repeat=13)))
    ).min()
    gaps, scored = [], []
    for seed in range(10):
        objective = Discriminant(*given)
        selected_features = SEARCHES[search](objective, np.random.default_rng(seed))
        gaps.append(objective(selected_features[None])[0] / optimum - 1)
        scored.append(len(objective.known))
    print(search, np.round(gaps, 4), scored)
    assert (np.array(gaps) <= 0.01).sum() >= 9
    assert max(scored) < 8191 / 5


def test_the_objective_is_that_of_a_discriminant_fitted_fold_by_fold():
    rng = np.random.default_rng(0)
    x, folds, mask = rng.normal(size=(120, 4)), np.arange(120) % 5, np.array([1, 0, 1, 0], bool)
    y, total = (x[:, 0] + rng.logistic(size=120) > 0) * 1, 0
    for held in (folds == fold for fold in range(5)):
        training_rows, classes = x[~held][:, mask], y[~held]
        means = np.array([training_rows[classes == c].mean(axis=0) for c in (0, 1)])
        spread = (
            (training_rows - means[classes]).T @ (training_rows - means[classes]) + 16 * np.eye(2)
        ) / len(training_rows)
        counts = np.bincount(classes) + 0.5
        logit = (x[held][:, mask] - means.mean(axis=0)) @ np.linalg.solve(
            spread, means[1] - means[0]
        )
        total += np.logaddexp(0, (1 - 2 * y[held]) * (logit + np.log(counts[1] / counts[0]))).sum()
    objective_values = Discriminant(x, y, folds, np.eye(4, dtype=bool), np.array([300, 300]))(
        np.array([mask, ~mask])
    )
    assert objective_values[0] == pytest.approx(total / 120 + 2 * np.log(600) / 1200)


@pytest.mark.parametrize("search", SEARCHES)
@pytest.mark.parametrize("intercept", [0, -4.2])
@pytest.mark.parametrize("where", ["federation", "site"])
def test_the_real_features_are_kept_and_few_others(search, intercept, where):
    rng, names = np.random.default_rng(0), [f"x{index}" for index in range(50)]
    x = rng.normal(size=(1000, 50))
    died = (x[:, :5].sum(axis=1) + intercept + rng.logistic(size=1000) > 0) * 1
    frame = pd.DataFrame(x, columns=names).assign(died=died, site=np.arange(1000) % 5)
    table = study({"m": {"type": "logistic", "select": search, "search": where}}, repeats=1)
    finished = run(table | {"features": dict.fromkeys(names, number())}, frame, site_column="site")
    selected = finished.results["models"]["m"]["selected"]
    print(f"{died.mean():.1%}", selected)
    assert selected[:5] == names[:5]
    assert len(selected) <= 8
    assert list(synthetic.estimates(finished.results).index[1:]) == selected


def test_an_unselected_feature_has_no_effect_on_a_network():
    sites = {n: f.assign(noise=f.index % 7) for n, f in synthetic.hospitals().items()}
    models = {
        s: synthetic.QUICK_MLP | {"strategy": s, "select": "bee_colony"}
        for s in ("fedavg", "fedma")
    }
    finished = run(study(models, {"noise": number()}), sites)
    for name, model in finished.models.items():
        assert "noise" not in finished.results["models"][name]["selected"]
        np.testing.assert_array_equal(
            model.risk(sites["A"]), model.risk(sites["A"].assign(noise=9))
        )


@pytest.mark.slow
def test_fedma_with_the_bee_colony_on_cleveland(tmp_path):
    table, frame = cleveland()
    accuracy = metric(run(table, frame, site_column="hospital", out=tmp_path).results, "accuracy")
    shuffled = [
        metric(
            run(
                table,
                frame.assign(num=frame.num.sample(frac=1, random_state=seed).array),
                site_column="hospital",
            ).results
        )
        for seed in range(3)
    ]
    print(accuracy, shuffled)
    assert 0.80 <= accuracy <= 0.86
    assert np.mean(shuffled) == pytest.approx(0.5, abs=0.06)
    assert (tmp_path / "tables" / "m-selection.csv").exists()
