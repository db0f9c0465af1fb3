"""Every figure that the saved model's risks determine, recomputed as a reviewer would.

On the rows that it says it covers, each is withheld, or right, or a range that holds the truth.
"""

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics as sk

import synthetic
from fedcohort_server.external import study_text
from fedcohort_strategies.outcomes.classes.metrics import METRICS
from optional import needs_tenseal
from references import references
from synthetic import FIXED, hospitals, run, study, with_split

RATIOS = "observed_expected", "calibration_slope"
SUBGROUPS = ["ward", {"feature": "age", "cuts": [50, 78]}]
MEMBERS = {
    **{f"ward={ward}": f"ward == '{ward}'" for ward in ("medical", "surgical", "icu")},
    "age=<50": "age < 50",
    "age=50 to <78": "50 <= age < 78",
    "age=78+": "age >= 78",
}


def expected_metrics(rows, thresholds):
    risks = rows.filter(like="risk").to_numpy()
    if risks.shape[1] == 1:
        return references(rows.died.to_numpy(), risks[:, 0], *thresholds)
    present = np.unique(rows.died)
    each = [
        references((rows.died == c).to_numpy() * 1, risks[:, c], thresholds[c]) for c in present
    ]
    return dict(pd.DataFrame(each).mean()) | {
        "accuracy": sk.accuracy_score(rows.died, risks.argmax(axis=1)),
        "log_loss": sk.log_loss(rows.died, risks, labels=range(risks.shape[1])),
    }


def assert_right(estimates, expected, where):
    """Returns how many figures were shown."""
    shown = [name for name in METRICS if estimates[name]]
    for name in shown:
        tolerance = {"rel": 0.02} if name in RATIOS else {"abs": 0.005}
        estimate = estimates[name]
        assert estimate["mean"] == pytest.approx(expected[name], **tolerance), (where, name)
        assert estimate["low"] <= estimate["mean"] <= estimate["high"]
    return len(shown)


def check_rows(estimates, rows, thresholds, where):
    if not any(estimates.values()):
        return 0
    return assert_right(estimates, expected_metrics(rows, thresholds), where)


def check_curves(curves, rows, outputs):
    for name, curve in curves.items():
        outcome = (rows.died == (int(name) if outputs > 1 else 1)).to_numpy()
        risk = rows[f"risk{int(name) if outputs > 1 else 0}"].to_numpy()
        flagged = risk >= np.array(curve["thresholds"])[:, None]
        inside = flagged & ~np.vstack([flagged[1:], np.zeros(len(risk), bool)])
        hits, alarms = flagged @ (outcome * 1), flagged @ (~outcome * 1)
        odds = np.array(curve["thresholds"]) / (1 - np.array(curve["thresholds"]))
        expected = {
            "roc": hits / outcome.sum(),
            "recall": hits / outcome.sum(),
            "false_positive_rate": alarms / (~outcome).sum(),
            "precision_recall": hits / (hits + alarms),
            "net_benefit": (hits - alarms * odds) / len(risk),
            "treat_all": outcome.mean() - (~outcome).mean() * odds,
            "predicted": inside @ risk / inside.sum(axis=1),
            "observed": inside @ (outcome * 1) / inside.sum(axis=1),
        }
        assert curve.keys() == {*expected, "thresholds", "auprc_between"}
        for key, line in expected.items():
            np.testing.assert_allclose(curve[key], line, atol=0.005, err_msg=key)
        least, most = curve["auprc_between"]
        assert least <= sk.average_precision_score(outcome, risk) <= most


def has_enough(rows, classes):
    patients = rows.groupby("died")["id" if "id" in rows else "age"]
    counts = patients.nunique() if "id" in rows else patients.size()
    return len(counts) == classes and counts.min() >= 10


