import json
from contextlib import closing
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import confusion_matrix, roc_auc_score

import fedcohort
import synthetic
import vertical
from fedcohort import InputError
from fedcohort.joint_model import JointModel
from fedcohort_client.state.store import Store
from fedcohort_core import arrays
from fedcohort_core.site.splits import HOLDOUT
from fedcohort_strategies.designs.vertical import parts, weights
from fedcohort_strategies.designs.vertical.encryption.products import PublicKey, SecretKey
from fedcohort_strategies.designs.vertical.training.encoder import Encoder
from fedcohort_strategies.designs.vertical.training.schedule import Schedule
from fedcohort_strategies.studies import load_share
from processes import cli, until, write_study
from synthetic import metric

KEY = SecretKey()
SIZES = st.integers(1, 40)


@settings(max_examples=8)
@given(lanes=SIZES, rows=SIZES, inner=SIZES)
def test_an_encrypted_product_equals_numpys(lanes, rows, inner):
    rng, public = np.random.default_rng(0), PublicKey(KEY.public())
    left, right = rng.normal(size=(lanes, rows, inner)), rng.uniform(-4e3, 4e3, (lanes, inner, 10))
    left[:, rows // 2 :], offset = 0, rng.normal(size=(lanes, rows, 10))
    decrypted_product = KEY.decrypt(
        public.multiply(left, KEY.encrypt(right, rows), offset), right, rows
    )
    np.testing.assert_allclose(decrypted_product, left @ right + offset, rtol=0, atol=1e-5)


def test_the_partner_has_no_secret_key_and_returns_fresh_randomness():
    public, ones = PublicKey(KEY.public()), np.ones((1, 4, 4))
    assert not public._context.has_secret_key()
    letter = KEY.encrypt(ones, 4)
    first, second = (public.multiply(ones, letter, ones)["0"][-50_000:] for _ in "ab")
    assert np.mean(first == second) < 0.1


def reference(holder, partner, initial):
    """The saved model's steps by plain autograd, with everything in one place."""
    model, key = holder.study.models["m"], holder.memory["common"]["key"]
    ours, theirs = (arrays.under("weights", parts.share(p, "m").tensors) for p in (holder, partner))
    inputs = np.nan_to_num(holder.terms - ours["mean"]) * ours["factor"]
    other = np.nan_to_num(partner.terms - theirs["mean"]) @ theirs["projection"][0]
    x, y = (
        torch.tensor(unaligned[key.argsort()]) for unaligned in (inputs, holder.rows.outcome * 1.0)
    )
    h = torch.tensor(other[partner.memory["common"]["key"].argsort()])
    tensors = [torch.tensor(initial_weights[-1], requires_grad=True) for initial_weights in initial]
    plan = Schedule.of(model, [1, 2, 0], holder.memory["drawn"])
    for epoch in range(ours["epoch"][0]):
        for keys in (batch[-1][batch[-1] >= 0] for batch in plan.batches(epoch)):
            (*bottom, joint, top, w), hidden = tensors, x[keys]
            for layer in bottom:
                hidden = torch.tanh(hidden @ layer[:-1] + layer[-1])
            logit = torch.tanh(hidden @ joint[:-1] + joint[-1] + h[keys] @ w) @ top[:-1] + top[-1]
            loss = torch.nn.functional.binary_cross_entropy_with_logits(logit[:, 0], y[keys])
            for tensor, slope in zip(tensors, torch.autograd.grad(loss, tensors), strict=True):
                tensor.data[: None if tensor is w else -1] *= plan.decay[-1].item()
                tensor.data -= model.learning_rate * slope
    return [tensor.detach().numpy() for tensor in tensors]


def test_encrypted_training_takes_the_steps_of_plain_gradient_descent(monkeypatch):
    holder, partner = vertical.parties(*vertical.two_tables(epochs=6))
    starts, epoch = [], parts.holder.Training._epoch
    monkeypatch.setattr(
        parts.holder.Training, "_epoch", lambda self, w, e: starts.append(w) or epoch(self, w, e)
    )
    vertical.talk(holder, partner)
    resting = partner.memory["fit m federated 1"]["weights.share"]
    initial = [*arrays.under("head", starts[0]).values(), starts[0]["share"] + resting]
    *head, layer = reference(holder, partner, initial)
    saved = parts.share(holder, "m").tensors
    np.testing.assert_allclose(vertical.layer_weights(holder, partner)[0], layer, atol=1e-4)
    for depth, expected in enumerate(head):
        np.testing.assert_allclose(saved[f"weights.head.{depth}"][0], expected, atol=1e-4)
    assert np.abs(layer - initial[-1][-1]).max() > 0.1
    assert np.abs(saved["weights.share"]).mean() > 1000


@pytest.mark.parametrize("end_to_end", [False, True])
def test_a_conversation_broken_anywhere_ends_the_same(scans, end_to_end):
    made = vertical.two_tables(60, repeats=1)
    if end_to_end:
        made = vertical.with_scans(scans, train_encoder=True, epochs=2, batch_size=256)
    whole, broken = vertical.parties(*made), vertical.parties(*made)
    vertical.talk(*whole)
    for turns in (4, 15, 16, 17, 18, 19) if not end_to_end else (11, 12, 13):
        vertical.talk(*broken, turns)
    assert broken[0].memory["bookmark"]["done"] > 0
    vertical.talk(*broken)
    np.testing.assert_allclose(
        *(vertical.layer_weights(*parties) for parties in (whole, broken)), atol=1e-3
    )


def test_a_test_row_moves_no_weight():
    table, data = vertical.two_tables()
    table["validation"], data["clinic"] = (
        {"split": synthetic.FIXED},
        synthetic.with_split(data)["clinic"],
    )
    trained_weights = []
    for _ in range(2):
        vertical.talk(*(pair := vertical.parties(table, data)))
        trained_weights.append(vertical.layer_weights(*pair))
        data["clinic"].loc[3, ["age", "died"]] = 119, 1 - data["clinic"].died[3]
        data["lab"].loc[3, "lab"] = 9
    np.testing.assert_allclose(*trained_weights, atol=1e-5)


def test_results_equal_scikit_learns_and_a_giveaway_is_named(tmp_path):
    table, data = vertical.two_tables(900, epochs=4)
    table["validation"] = {"split": synthetic.FIXED}
    clinic = synthetic.with_split(data)["clinic"]
    data["clinic"] = clinic.assign(age=clinic.age.mask(clinic.died == 1, clinic.age + 14))
    finished = synthetic.run(table, data, out=tmp_path)
    test, model = (clinic.split == "test").to_numpy(), finished.results["models"]["m"]
    died, risk = clinic.died[test], finished.models["m"].risk(data)[test]
    assert metric(finished.results) == pytest.approx(roc_auc_score(died, risk), abs=6e-4)
    assert metric(finished.results, arm="pooled") == pytest.approx(
        metric(finished.results), abs=2e-3
    )
    assert metric(finished.results) > metric(finished.results, arm="partner")
    holder_results = json.loads((tmp_path / "parties" / "clinic" / "results.json").read_text())[
        "models"
    ]["m"]
    assert holder_results["confusion"] == confusion_matrix(died, risk > 0.5).tolist()
    recall = np.mean(risk[died == 1] > 0.5)
    assert holder_results["classes"]["positive"]["sensitivity"]["mean"] == pytest.approx(recall)
    assert all(n is None or n % 5 == 0 for row in model["confusion"].values() for n in row.values())
    assert [caution[:20] for caution in model["cautions"]] == ['"age" alone nearly g']
    assert "alone nearly gives" in (tmp_path / "report.html").read_text()
    assert "<svg" in (tmp_path / "parties" / "lab" / "pca.svg").read_text()
    assert cli("report", tmp_path).returncode == 0


def clear_risks(folder, data):
    """From both shares added up, written without the product's layer."""
    ours, theirs = (
        arrays.from_bytes((folder / party / "weights.safetensors").read_bytes())
        for party in ("clinic", "imaging")
    )
    study = fedcohort.load_model(folder)._study
    holder, partner = vertical.parties(study.model_dump(exclude_unset=True), data)
    features = Encoder(arrays.under("encoder", theirs)).features(partner.rows.images)
    features[~partner.rows.scanned] = np.nan
    features = pd.DataFrame(features).groupby(np.array(partner.rows.keys)).mean()
    centred = (features - theirs["weights.mean"][0]).fillna(0).reindex(holder.rows.keys)
    joined = centred.values @ theirs["weights.projection"][0]
    joined = joined @ (ours["weights.share"] + theirs["weights.share"])[0]
    values = np.nan_to_num(holder.terms - ours["weights.mean"]) * ours["weights.factor"]
    for depth in range(4):
        layer = ours[f"weights.head.{depth}"][0]
        values = values @ layer[:-1] + layer[-1] + (joined if depth == 2 else 0)
        values = np.tanh(values) if depth < 3 else np.exp(values)
    return values / (values.sum(axis=1, keepdims=True) + (values.shape[1] == 1))


def test_the_example_runs_and_predicts_as_in_the_clear(tmp_path):
    command = cli("example", "scans-synthetic", "--out", tmp_path).stdout.split()[-6:]
    (study := tmp_path / "study.toml").write_text(study.read_text().replace("ts = 5", "ts = 1"))
    assert (done := cli(*command)).returncode == 0, done.stderr
    results = json.loads((tmp_path / "run" / "results.json").read_text())
    assert metric(results, model="joint") > metric(results, model="joint", arm="local") + 0.05
    data = {party: tmp_path / f"{party}.csv" for party in ("clinic", "imaging")}
    for party, column in (("clinic", "age"), ("imaging", "t1")):
        frame = pd.read_csv(data[party]).drop(columns="group", errors="ignore")
        frame.assign(**{column: frame[column].mask(frame.index % 3 == 0)}).to_csv(data[party])
    model, out = tmp_path / "run" / "models" / "joint", tmp_path / "risks.csv"
    done = cli("predict", model, *command[2:4], "--out", out)
    assert done.returncode == 0, done.stderr
    risks = pd.read_csv(out, index_col="subject")
    assert (risks.index[0], risks.isna().any(axis=1).sum()) == ("S0000", 24)
    np.testing.assert_allclose(risks, clear_risks(model, data), atol=1e-5)
    with pytest.raises(InputError, match="only clinic's share"):
        fedcohort.load_model(model / "clinic")


def test_end_to_end_training_lowers_the_loss_and_moves_the_encoder(scans):
    losses_and_weights = []
    for rate in ({"encoder_learning_rate": 1e-30}, {}):
        holder, partner = vertical.parties(*vertical.with_scans(scans, train_encoder=True, **rate))
        vertical.talk(holder, partner)
        loss = holder.memory[parts.fit_name("m", "federated", [0])]["curves"][0, -1]
        losses_and_weights.append((loss, parts.share(partner, "m").tensors["encoder.conv1.weight"]))
    (still, before), (trained, after) = losses_and_weights
    print("training loss with the encoder still, and trained", still, trained)
    assert trained[-1] < min(trained[0], still[-1])
    assert np.abs(after - before).max() > 1e-6


def test_validation_rows_stop_an_overfitting_model():
    table, data = vertical.two_tables(100, epochs=300, l2=0, learning_rate=0.5)
    data["clinic"] = data["clinic"].assign(died=np.random.default_rng(0).integers(2, size=100))
    holder = parts.in_the_clear(*vertical.parties(table, data), "pooled")
    fit = holder.memory["fit m pooled 1"]
    assert (holder.memory["drawn"]["roles"] == HOLDOUT).any(axis=1).all()
    for epoch, loss in zip(fit["weights.epoch"], fit["curves"][1], strict=True):
        assert loss[epoch - 1] < loss.min() + 0.14
    assert np.max(fit["curves"][1, :, -1] - fit["curves"][1].min(axis=1)) > 0.3


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"parties": {"clinic": ["died", "age"], "lab": ["lab", "gene"]}}, 'must hold "ward"'),
        ({"parties": {"a": ["died", "age", "ward", "lab", "gene"], "b": []}}, "b holds no feature"),
        ({"parties": {"a": ["died", "age", "ward"], "../b": ["lab", "gene"]}}, "a name of its own"),
        ({"models": {"m": {"type": "vertical", "train_encoder": True}}}, 'of type "scan"'),
        ({"models": {"m": {"type": "vertical", "epoch": 3}}}, 'Did you mean "epochs"'),
        ({"preprocessing": {"impute": "knn"}}, "cannot have"),
    ],
)
def test_a_wrong_study_is_refused(change, message):
    with pytest.raises(InputError, match=message):
        synthetic.parse(vertical.two_tables()[0] | change)


