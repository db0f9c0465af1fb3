"""Make the files in version-1/, all from synthetic patients.

Run it only under the release that they pin: commit dc5f3aa, on Python 3.11 with its own
constraints, and with that commit's tests/ folder on PYTHONPATH.
"""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import safetensors.numpy
import tomli_w
from fedcohort_core.vertical.encoder import Encoder
from seeded_encoder import seeded_weights

import fedcohort
import synthetic
import vertical
from deployment import Deployment
from fedcohort import examples
from fedcohort.examples import synthetic_scans
from fedcohort_core.study import Study
from processes import until


def hospitals():
    sites = synthetic.hospitals((160, 140, 120), seed=7)
    for name, frame in sites.items():
        frame.insert(0, "id", [f"{name}{row:03}" for row in range(len(frame))])
        frame.loc[::9, "age"] = np.nan
        frame.loc[4::13, "ward"] = None
    return sites


def plain_study():
    models = {"logistic": synthetic.LOGISTIC, "mlp": synthetic.QUICK_MLP}
    features = {"age": synthetic.number(0, 120, spline=4)}
    table = synthetic.study(models, features, id="id", subgroups=["ward"], compare=["local"])
    return table | {"preprocessing": {"interactions": [["age", "ward"]]}}


def private_study(name, **model):
    table = synthetic.study({"m": model}, id="id", repeats=1)
    return table | {"name": name, "privacy": {"epsilon": 4.0}}


def save_risks(model, data, path):
    path.write_text(json.dumps(fedcohort.load_model(model).risk(data).tolist()))


def make_federation(out):
    """Two finished runs, and then a third that is killed while it trains."""
    out.mkdir()
    sites = hospitals()
    deployment = Deployment(out, plain_study(), sites)
    deployment.run("run")
    private = private_study("private", type="mlp", hidden=[4], strategy="fedavg", rounds=3)
    (out / "study.toml").write_text(tomli_w.dumps(private))
    deployment.run("private-run")
    unfinished = private_study("unfinished", type="logistic", rounds=3000)
    (out / "study.toml").write_text(tomli_w.dumps(unfinished))
    deployment.server(out="unfinished-run")
    for site in sites:
        deployment.client(site)
    until(lambda: list(out.glob("unfinished-run/resume/training.*")), 300)
    deployment.close()
    for model in out.glob("*run/models/*"):
        save_risks(model, sites["A"], out / f"risks-{model.name}.json")
    for pattern in ("*.log", "study.toml", "**/.lock", "**/*-shm", "*/report.html", "**/*.svg"):
        for path in out.glob(pattern):
            path.unlink()


def make_table_shares(out, scratch):
    table, data = vertical.two_tables(rows=80, repeats=1)
    synthetic.run(table, data, out=scratch / "tables")
    shutil.copytree(scratch / "tables", out, ignore=shutil.ignore_patterns("*.svg", "*.html"))
    for party, frame in data.items():
        frame.to_csv(out / f"{party}.csv", index=False)
    save_risks(out / "models" / "m", data, out / "risks.json")


def make_scan_shares(out, scratch):
    """The encoder's 45 MB are left out of the partner's share, since they follow from a seed."""
    shapes = {name: list(array.shape) for name, array in Encoder().state().items()}
    safetensors.numpy.save_file(seeded_weights(shapes), scratch / "model.safetensors")
    os.environ["FEDCOHORT_WEIGHTS"] = str(scratch)
    synthetic_scans.write(scratch, patients=120)
    synthetic.run(*vertical.with_scans(scratch, encoder="resnet18"), out=scratch / "run")
    shutil.copytree(scratch / "run" / "models" / "m", out / "model")
    clinic, imaging = (pd.read_csv(scratch / f"{party}.csv") for party in ("clinic", "imaging"))
    clinic = clinic[clinic.subject.isin(imaging.subject)].head(3)
    imaging = imaging[imaging.subject.isin(clinic.subject)]
    (out / "scans").mkdir()
    for scan in imaging.t1:
        shutil.copyfile(scratch / scan, out / scan)
    data = {"clinic": out / "clinic.csv", "imaging": out / "imaging.csv"}
    clinic.to_csv(data["clinic"], index=False)
    imaging.to_csv(data["imaging"], index=False)
    save_risks(out / "model", data, out / "risks.json")
    path = out / "model" / "imaging" / "weights.safetensors"
    tensors = safetensors.numpy.load_file(path)
    for name, array in seeded_weights(shapes).items():
        assert np.array_equal(tensors.pop(f"encoder.{name}"), array)
    safetensors.numpy.save_file(tensors, path)
    (out / "encoder-shapes.json").write_text(json.dumps(shapes))


def make_studies(out):
    out.mkdir()
    for path in examples.HEART_STUDY.parent.glob("*.toml"):
        shutil.copyfile(path, out / path.name)
    studies = [*out.glob("*.toml"), *out.parent.glob("**/study.toml")]
    digests = {str(path.relative_to(out.parent)): Study.read(path).digest for path in studies}
    (out / "digests.json").write_text(json.dumps(digests, indent=1, sort_keys=True))


if __name__ == "__main__":
    folder = Path(sys.argv[1]).resolve()
    folder.mkdir()
    make_federation(folder / "federation")
    with tempfile.TemporaryDirectory() as temporary:
        make_table_shares(folder / "vertical-tables", Path(temporary))
        make_scan_shares(folder / "vertical-scans", Path(temporary))
    make_studies(folder / "studies")