def check_subgroups(results, rows, thresholds):
    subgroups = results["models"]["m"]["subgroups"]
    for name, estimates in subgroups.items():
        members = rows.eval(MEMBERS[name])
        if has_enough(rows[members], rows.died.nunique()):
            assert estimates["auroc"]
            assert estimates["observed_expected"]
        if name in results["subgroups_with_remainder"]:
            feature = name.partition("=")[0]
            others = (n for n in subgroups if n.startswith(feature) and subgroups[n]["auroc"])
            members |= ~pd.concat(map(rows.eval, map(MEMBERS.get, others)), axis=1).any(axis=1)
        check_rows(estimates, rows[members], thresholds, name)


def check_within(estimates, rows, thresholds):
    """A site at which a metric is undefined, as a slope under separation is, is not in its mean."""
    by_site = [site_rows for _, site_rows in rows.groupby("site")]
    if all(has_enough(site_rows, rows.died.nunique()) for site_rows in by_site):
        each = pd.DataFrame([expected_metrics(site_rows, thresholds) for site_rows in by_site])
        assert_right(estimates, each.apply(np.average, weights=list(map(len, by_site))), "within")
    elif estimates["auroc"]:
        ranked = [site_rows for site_rows in by_site if site_rows.died.nunique() > 1]
        areas = [sk.roc_auc_score(site_rows.died, site_rows.risk0) for site_rows in ranked]
        expected = np.average(areas, weights=list(map(len, ranked)))
        assert estimates["auroc"]["mean"] == pytest.approx(expected, abs=0.005)


def scored(frame, risks):
    return frame.join(pd.DataFrame(risks.reshape(len(frame), -1)).add_prefix("risk"))


def check_everything(results, model, sites):
    frame = synthetic.pool({name: site_rows.assign(site=name) for name, site_rows in sites.items()})
    frame = scored(frame, model.risk(frame))
    frame = frame.query("split == 'test'") if "split" in frame else frame
    covered = frame[~frame.site.isin(results["sites_left_out_of_all"])]
    thresholds, reported = list(results["thresholds"].values()), results["models"]["m"]
    arm = reported["metrics"]["federated"]
    assert check_rows(arm["all"], covered, thresholds, "all") >= 6
    check_within(arm["within"], covered, thresholds)
    check_curves(reported["curves"]["federated"], covered, len(thresholds))
    check_subgroups(results, covered, thresholds)
    for site, rows in frame.groupby("site"):
        check_rows(arm["sites"][site], rows, thresholds, site)
        if has_enough(rows, frame.died.nunique()):
            assert arm["sites"][site]["auroc"]
            assert arm["sites"][site]["observed_expected"]
        if gain := reported.get("gain", {}).get("sites", {}).get(site, {}).get("auroc"):
            local = reported["metrics"]["local"]["sites"][site]["auroc"]["mean"]
            assert gain["mean"] == pytest.approx(
                arm["sites"][site]["auroc"]["mean"] - local, abs=1.1e-3
            )
    if gain := reported.get("gain", {}).get("within", {}).get("auroc"):
        local = reported["metrics"]["local"]["within"]["auroc"]["mean"]
        assert gain["mean"] == pytest.approx(arm["within"]["auroc"]["mean"] - local, abs=1e-6)


def five_classes():
    random, sites = np.random.default_rng(0), hospitals((1500, 900, 120))
    for frame in sites.values():
        severity = frame.lab + (frame.age - 60) / 10 + random.logistic(size=len(frame))
        frame["died"] = np.digitize(severity, [-1.5, 0, 1, 2.5])
    return with_split(sites)


def several_rows():
    sites = with_split(hospitals((300, 200, 45)))
    return {
        name: frame.assign(id=frame.index).loc[frame.index.repeat(1 + frame.index % 4)]
        for name, frame in sites.items()
    }


CASES = {
    "two classes": (lambda: with_split(hospitals((600, 250, 40))), {}),
    "five classes": (five_classes, {"outcome": {"column": "died", "classes": [0, 1, 2, 3, 4]}}),
    "many small sites": (lambda: with_split(hospitals((40,) * 15)), {}),
    "a rare outcome": (lambda: with_split(hospitals((5000, 3500, 900), intercept=-5.5)), {}),
    "several rows a patient": (several_rows, {"id": "id"}),
}


