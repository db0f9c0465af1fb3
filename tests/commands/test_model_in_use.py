"""A saved model as a scikit-learn estimator, as ONNX, and at other hospitals."""

import json

import numpy as np
import pytest
from sklearn.base import clone, is_classifier
from sklearn.calibration import CalibratedClassifierCV
from sklearn.frozen import FrozenEstimator
from sklearn.inspection import permutation_importance
from sklearn.metrics import get_scorer, log_loss, roc_auc_score

import fedcohort
import synthetic
from fedcohort import InputError
from fedcohort_server.external import study_text
from onnx_runs import onnx_risk
from processes import cli, write_study
from synthetic import LOGISTIC, QUICK_MLP, hospitals, metric, number, pool, run, study


def with_gaps(sites):
    for frame in sites.values():
        frame["flag"] = np.where(frame.index % 11, frame.index % 2, 9)
        frame["dose"] = np.where(frame.index % 13, frame.index % 5, -1)
        frame.loc[::7, "lab"] = np.nan
        frame.loc[::9, "ward"] = None
    return sites


def rich_study(models, **preprocessing):
    features = {
        "age": number(0, 120, spline=4),
        "lab": number(bins=3, invalid="missing"),
        "flag": {"type": "category", "levels": [False, True], "missing": [9]},
        "dose": number(0, 4, bins=[1, 3], missing=[-1]),
    }
    more = {"missing_indicators": True, "interactions": [["age", "ward"], ["flag", "dose"]]}
    return study(models, features, repeats=1) | {"preprocessing": more | preprocessing}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    table = rich_study({"m": LOGISTIC, "net": QUICK_MLP | {"strategy": "fedma"}}, outliers=[5, 95])
    run(table, with_gaps(hospitals()), out=folder)
    return folder / "models"


@pytest.mark.parametrize("name", ["m", "net"])
def test_onnx_runtime_agrees_with_predict(trained, tmp_path, name):
    path = tmp_path / "model.onnx"
    assert cli("export", trained / name, "--out", path).returncode == 0
    new = pool(with_gaps(hospitals(seed=5)))
    new.loc[:3, ["lab", "ward"]] = 99, "ICU"
    expected = fedcohort.load_model(trained / name).risk(new)
    np.testing.assert_allclose(onnx_risk(path, new), expected, rtol=0, atol=1e-9)
    new.loc[0, "age"], new.loc[1, "ward"] = 300, "moon"
    assert np.isnan(onnx_risk(path, new)).nonzero()[0].tolist() == [0, 1]


@pytest.mark.parametrize("rich", [False, True])
def test_onnx_with_three_classes(tmp_path, rich):
    sites = {n: f.assign(died=f.died + (f.age > 65)) for n, f in with_gaps(hospitals()).items()}
    table = rich_study(None, outliers=[5, 95], outlier_action="missing") if rich else study()
    model = run(table | {"outcome": {"column": "died", "classes": [0, 1, 2]}}, sites).models["m"]
    model.to_onnx(tmp_path / "m.onnx")
    np.testing.assert_allclose(
        onnx_risk(tmp_path / "m.onnx", sites["A"]), model.risk(sites["A"]), atol=1e-9
    )


def test_scikit_learns_tools_take_the_model(trained):
    model, new = fedcohort.load_model(trained / "m"), pool(with_gaps(hospitals(seed=5)))
    inputs, died = new[model.feature_names_in_], new.died
    assert is_classifier(clone(model))
    assert get_scorer("roc_auc")(model, inputs, died) == roc_auc_score(died, model.risk(new))
    assert model.score(inputs.to_numpy(), died) == np.mean((model.risk(new) > 0.5) == died)
    drops = permutation_importance(
        model, inputs, died, scoring="roc_auc", n_repeats=1, random_state=0
    )
    assert drops.importances_mean.argmax() == 0
    calibrated = CalibratedClassifierCV(FrozenEstimator(model)).fit(inputs, died)
    assert calibrated.predict_proba(inputs).shape == (len(new), 2)


def test_a_saved_model_is_validated_elsewhere_with_no_training(trained, deploy, tmp_path):
    sites = with_gaps(hospitals((260, 180), seed=7, intercept=0.5))
    options = write_study(tmp_path, {}, sites)[1:]
    done = cli("validate", trained / "net", *options, "--out", tmp_path / "simulated")
    assert done.returncode == 0, done.stderr
    results, frame = json.loads((tmp_path / "simulated" / "results.json").read_text()), pool(sites)
    risk = fedcohort.load_model(trained / "net").risk(frame)
    assert metric(results, "log_loss", "net") == pytest.approx(log_loss(frame.died, risk))
    assert metric(results, "auroc", "net") == pytest.approx(
        roc_auc_score(frame.died, risk), abs=1e-3
    )
    assert results["models"]["net"]["metrics"].keys() == {"federated"}
    assert "Without retraining" in (tmp_path / "simulated" / "report.html").read_text()

    deployment = deploy({}, sites)
    (tmp_path / "study.toml").write_text(study_text(trained / "net", tmp_path))
    assert deployment.run()["models"] == results["models"]
    assert not {"Sums", "Update", "HiddenLayer"} & {entry.kind for entry in deployment.audit("A")}


def test_a_study_that_does_not_fit_its_saved_model_is_refused(trained):
    table = study({"m": LOGISTIC | {"saved": str(trained / "m")}})
    with pytest.raises(InputError, match="no settings for training"):
        synthetic.parse(table)
    with pytest.raises(InputError, match="other features"):
        run(table | {"validation": {}}, hospitals())


def test_a_private_model_can_be_validated(tmp_path):
    run(study(repeats=1) | {"privacy": {"epsilon": 5}}, hospitals(), out=tmp_path / "run")
    model = tmp_path / "run" / "models" / "m"
    (tmp_path / "study.toml").write_text(study_text(model, tmp_path))
    frame = pool(sites := hospitals(seed=3))
    expected = log_loss(frame.died, fedcohort.load_model(model).risk(frame))
    assert metric(run(tmp_path / "study.toml", sites).results, "log_loss") == pytest.approx(
        expected
    )


@pytest.mark.parametrize("classes", [["survived", "died"], [1, 0], ["ward", "home", "died"]])
def test_scorers_are_right_however_the_classes_are_ordered(classes):
    sites = {
        name: frame.assign(died=np.array(classes)[(frame.died + (frame.age > 70)) % len(classes)])
        for name, frame in hospitals().items()
    }
    table = study(repeats=1) | {"outcome": {"column": "died", "classes": classes}}
    model, frame = run(table, sites).models["m"], pool(sites)
    risk, outcome = model.risk(frame), frame.died.map(classes.index)
    scorer = get_scorer("roc_auc_ovr" if classes[2:] else "roc_auc")
    assert scorer(model, frame, frame.died) == pytest.approx(
        roc_auc_score(outcome, risk, multi_class="ovr")
    )
    assert get_scorer("neg_log_loss")(model, frame, frame.died) == pytest.approx(
        -log_loss(outcome, risk)
    )
    assert model.score(frame, frame.died) > 0.5
