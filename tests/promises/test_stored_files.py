"""What users stored with a released version opens whole. See stored/README.md."""

import json
import shutil
import tomllib
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
import time_machine
from scipy.special import expit
from sklearn.metrics import log_loss
from stored.seeded_encoder import seeded_weights

import fedcohort
import synthetic
from fedcohort_client.app import Responder
from fedcohort_client.hospital import Hospital
from fedcohort_client.policy import read_policy
from fedcohort_client.state import ledger
from fedcohort_client.state.store import Store
from fedcohort_core.protocol import envelope
from fedcohort_core.protocol.handshake import Hello
from fedcohort_core.protocol.kit import Kit
from fedcohort_core.protocol.refusals import Refusal
from fedcohort_server import run_folder
from fedcohort_server.deployment import deployed
from fedcohort_server.external import study_text
from fedcohort_server.queue_grid import InProcessGrid
from fedcohort_strategies.designs.choice import design_of
from fedcohort_strategies.studies import load_saved_model, read_study
from onnx_runs import onnx_risk
from optional import needs_tenseal
from places import STORED
from pooled_fits import published_terms
from processes import cli

WHILE_THE_KITS_ARE_VALID = datetime(2027, 1, 6, tzinfo=UTC)
SITES = "ABC"


@pytest.fixture
def stored(tmp_path):
    with time_machine.travel(WHILE_THE_KITS_ARE_VALID):
        yield shutil.copytree(STORED, tmp_path / "stored")


@pytest.fixture
def federation(stored):
    return stored / "federation"


def read_json(path):
    return json.loads(path.read_text())


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def open_site(federation, site, study, new_run=False):
    data = federation / f"{site}.csv"
    return Responder(Hospital.open(federation / "kits" / site, study, data, None, new_run))


def run_again(federation, earlier, new_run=False):
    """Run the study of an earlier run with the stored kits and stores."""
    study = federation / earlier / "study.toml"
    sites = {site: open_site(federation, site, study, new_run) for site in SITES}
    with deployed(study, federation / "kits" / "coordinator", federation / "again") as coordinator:
        coordinator.run_on(InProcessGrid(sites))
    for responder in sites.values():
        responder.hospital.store.close()
    return run_folder.read(federation / "again")[1].to_json()


def history(federation, site="A"):
    with closing(Store.read_only(federation / "kits" / site)) as store:
        return list(store.entries()), ledger.charges(store)


@pytest.mark.parametrize(("path", "digest"), read_json(STORED / "studies/digests.json").items())
def test_a_study_keeps_its_digest(path, digest):
    assert read_study(STORED / path).digest == digest


@pytest.mark.parametrize("model", ["run/models/logistic", "run/models/mlp", "private-run/models/m"])
def test_a_model_predicts_as_it_did(federation, model):
    risks = fedcohort.load_model(federation / model).risk(federation / "A.csv")
    expected = read_json(federation / f"risks-{Path(model).name}.json")
    np.testing.assert_allclose(risks, expected, rtol=0, atol=1e-9)


def test_a_model_warns_of_the_rows_that_it_imputes_badly(federation, caplog):
    model, rows = (
        fedcohort.load_model(federation / "run/models/logistic"),
        pd.read_csv(federation / "A.csv"),
    )
    model.risk(rows.dropna())
    assert not caplog.text
    model.risk(
        rows.dropna().assign(
            age=lambda complete_rows: complete_rows.age.mask(np.arange(len(complete_rows)) < 3)
        )
    )
    assert "Train it again. Rows with such a gap: 3 of" in caplog.text


def test_a_model_is_exported_and_validated_as_it_predicts(federation):
    folder, rows = federation / "run/models/logistic", pd.read_csv(federation / "A.csv")
    rows.loc[::4, "age"] = np.nan
    risks = fedcohort.load_model(folder).risk(rows)
    (federation / "external.toml").write_text(study_text(folder, federation))
    validated = synthetic.run(
        federation / "external.toml", {"A": rows}, out=federation / "external"
    )
    loss = synthetic.metric(validated.results, "log_loss", "logistic")
    assert loss == pytest.approx(log_loss(rows.died, risks), abs=1e-6)
    assert "saved by fedcohort 0.1.0" in validated.results["models"]["logistic"]["cautions"][0]
    copy = fedcohort.load_model(federation / "external/models/logistic")
    np.testing.assert_array_equal(copy.risk(rows), risks)
    copy.to_onnx(federation / "model.onnx")
    np.testing.assert_allclose(onnx_risk(federation / "model.onnx", rows), risks, atol=1e-9)


def test_a_runs_spline_is_read_in_harrells_basis(federation):
    results, rows = (
        run_folder.read(federation / "run")[1].to_json(),
        pd.read_csv(federation / "A.csv").dropna(),
    )
    table = tomllib.loads((federation / "run/study.toml").read_text())
    terms = published_terms(table, rows, results["models"]["logistic"], {})
    assert results["models"]["logistic"]["knots"]
    risks = fedcohort.load_model(federation / "run/models/logistic").risk(rows)
    np.testing.assert_allclose(
        expit(terms @ synthetic.estimates(results, "logistic")), risks, atol=1e-9
    )