@pytest.mark.filterwarnings("ignore::statsmodels.tools.sm_exceptions.ModelWarning")
@pytest.mark.parametrize("case", CASES)
def test_every_figure_of_a_study(case):
    make, more = CASES[case]
    sites = make()
    finished = run(study(split=FIXED, subgroups=SUBGROUPS, compare=["local"]) | more, sites)
    check_everything(finished.results, finished.models["m"], sites)


def test_every_figure_of_an_external_validation_at_one_site(tmp_path):
    trained = run(study(subgroups=SUBGROUPS), hospitals(), out=tmp_path / "run")
    (tmp_path / "study.toml").write_text(study_text(tmp_path / "run/models/m", tmp_path))
    sites = hospitals((260,), seed=8, intercept=-1.5)
    results = run(tmp_path / "study.toml", sites).results
    check_everything(results, trained.models["m"], sites)
    arm = results["models"]["m"]["metrics"]["federated"]
    assert arm["all"]["accuracy"]["mean"] == pytest.approx(
        arm["sites"]["A"]["accuracy"]["mean"], abs=1e-5
    )


@needs_tenseal
def test_every_figure_of_a_vertical_study(tmp_path):
    import vertical

    table, data = vertical.two_tables(600, epochs=2)
    data["clinic"] = with_split(data)["clinic"]
    finished = run(table | {"validation": {"split": FIXED}}, data, out=tmp_path)
    rows = scored(data["clinic"], finished.models["m"].risk(data)).query("split == 'test'")
    reported, thresholds = finished.results["models"]["m"], finished.results["thresholds"].values()
    assert check_rows(reported["metrics"]["federated"]["all"], rows, thresholds, "all") == 13
    check_curves(reported["curves"]["federated"], rows, 1)
    confusion = [list(row.values()) for row in reported["confusion"].values()]
    np.testing.assert_allclose(confusion, sk.confusion_matrix(rows.died, rows.risk0 > 0.5), atol=2)
    likeliest = references(rows.died.to_numpy(), rows.risk0.to_numpy(), 0.5)
    for name, estimate in reported["classes"]["positive"].items():
        assert estimate["mean"] == pytest.approx(likeliest[name], abs=0.005)


@pytest.mark.parametrize("seeds", [5, pytest.param(50, marks=pytest.mark.slow)])
def test_a_private_headline_is_inside_its_bounds_and_its_interval_covers(seeds):
    sites, covering = with_split(hospitals((450, 300, 200, 120))), 0
    test = synthetic.pool(sites).query("split == 'test'")
    for seed in range(seeds):
        table = study(split=FIXED, seed=seed) | {"privacy": {"epsilon": 0.5}}
        finished = run(table | {"report": {"table_one": False}}, sites)
        arm = finished.results["models"]["m"]["metrics"]["federated"]
        for scope in (arm["all"], arm["within"], *arm["sites"].values()):
            assert not scope["auroc"] or 0.005 < scope["auroc"]["mean"] < 0.995
        if area := arm["all"]["auroc"]:
            truth = sk.roc_auc_score(test.died, finished.models["m"].risk(test))
            covering += area["low"] <= truth <= area["high"]
    print(f"{covering} of {seeds} intervals cover the truth.")
    assert covering >= int(0.9 * seeds)


def test_a_patient_with_rows_of_both_classes_is_one_training_patient():
    sites = {
        name: frame.assign(id=frame.index // 9 * 3 + frame.index % 3)
        for name, frame in with_split(hospitals()).items()
    }
    results = run(study(split=FIXED, id="id"), sites).results
    patients = sum(frame.query("split == 'train'").id.nunique() for frame in sites.values())
    assert sum(results["training_patients"]["saved"].values()) > patients + 50
    assert results["totals"]["training_patients"] == pytest.approx(patients, abs=2)
