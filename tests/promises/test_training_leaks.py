"""What the totals over training rows give away. Each attack also runs with its guard off."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.spatial import KDTree
from scipy.special import expit

import synthetic
from fedcohort_client.policy import Policy
from fedcohort_client.sources import read_rows
from fedcohort_core.protocol.refusals import RefusedError
from fedcohort_core.protocol.secure_sum import narrow
from fedcohort_core.saved import saved_model
from fedcohort_core.site import splits
from fedcohort_core.site.blinding import Blinding, inner_product
from fedcohort_core.site.splits import TEST
from fedcohort_core.study.encoding import standardise
from fedcohort_strategies.dense.kernel import Stack
from fedcohort_strategies.dense.settings import network_of
from fedcohort_strategies.prepare import coverage, rare_terms
from fedcohort_strategies.regression import gram
from fedcohort_strategies.regression.derivatives import from_upper
from recording import Recording
from synthetic import hospitals, number, study

YES_OR_NO = {"type": "category", "levels": ["no", "yes"]}


def dealt(frame):
    return {name: frame[at::3] for at, name in enumerate("ABC")}


def with_rare_terms(holders, repeats, seed=0, **model):
    """A number that only so many patients have, and a level that as many hold."""
    frame, random = synthetic.patients(600, seed), np.random.default_rng(seed)
    frame = frame.assign(troponin=np.nan, hiv="no")
    frame.loc[random.choice(600, holders, replace=False), "troponin"] = random.gamma(9, 2, holders)
    frame.loc[random.choice(600, holders, replace=False), "hiv"] = "yes"
    features = {"troponin": number(0, 200), "hiv": YES_OR_NO}
    table = study({"m": {"type": "logistic", **model}}, features, repeats=repeats, seed=seed)
    return Recording(table, dealt(frame))


def without_rare_term_rule(monkeypatch):
    fewest = rare_terms.fewest

    def training_only(*given):
        least = fewest(*given)
        return least * (np.arange(least.shape[1]) == rare_terms.TRAINING)

    monkeypatch.setattr(rare_terms, "fewest", training_only)


def values_solved(recording):
    """The true values that follow from two replicates which differ by one or two holders."""
    term = recording.study.encoding.terms.index("troponin")
    unit, sums = recording.study.encoding.unit[term], recording.one("Sums").total
    request, squares = recording.one("Squares")
    count, total = sums["observed"][:, term], narrow(sums["sums"])[:, term] * unit
    square = narrow(squares["squares"])[:, term] * unit**2 + count * request.mean[:, term] ** 2
    fewer, less, less_square = (a[count > 0, None] - a[count > 0] for a in (count, total, square))
    two, swapped = fewer == 2, (fewer == 0) & (np.abs(less) > 1e-6)
    guesses = [less[fewer == 1], (less_square[swapped] / less[swapped] + less[swapped]) / 2]
    gap = np.sqrt(np.abs(2 * less_square[two] - less[two] ** 2))
    guesses = np.concatenate([*guesses, (less[two] + gap) / 2, (less[two] - gap) / 2])
    return [v for v in recording.frame.troponin.dropna() if (np.abs(guesses - v) < 1e-9).any()]


def outcomes_exposed(recording):
    """Whether two replicates' first gradients differ by the outcomes of just one or two holders."""
    term = recording.study.encoding.terms.index("hiv=yes")
    is_sent = recording.all("Gradient")[0].total["gradient"][:, term] != 0
    trained = recording.roles[is_sent][:, recording.frame.hiv == "yes"] != TEST
    apart = (trained[:, None] != trained).sum(axis=-1)
    return bool(((apart > 0) & (apart <= 2)).any())


def rare_cases():
    for holders in (10, 12, 16, 20, 25, 33, 40, 46, 60):
        for repeats in (20, 490):
            marks = (
                [] if holders in (12, 33) or (holders, repeats) == (46, 490) else [pytest.mark.slow]
            )
            yield pytest.param(holders, repeats, marks=marks)


@pytest.mark.parametrize(("holders", "repeats"), list(rare_cases()))
def test_the_repeats_give_no_value_or_outcome_of_a_rare_term(holders, repeats):
    recording = with_rare_terms(holders, repeats, rounds=4)
    scaling, _ = recording.train()
    assert scaling.factor[0].all()
    assert values_solved(recording) == []
    assert not outcomes_exposed(recording)


def test_without_the_rule_the_repeats_give_values_and_outcomes(monkeypatch):
    without_rare_term_rule(monkeypatch)
    recording = with_rare_terms(12, 490, rounds=4)
    recording.train()
    assert len(values_solved(recording)) == 12
    assert outcomes_exposed(recording)


@pytest.mark.parametrize("guarded", [True, False])
def test_the_folds_that_choose_l1_give_no_gradient_of_a_rare_term(guarded, monkeypatch):
    if not guarded:
        without_rare_term_rule(monkeypatch)
    recording = with_rare_terms(12, 1, l1="auto")
    recording.train()
    term = recording.study.encoding.terms.index("troponin")
    folds = recording.all("Gradient", "tuning")[0].total["gradient"][:5]
    assert folds[:, term].any() != guarded
    assert recording.all("Gradient", "training")[0].total["gradient"][0, term]


