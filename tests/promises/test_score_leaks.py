"""What the totals over test rows give away. Each attack also runs with its guard off."""

import tomllib
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.ndimage import uniform_filter1d
from scipy.special import expit
from sklearn.metrics import roc_auc_score

import synthetic
from fedcohort import examples
from fedcohort_client.sources import read_rows
from fedcohort_core.site import shared_bins
from fedcohort_core.site.randomness import Randomness
from fedcohort_core.site.splits import TEST
from fedcohort_core.study.encoding import standardise
from fedcohort_strategies.dense.settings import network_of
from fedcohort_strategies.outcomes.classes import evaluate
from fedcohort_strategies.prepare import coverage, table_one
from recording import Recording
from synthetic import FIXED, LOGISTIC, hospitals, metric, patients, pool, run, study, with_split


def heart():
    table = tomllib.loads(examples.HEART_STUDY.read_text())
    table["validation"]["compare"] = []
    return table, pd.read_csv(examples.HEART_DATA)


def logits(recording, model, frame):
    """[repeat, row]: what anyone who has the recording can work out from a person's features."""
    study, scaling = recording.study, recording.one("Adopt").request
    weights = np.vstack([e.request.weights for e in recording.all("Score", f"evaluation.{model}")])
    terms = study.encoding.encode(read_rows(study, frame).values, np.empty(0))
    inputs = (standardise(terms, scaling.mean[r], scaling.factor[r]) for r in study.tested)
    pairs = zip(weights[study.tested].astype(float), inputs, strict=True)
    return np.array([network_of(study, model).logits(*pair)[:, 0] for pair in pairs])


def evidence_of_membership(recording, frame):
    """[row]: how much fuller the person's bins are than their neighbours, as a log-likelihood."""
    ratio = 1
    for model in recording.study.models:
        scores, (request, total) = (
            logits(recording, model, frame),
            recording.one("Pairs", f"evaluation.{model}"),
        )
        positives, below = (total[side].reshape(len(scores), -1) for side in ("left", "right"))
        signs = (-1) ** np.arange(below.shape[1])
        steps = np.diff(below.astype(np.int64), prepend=0)
        counts = np.abs(positives.astype(float) + signs * (signs * steps).cumsum(axis=1))
        distance = scores - request.centre
        position = (1 + distance / (np.abs(distance) + 2 * request.spread)) / 2
        bins = (position * counts.shape[1]).astype(int)
        usual = np.maximum(uniform_filter1d(counts.mean(axis=0), 15), 1e-3)
        ratio = ratio * np.take_along_axis(counts, bins, axis=1) / usual[bins]
    return np.log(0.7 + 0.3 * ratio).sum(axis=0)


def evidence_from_curves(recording, frame):
    """[row]: the same from the bins of risk, whose totals are in the clear."""
    evidence = 0
    for model in recording.study.models:
        request, total = recording.one("RiskBins", f"evaluation.{model}")
        bins = request.cuts[0].searchsorted(expit(logits(recording, model, frame)), side="right")
        rows = total["bins"][0, 0, : bins.max() + 1]
        evidence += np.log(rows / uniform_filter1d(rows, 3))[bins].sum(axis=0)
    return evidence


def members_found(recording, outsiders):
    """The largest share of members that an attack finds at 1% false alarms."""
    shares = []
    for attack in (evidence_of_membership, evidence_from_curves):
        inside, outside = (
            attack(recording, candidates) for candidates in (recording.frame, outsiders)
        )
        shares.append(np.mean(inside > np.quantile(outside, 0.99)))
    return max(shares)


def heart_with_outsiders():
    table, frame = heart()
    outsiders = frame.sample(170, random_state=0)
    return table, dict(list(frame.drop(outsiders.index).groupby("hospital"))), outsiders