def test_absent_weights_name_the_download(scans, tmp_path, monkeypatch):
    monkeypatch.setenv(weights.VARIABLE, str(tmp_path))
    with pytest.raises(InputError, match="fedcohort download resnet18"):
        synthetic.run(*vertical.with_scans(scans, encoder="resnet18"))


def test_a_deployment_survives_kills_and_then_predicts_jointly(deploy, tmp_path):
    table, data = vertical.two_tables(repeats=1, epochs=40)
    deployment = deploy(table, data)
    assert "Sealed for clinic" in cli("check", tmp_path / "study.toml", tmp_path / "lab.csv").stdout
    server, clinic, lab = deployment.server(), *map(deployment.client, data)
    server.says("Training m")
    for victim in (lab, server, clinic):
        before = len(deployment.audit("lab"))
        until(lambda before=before: len(deployment.audit("lab")) > before + 40)
        victim.kill()
        victim.start()
    for party in (server, clinic, lab):
        party.ends(0)
    entries = deployment.audit("lab")
    assert {entry.form for entry in entries if entry.kind == "Turn"} == {"sealed"}
    assert [entry.kind for entry in entries].count("Roster") >= 4
    assert deployment.results()["models"]["m"]["metrics"].keys() == {"federated", "local"}
    assert not (tmp_path / "run" / "models").exists()

    shares = {site: next(deployment.kit(site).glob("results/*/models/m")) for site in data}
    pair = vertical.parties(table, data)
    for at, site in enumerate(data):
        with closing(Store.read_only(deployment.kit(site))) as store:
            pair[at] = replace(pair[at], secret=store.secret)
    vertical.talk(*pair)
    resumed = sum(load_share(folder).tensors["weights.share"] for folder in shares.values())
    np.testing.assert_allclose(resumed, vertical.layer_weights(*pair), atol=1e-4)

    new = {"clinic": data["clinic"][:5].drop(columns="died"), "lab": data["lab"]}
    write_study(tmp_path, table, new)
    clients = [deployment.client(site, "--predict", share) for site, share in shares.items()]
    for party in (deployment.server("--predict", "m", out="predicted"), *clients):
        party.ends(0)
    (risks,) = (tmp_path / "kits").glob("*/results/*/risks.csv")
    expected = JointModel(list(shares.values())).risk(new)
    assert risks.is_relative_to(deployment.kit("clinic"))
    np.testing.assert_allclose(pd.read_csv(risks).risk, expected, atol=1e-5)


@pytest.mark.slow
def test_ixi_with_the_downloaded_encoder(public_data, tmp_path):
    """Needs `fedcohort download resnet18`."""
    ixi, study = public_data / "ixi", public_data.parent / "studies" / "ixi-vertical.toml"
    data = {"clinic": ixi / "subjects.csv", "imaging": ixi / "scans.csv"}
    finished = fedcohort.simulate(study, data, out=tmp_path)
    joint, alone = (metric(finished.results, model="joint", arm=a) for a in ("federated", "local"))
    assert joint >= max(0.79, alone + 0.07)
    expected = clear_risks(tmp_path / "models" / "joint", data)[:, 0]
    np.testing.assert_allclose(finished.models["joint"].risk(data), expected, atol=1e-5)