@pytest.mark.parametrize("model", ["run/models/mlp", "private-run/models/m"])
def test_a_model_has_the_study_that_made_it(federation, model):
    made_by = read_study((federation / model).parents[1] / "study.toml")
    assert load_saved_model(federation / model).study.digest == made_by.digest


@needs_tenseal
def test_the_shares_of_two_tables_predict_as_they_did(stored):
    folder = stored / "vertical-tables"
    data = {party: folder / f"{party}.csv" for party in ("clinic", "lab")}
    risks = fedcohort.load_model(folder / "models" / "m").risk(data)
    np.testing.assert_allclose(risks, read_json(folder / "risks.json"), rtol=0, atol=1e-6)


@needs_tenseal
def test_a_share_with_an_encoder_predicts_as_it_did(stored):
    folder = stored / "vertical-scans"
    path = folder / "model" / "imaging" / "weights.safetensors"
    encoder = seeded_weights(read_json(folder / "encoder-shapes.json"))
    tensors = {f"encoder.{name}": array for name, array in encoder.items()}
    safetensors.numpy.save_file(safetensors.numpy.load_file(path) | tensors, path)
    data = {party: folder / f"{party}.csv" for party in ("clinic", "imaging")}
    risks = fedcohort.load_model(folder / "model").risk(data)
    np.testing.assert_allclose(risks, read_json(folder / "risks.json"), rtol=0, atol=1e-6)


@pytest.mark.parametrize("run", ["federation/run", "federation/private-run", "vertical-tables"])
def test_the_report_of_a_run_is_rebuilt(stored, run):
    results = (stored / run / "results.json").read_bytes()
    done = cli("report", stored / run)
    assert done.returncode == 0, done.stderr
    assert (stored / run / "results.json").read_bytes() == results
    model = next(iter(json.loads(results)["models"].values()))
    area = model["metrics"]["federated"]["all"]["auroc"]["mean"]
    assert f"{area:.3f}" in (stored / run / "report.html").read_text()


@pytest.mark.parametrize(("path", "digest"), read_json(STORED / "studies/digests.json").items())
def test_a_study_is_rebuilt_from_its_canonical_form(path, digest):
    table = json.loads(read_study(STORED / path).canonical)
    assert design_of(table).from_canonical(table, path).digest == digest


def test_the_kits_open(federation):
    assert Kit.read(federation / "kits" / "coordinator", "coordinator").name == "coordinator"
    assert Kit.read(federation / "kits" / "A", "site").name == "A"
    assert read_policy(federation / "kits" / "A").min_other_sites == 1


def test_a_store_has_its_audit_log_and_ledger(federation):
    entries, charges = history(federation)
    assert {entry.study for entry in entries} == {"synthetic", "private", "unfinished"}
    assert [(c.study, c.epsilon) for c in charges] == [("private", 4), ("unfinished", 4)]
    done = cli("audit", federation / "kits" / "A")
    assert "Privacy spent in all: epsilon 8, delta 2e-05" in done.stdout
    assert "The audit chain verifies" in done.stdout


def test_a_finished_study_runs_again_with_the_same_kits_and_stores(federation):
    entries, charges = history(federation)
    assert list(run_again(federation, "run")["sites"]) == list(SITES)
    later_entries, later_charges = history(federation)
    assert later_entries[: len(entries)] == entries
    assert later_charges == charges


def test_an_unfinished_run_is_recognised_and_left_whole(federation):
    out = federation / "unfinished-run"
    before = contents(out)
    with (
        pytest.raises(fedcohort.InputError, match=r"earlier release.*another --out.*--new-run"),
        deployed(out / "study.toml", federation / "kits" / "coordinator", out),
    ):
        pass
    assert contents(out) == before


def test_a_site_does_not_go_on_with_an_unfinished_run_that_it_has_paid_for(federation):
    """Its answers would come from a new plan, and so spend the budget twice for one charge."""
    out = federation / "unfinished-run"
    site = open_site(federation, "A", out / "study.toml")
    run = read_json(out / "resume" / "run.json")["run"]
    (hello,) = envelope.address(Hello(run=run, study=site.hospital.study.canonical), [2])
    assert site(hello).error.code == Refusal.EARLIER_RELEASE
    site.hospital.store.close()


def test_an_unfinished_run_is_started_again_as_the_message_says(federation):
    entries, charges = history(federation)
    assert run_again(federation, "unfinished-run", new_run=True)["privacy"]
    later_entries, later_charges = history(federation)
    assert later_entries[: len(entries)] == entries
    assert later_charges[:-1] == charges
    assert (later_charges[-1].study, later_charges[-1].epsilon) == ("unfinished", 4)