def synthetic_with_outsiders(size):
    table = study({"m": LOGISTIC, "net": synthetic.QUICK_MLP}, repeats=20)
    return table, hospitals((size // 4,) * 4), pool(hospitals((1000,) * 4, seed=9))


@pytest.mark.parametrize("size", ["heart", 2_000, pytest.param(20_000, marks=pytest.mark.slow)])
def test_the_histograms_find_no_members(size):
    table, sites, outsiders = (
        heart_with_outsiders() if size == "heart" else synthetic_with_outsiders(size)
    )
    share_identified = members_found(Recording(table, sites).run(), outsiders)
    print(f"members found at 1% false alarms, {size}: {share_identified:.1%}")
    assert share_identified <= 0.04


def test_without_their_pads_the_histograms_find_members(monkeypatch):
    monkeypatch.setattr(Randomness, "words", lambda _, count: np.zeros(count, np.uint64))
    table, sites, outsiders = heart_with_outsiders()
    share_identified = members_found(Recording(table, sites).run(), outsiders)
    print(f"members found at 1% false alarms, without pads: {share_identified:.1%}")
    assert share_identified > 0.4


def test_the_demos_auroc_is_that_of_the_rows_that_it_covers():
    table, frame = heart()
    recording = Recording(table, dict(list(frame.groupby("hospital")))).run()
    frame = recording.frame
    assert recording.results["sites_left_out_of_all"] == ["Switzerland"]
    tests = (recording.roles[1:] == TEST) & (frame.hospital != "Switzerland").to_numpy()
    for model in table["models"]:
        pairs = zip(tests, logits(recording, model, frame), strict=True)
        expected = np.mean(
            [
                roc_auc_score(frame.num[test] > 0, replicate_logits[test])
                for test, replicate_logits in pairs
            ]
        )
        print(model, metric(recording.results, model=model) - expected)
        assert metric(recording.results, model=model) == pytest.approx(expected, abs=1e-4)


def test_tied_scores_have_their_auroc():
    sites = with_split(hospitals((3000, 2000, 1000)))
    sites = {n: f.assign(age=f.age > 60, lab=f.lab > 0.5) for n, f in sites.items()}
    flag = {"type": "category", "levels": [False, True]}
    finished = synthetic.run(study(features={"age": flag, "lab": flag}, split=FIXED), sites)
    test = pool(sites).query("split == 'test'")
    expected = roc_auc_score(test.died, finished.models["m"].risk(test))
    assert metric(finished.results) == pytest.approx(expected, abs=1e-6)


def test_every_bin_of_risk_has_enough_patients_of_either_class():
    recording = Recording(study(split=FIXED), with_split(hospitals((900, 600, 300)))).run()
    rows, events, _ = recording.one("RiskBins").total["bins"][0]
    assert np.count_nonzero(rows) > 5
    assert min(events[rows > 0].min(), (rows - events)[rows > 0].min()) >= 10


@given(counts=st.lists(st.integers(0, 12), min_size=32, max_size=32), least=st.integers(1, 40))
def test_no_shared_bin_is_small(counts, least):
    halves = shared_bins.sums_in_halves(np.array(counts))
    cell = np.repeat(np.arange(32), counts)
    twice = np.tile(np.arange(len(cell)), 2), np.tile(cell, 2)
    assert shared_bins.patients_in_halves(*twice, 32).tolist() == halves.tolist()
    sizes = np.add.reduceat(counts, [0, *np.flatnonzero(shared_bins.cuts(halves >= least)) + 1])
    assert len(sizes) == 1 or sizes.min() >= least


def left_over(recording):
    """The tallies of all test rows, less those of every subgroup."""
    whole = recording.one("Tally", "evaluation").total
    parts = [exchange.total for exchange in recording.all("Tally", "subgroup")]
    return {name: whole[name][0] - sum(part[name][0] for part in parts) for name in whole}


def without_remainder_rule(monkeypatch):
    decide = coverage.Cover._with_remainders

    def unguarded(*given):
        state = decide(*given)
        never = np.zeros_like(state.takes_remainder)
        return replace(state, takes_remainder=never, ranking_only=never)

    monkeypatch.setattr(coverage.Cover, "_with_remainders", unguarded)


@pytest.mark.parametrize("guarded", [True, False])
def test_the_subgroups_leave_no_patient_over(guarded, monkeypatch):
    if not guarded:
        without_remainder_rule(monkeypatch)
    sites = with_split(hospitals((500, 400, 300)))
    sites["A"].loc[0, ["ward", "died"]] = None, 1
    recording = Recording(study(split=FIXED, subgroups=["ward"]), sites).run()
    rest = left_over(recording)
    assert (rest["rows"], rest["positives"]) == ((0, 0) if guarded else (1, 1))
    assert len(recording.results["subgroups_with_remainder"]) == guarded
    assert all(group["auroc"] for group in recording.results["models"]["m"]["subgroups"].values())


@pytest.mark.parametrize("guarded", [True, False])
def test_the_one_event_of_a_withheld_subgroup_has_no_loss_to_be_known_by(guarded, monkeypatch):
    if not guarded:
        without_remainder_rule(monkeypatch)
    sites = with_split(hospitals((500, 400, 300)))
    for frame in sites.values():
        frame.loc[(frame.ward == "icu") & (frame.split == "test"), "died"] = 0
    sites["A"].loc[0, ["ward", "died"]] = "icu", 1
    recording = Recording(study(split=FIXED, subgroups=["ward"]), sites).run()
    icu = recording.frame.query("ward == 'icu' and split == 'test'")
    saved = recording.findings.models(recording.study)["m"]
    scores = saved.scores(read_rows(recording.study, icu).values)[:, 0]
    score_of_the_event = np.logaddexp(0, scores).sum() - left_over(recording)["loss"]
    assert (abs(score_of_the_event - scores[0]) < 1e-5) != guarded
    shown = recording.results["models"]["m"]["subgroups"]
    for name in ("ward=medical", "ward=surgical"):
        assert shown[name]["auroc"]
        assert shown[name]["observed_expected"]


def test_of_two_subgroups_a_few_patients_apart_one_is_withheld():
    sites = with_split(hospitals((500, 400, 300)))
    bands = [{"feature": "age", "cuts": [cut]} for cut in (60, 60.2, 65)]
    recording = Recording(study(split=FIXED, subgroups=bands), sites).run()
    assert 0 < len(recording.frame.query("split == 'test' and 60 <= age < 60.2")) < 10
    shown = recording.results["models"]["m"]["subgroups"]
    assert [name for name, group in shown.items() if not group["auroc"]] == [
        "age=<60.2",
        "age=60.2+",
    ]


@pytest.mark.parametrize("guarded", [True, False])
def test_a_reader_cannot_solve_for_a_withheld_site(guarded, monkeypatch):
    if not guarded:
        decide = coverage._with_sites
        monkeypatch.setattr(coverage, "_with_sites", lambda *a: replace(decide(*a), blend=True))
    sites = with_split(hospitals() | {"D": patients(90, 7, intercept=-3.5)})
    recording = Recording(study(split=FIXED), sites).run()
    published = recording.results["models"]["m"]["metrics"]["federated"]
    assert not any(published["sites"]["D"].values())
    sizes = {name: (frame.split == "test").sum() for name, frame in sites.items()}
    shown = sum(published["sites"][name]["brier"]["mean"] * sizes[name] for name in "ABC")
    solved = (published["all"]["brier"]["mean"] * sum(sizes.values()) - shown) / sizes["D"]
    test = sites["D"].query("split == 'test'")
    saved = recording.findings.models(recording.study)["m"]
    risks = saved.predictions(read_rows(recording.study, test).values)[:, 0]
    assert (abs(solved - np.mean((risks - test.died) ** 2)) < 1e-3) != guarded
    assert recording.results["sites_left_out_of_all"] == ["D"] * guarded


@pytest.mark.parametrize("guarded", [True, False])
def test_a_small_cell_of_one_site_is_not_left_over_from_the_total(guarded, monkeypatch):
    if not guarded:
        decide, every = evaluate.with_families, np.ones(4, dtype=bool)
        monkeypatch.setattr(
            evaluate, "with_families", lambda *a: replace(decide(*a), site_families=every)
        )
    sites = with_split(hospitals((900, 600, 90)))
    recording = Recording(study(split=FIXED), sites).run()
    published = recording.results["models"]["m"]["metrics"]["federated"]
    assert published["sites"]["C"]["auroc"]
    assert published["all"]["sensitivity"]
    shown = [name for name, site in published["sites"].items() if site["sensitivity"]]
    assert shown == ([] if guarded else ["A", "B"])


def test_no_small_count_of_predictions_reaches_the_coordinator():
    sites = {n: f.assign(died=(f.lab > 0) * 1) for n, f in with_split(hospitals()).items()}
    sites["A"].loc[0, ["lab", "died"]] = -3, 1
    recording = Recording(study(split=FIXED), sites).run()
    total = recording.one("Tally").total
    assert total["correct"] == total["hits"] == total["false_alarms"] == 0
    published = recording.results["models"]["m"]["metrics"]["federated"]["all"]
    assert published["auroc"]
    assert published["accuracy"] is published["sensitivity"] is None


@pytest.mark.parametrize("guarded", [True, False])
def test_table_one_does_not_leave_over_a_small_sites_test_patient(guarded, monkeypatch):
    if not guarded:
        monkeypatch.setattr(table_one, "described_patients", lambda site: site.rows.first)
    small = hospitals((3,), seed=4)["A"].assign(died=1)
    recording = Recording(study(split=FIXED), with_split(hospitals() | {"small": small})).run()
    everyone = recording.one("TableTotals").total["levels"][-1]
    trained = recording.one("Headcount").total["trained"][0, 1]
    tested = recording.one("Tally").total["positives"][0]
    assert everyone - trained - tested == (0 if guarded else 1)


def class_sizes_that_fit(estimates):
    """The pairs of events and others that a reader of a subgroup's results cannot rule out."""
    events, others = np.meshgrid(np.arange(10, 400), np.arange(10, 400))
    area, ratio = estimates["auroc"]["mean"], estimates["observed_expected"]
    variance = (np.log(ratio["high"] / ratio["low"]) / 2 / 1.96) ** 2
    half_pairs = 2 * events * others
    is_possible = np.abs(np.rint(area * half_pairs) / half_pairs - area) < 5.1e-8
    is_possible &= np.abs((1 / events - 1 / (events + others)) / variance - 1) < 0.06
    return set(zip(events[is_possible], others[is_possible], strict=True))


@pytest.mark.parametrize("guarded", [True, False])
def test_a_reader_cannot_count_the_events_beside_a_withheld_subgroup(guarded, monkeypatch):
    if not guarded:
        monkeypatch.setattr(evaluate, "without_counts", lambda summary: summary)
    sites = with_split(hospitals((600, 500, 400)))
    test = pool(sites).query("split == 'test'")
    oldest = float(np.sort(test.age)[-13])
    table = study(split=FIXED, subgroups=[{"feature": "age", "cuts": [60, oldest]}])
    subgroups = run(table, sites).results["models"]["m"]["subgroups"]
    younger, older, withheld = subgroups.values()
    assert not any(withheld.values())
    ranked, rows = (older, test.age.between(60, oldest, "left"))
    if older["log_loss"]:
        ranked, rows = younger, test.age < 60
    truth = test.died[rows].sum(), (1 - test.died[rows]).sum()
    assert (truth in class_sizes_that_fit(ranked)) != guarded
