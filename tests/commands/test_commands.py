import json
import signal
import subprocess
import sys

import numpy as np
import pandas as pd
import psutil
import pytest

import fedcohort
import synthetic
from fedcohort import examples
from processes import Running, alive, cli, until, write_study
from synthetic import hospitals, study

MODELS = {"m": synthetic.LOGISTIC, "net": {"type": "mlp", "hidden": [8]}}


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    out = tmp_path_factory.mktemp("demo") / "run"
    done = cli("demo", "--out", out)
    assert done.returncode == 0, done.stderr
    return out, done.stdout


def test_the_demo_leaves_a_run(demo):
    out, printed = demo
    results = json.loads((out / "results.json").read_text())
    assert sorted(site["rows"] for site in results["sites"].values()) == [123, 200, 294, 303]
    for model in ("logistic", "mlp"):
        assert f"{synthetic.metric(results, model=model):.3f}" in printed
        assert 0.85 < synthetic.metric(results, model=model) < 0.92
        assert {path.name for path in (out / "models" / model).iterdir()} == {
            "model.json",
            "weights.safetensors",
        }
    assert (out / "study.toml").read_text() == examples.HEART_STUDY.read_text()
    assert "Cleveland" in (out / "report.html").read_text()


def test_a_finished_run_is_never_overwritten(demo):
    before = (demo[0] / "results.json").read_bytes()
    again = cli("demo", "--out", demo[0])
    assert (again.returncode, (demo[0] / "results.json").read_bytes()) == (2, before)
    assert "finished run" in again.stderr


@pytest.mark.parametrize("model", ["logistic", "mlp"])
def test_predict_gives_the_same_risks_however_the_rows_come(demo, tmp_path, model):
    frame = pd.read_csv(examples.HEART_DATA, dtype=str, keep_default_na=False)[295:310]
    frame["patient_id"] = ["007", "1e3", "a,b", "NA", "1.0", " x", "-5", *"abcdefgh"]

    def predict(rows):
        rows.to_csv(tmp_path / "in.csv", index=False)
        folder = demo[0] / "models" / model
        done = cli("predict", folder, tmp_path / "in.csv", "--out", tmp_path / "out.csv")
        assert done.returncode == 0, done.stderr
        return pd.read_csv(tmp_path / "out.csv", dtype={"patient_id": str}, keep_default_na=False)

    whole = predict(frame)
    assert whole.columns.tolist() == ["patient_id", "risk"]
    assert whole.patient_id.tolist() == frame.patient_id.tolist()
    reordered = predict(frame.iloc[:, ::-1].drop(columns=["num", "patient_id"]))
    np.testing.assert_array_equal(reordered.to_numpy().ravel(), whole.risk)
    one = predict(frame[9:10].assign(patient_id="=1+1"))
    assert one.to_numpy().tolist() == [["'=1+1", pytest.approx(whole.risk[9], abs=1e-12)]]
    loaded = fedcohort.load_model(demo[0] / "models" / model)
    np.testing.assert_allclose(loaded.predict_proba(frame)[:, 1], whole.risk, atol=1e-12)


def test_help_predict_and_check_import_nothing_heavy(demo, tmp_path):
    heavy = {"torch", "flwr", "sklearn", "matplotlib", "scipy"}
    for arguments, unwanted in [
        (["--help"], heavy | {"numpy", "pydantic"}),
        (["predict", demo[0] / "models/mlp", examples.HEART_DATA, "--out", tmp_path / "o"], heavy),
        (["check", examples.HEART_STUDY, examples.HEART_DATA], heavy),
    ]:
        command = [sys.executable, "-X", "importtime", "-m", "fedcohort", *arguments]
        log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
        assert not unwanted & {line.rpartition("|")[2].strip() for line in log.splitlines()}


def test_processes_and_one_process_give_the_same_numbers(tmp_path):
    table, sites = study(MODELS, compare=["local", "pooled"]), hospitals()
    done = cli("simulate", *write_study(tmp_path, table, sites), "--out", tmp_path / "a")
    assert done.returncode == 0, done.stderr
    fedcohort.simulate(table, dict(reversed(sites.items())), out=tmp_path / "b", in_process=True)
    a, b = (json.loads((tmp_path / run / "results.json").read_text()) for run in "ab")
    assert synthetic.timeless(a) == synthetic.timeless(b)
    for model in MODELS:
        a, b = (tmp_path / run / "models" / model / "weights.safetensors" for run in "ab")
        assert a.read_bytes() == b.read_bytes()


def test_the_api_works_in_a_script_with_no_main_guard(tmp_path):
    write_study(tmp_path, study(), hospitals())
    (tmp_path / "script.py").write_text(
        "import fedcohort, psutil\n"
        "run = fedcohort.simulate('study.toml', {name: f'{name}.csv' for name in 'ABC'})\n"
        "print(run.results['sites']['A']['rows'], psutil.Process().children(recursive=True))\n"
    )
    assert subprocess.check_output([sys.executable, "script.py"], cwd=tmp_path) == b"300 []\n"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda frame: frame.drop(columns="lab"), 'no column "lab"'),
        (lambda frame: frame.assign(age="old"), "text where a number belongs"),
        (lambda frame: frame[:0], "has no rows"),
    ],
)
def test_wrong_input_exits_with_2_and_no_traceback(tmp_path, change, message):
    sites = hospitals()
    arguments = write_study(tmp_path, study(), sites | {"B": change(sites["B"])})
    done = cli("simulate", *arguments, "--out", tmp_path / "run")
    assert done.returncode == 2
    assert message in done.stderr
    assert "Site B" in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize(
    ("victim", "number", "status", "message"),
    [
        ("site", signal.SIGKILL, 1, "The process of site B was killed"),
        ("caller", signal.SIGINT, 1, "Interrupted"),
        ("caller", signal.SIGKILL, -9, ""),
    ],
)
def test_a_kill_or_ctrl_c_leaves_no_process_behind(tmp_path, victim, number, status, message):
    table = study({"net": synthetic.QUICK_MLP | {"rounds": 100_000}}, compare=["pooled"])
    arguments = write_study(tmp_path, table, hospitals())
    running = Running(tmp_path / "log", ["simulate", *arguments, "--out", tmp_path / "run"])
    try:
        running.says("Training net")
        caller = psutil.Process(running.process.pid)
        family = caller.children(recursive=True)
        workers = sorted(caller.children()[0].children(), key=lambda process: process.pid)
        assert len(workers) == 4
        (workers[1] if victim == "site" else caller).send_signal(number)
        running.ends(status, seconds=15)
    finally:
        running.kill()
    assert message in running.text
    until(lambda: not alive(family), seconds=5)
    assert not (tmp_path / "run" / "results.json").exists()