@pytest.mark.parametrize("guarded", [True, False])
def test_a_twin_without_a_fold_learns_nothing_from_a_rare_term(guarded, monkeypatch):
    if not guarded:
        without_rare_term_rule(monkeypatch)
    recording = with_rare_terms(12, 1, type="mlp", hidden=[4], strategy="fedsgd", l2=0)
    recording.train()
    term = recording.study.encoding.terms.index("troponin")
    first_layer, _ = network_of(recording.study, "m").layers(
        recording.all("Update")[0].total["weights"]
    )
    saved, _, twin, _ = first_layer[..., term].any(axis=1)
    assert saved
    assert twin != guarded


def test_an_interaction_does_not_single_out_the_one_holder_outside_it():
    frame = synthetic.patients(600, 0).assign(a="no", b="no")
    frame.loc[:40, "a"], frame.loc[1:200, "b"] = "yes", "yes"
    table = study(features={"a": YES_OR_NO, "b": YES_OR_NO})
    table["preprocessing"] = {"interactions": [["a", "b"]]}
    assert Recording(table, dealt(frame)).scaling().factor[0, -3:].tolist() == [1, 1, 0]
    frame.loc[:12, "b"] = "no"
    assert Recording(table, dealt(frame)).scaling().factor[0, -3:].tolist() == [1, 1, 1]


@pytest.mark.parametrize("guarded", [True, False])
def test_a_rare_class_is_not_split(guarded, monkeypatch):
    """The saved model's first gradient less a repeat's would add up three patients' rows."""
    if not guarded:
        monkeypatch.setattr(coverage, "untested_classes", lambda *_: np.zeros(2, dtype=bool))
    frame = synthetic.patients(600, 0).assign(died=0)
    frame.loc[:11, "died"] = 1
    recording = Recording(study(), dealt(frame)).run()
    events = recording.one("Holders").total["classes"][:, 1]
    assert (events[0] - events[1:]).tolist() == [0 if guarded else 3] * 3
    assert any("never tested" in note for note in recording.results["notes"]) == guarded


def cell_of_two_levels(recording, upper):
    """The weight of the patients who hold both of the last two terms."""
    matrix, (a, b) = from_upper(upper), recording.one("Adopt").request.mean[0, -2:]
    return matrix[-3, -2] + a * matrix[-2, -1] + b * matrix[-3, -1] + a * b * matrix[-1, -1]


@pytest.mark.parametrize("guarded", [True, False])
def test_no_hessian_has_the_cell_of_one_patient(guarded, monkeypatch):
    if not guarded:
        monkeypatch.setattr(gram, "_is_sound", lambda _: True)
        monkeypatch.setattr(Blinding, "rotation", lambda _, size: np.eye(size))
    frame = synthetic.patients(600, 0).assign(a="no", b="no")
    frame.loc[:29, "a"], frame.loc[29:58, "b"] = "yes", "yes"
    table = study({"m": {"type": "logistic", "l2": 0}}, {"a": YES_OR_NO, "b": YES_OR_NO})
    recording = Recording(table, dealt(frame))
    scaling, weights = recording.train()
    values = read_rows(recording.study, frame[29:30]).values
    terms = recording.study.encoding.encode(values, np.empty(0))
    inputs = standardise(terms, scaling.mean[0], scaling.factor[0])
    risk = expit(inputs[0] @ weights[0, :-1] + weights[0, -1])
    count = 4 * cell_of_two_levels(recording, recording.one("Gram").total["gram"])
    weight = cell_of_two_levels(recording, recording.one("Hessian").total["information"])
    assert (abs(count - 1) < 0.01) != guarded
    assert (abs(weight - risk * (1 - risk)) < 0.01) != guarded
    inverse = np.linalg.inv(from_upper(recording.one("Hessian").total["information"]))
    sent_to_sites = recording.one("Diagonal").request.padded
    assert abs(np.corrcoef(from_upper(sent_to_sites).ravel(), inverse.ravel())[0, 1]) < 0.5


def denominators(model, term, rows):
    """Those near the number of rows for which the saved mean is a whole count, to its precision."""
    mean = model.mean[model.study.encoding.terms.index(term)]
    precision = max(1 / mean.as_integer_ratio()[1] / 2, 1e-12)
    near = np.arange(rows - 12, rows + 1)
    return near[np.abs(mean * near - np.rint(mean * near)) <= precision * near].tolist()


@pytest.mark.parametrize("guarded", [True, False])
def test_a_saved_mean_gives_no_denominator(guarded, monkeypatch):
    if not guarded:
        monkeypatch.setattr(saved_model, "_PATIENTS_A_STEP", 1e-12)
    sites = hospitals((301, 200, 150))
    sites["A"].loc[:1, "ward"] = None
    recording = Recording(study(), sites).run()
    model = recording.findings.models(recording.study)["m"]
    assert denominators(model, "ward=icu", 651) == (list(range(639, 652)) if guarded else [649])
    assert [float(f"{factor:.2g}") for factor in model.factor] == model.factor.tolist()


def test_rounded_means_change_no_risk_of_a_complete_row():
    sites = hospitals()
    sites["A"].loc[::5, ["age", "ward"]] = None
    recording = Recording(study({"m": synthetic.QUICK_MLP}), sites).run()
    scaling, saved = (
        recording.findings.history.scaling,
        recording.findings.models(recording.study)["m"],
    )
    exact = {"mean": scaling.mean[0], "factor": scaling.factor[0]}
    exact = replace(saved, weights=recording.findings.history.parameters("m")[0], **exact)
    values = read_rows(recording.study, recording.frame).values
    error = np.abs(saved.predictions(values) - exact.predictions(values))[:, 0]
    assert error[~np.isnan(values).any(axis=1)].max() < 1e-12
    assert 0 < error.max() < 0.002


@pytest.mark.parametrize("guarded", [True, False])
def test_a_slightly_larger_test_fraction_gives_no_row(guarded, monkeypatch):
    if not guarded:
        generator = splits.generator
        monkeypatch.setattr(splits, "generator", lambda *labels: generator(*labels[:-1]))
    sums = []
    for fraction in (0.3, 0.302):
        recording = Recording(study(test_fraction=fraction), hospitals())
        recording.scaling()
        sums.append(narrow(recording.one("Sums").total["sums"]) * recording.study.encoding.unit)
    differences = (sums[0] - sums[1])[1:, 1]
    is_a_row = np.abs(differences[:, None] - recording.frame.lab.to_numpy()).min(axis=1) < 1e-9
    assert is_a_row.tolist() == [not guarded] * 3


def test_by_default_no_site_votes_on_features():
    def recorded(**search):
        table = study({"m": {"type": "logistic", "select": "bee_colony", **search}})
        recording = Recording(table, hospitals((400, 200, 100)))
        recording.train()
        return recording

    default, voting = recorded(), recorded(search="site")
    assert not default.all("Vote")
    Policy().require(default.study, "A")
    # Sites of 400, 200 and 100 rows are the three binary digits of a feature's votes.
    assert set(voting.one("Vote").total["votes"][0] / 100) <= set(range(8))
    with pytest.raises(RefusedError, match="vote on features"):
        Policy().require(voting.study, "A")


def test_table_one_counts_no_rare_level_and_no_small_bin():
    recording = with_rare_terms(3, 1).run()
    total = recording.one("TableTotals").total
    for counts in (total["levels"], total["bins"][:2]):
        assert counts[counts > 0].min() >= 10
    assert recording.results["table_one"]["hiv"]["all"]["levels"]["yes"] is None
    for _, answer in recording.all("Below"):
        assert (answer["reached"] % 1 != 0).mean() > 0.99


@pytest.mark.parametrize("sites", [1, 3, 1000])
def test_blinded_parts_add_up_to_a_comparison_and_a_product(sites):
    random = np.random.default_rng(sites)
    counts = random.multinomial(np.arange(30), np.ones(sites) / sites).T
    left, right = random.integers(50, size=(2, sites, 2, 8))
    blindings = [Blinding(b"key", place=place, sites=sites) for place in range(sites)]
    words = [np.rint(b.at_least(c, 10) * 2**32) for b, c in zip(blindings, counts, strict=True)]
    assert (sum(words) > 0).tolist() == (np.arange(30) >= 10).tolist()
    parts = list(map(Blinding.factors, blindings, left, right, strict=True))
    total = {name: np.sum([part[name] for part in parts], axis=0) for name in parts[0]}
    assert inner_product(total).tolist() == (left.sum(0) * right.sum(0)).sum(-1).tolist()


def rows_read_from_updates(recording):
    """Those whose inputs are a hidden neuron's change between two requests, over its bias's."""
    network, scaling = network_of(recording.study, "m"), recording.one("Adopt").request
    weights = np.array([exchange.request.weights[0] for exchange in recording.all("Update")])
    changes = np.diff(network.layers(weights.astype(float))[0], axis=0)
    changes = changes[np.abs(changes[..., -1]) > 1e-5]
    values = read_rows(recording.study, recording.frame).values
    terms = recording.study.encoding.encode(values, np.empty(0))
    inputs = standardise(terms, scaling.mean[0], scaling.factor[0])
    distances, _ = KDTree(changes[:, :-1] / changes[:, -1:]).query(inputs, p=np.inf)
    return np.flatnonzero(distances < 0.005)


@pytest.mark.parametrize("guarded", [True, False])
@pytest.mark.parametrize("visits", [1, 12])
def test_no_neuron_is_moved_by_one_patient(guarded, visits, monkeypatch):
    if not guarded:
        monkeypatch.setattr(Stack, "moved_by_few", lambda *_: np.False_)
    sites = {
        name: frame.assign(id=frame.index).loc[frame.index.repeat(visits)].reset_index(drop=True)
        for name, frame in hospitals((120, 90, 60)).items()
    }
    model = {"type": "mlp", "hidden": [60, 10], "rounds": 40}
    recording = Recording(study({"m": model}, id="id", repeats=1), sites)
    recording.train()
    assert bool(len(rows_read_from_updates(recording))) != guarded
