"""Each example's plan, and the results of those whose models are exact or seeded.

Run it to write them again, after a change that is meant to alter them.
"""

import json
import tempfile
import tomllib
from pathlib import Path

import synthetic
from fedcohort import examples
from fedcohort_core.protocol.plan import plan
from places import ROOT

PINNED = ROOT / "tests" / "promises" / "pinned"
STUDIES = sorted(path.stem for path in examples.HEART_STUDY.parent.glob("*.toml"))
WITH_RESULTS = "heart-disease", "covid-synthetic", "covid-synthetic-private"
# These depend on the last round that a fit takes, and so on the processor's last bits.
_UNPINNED = {
    "version",
    "run",
    "releases",
    "rounds",
    "train_seconds",
    "bytes_sent",
    "learning",
    "curves",
}


def plan_of(example):
    """One line for each release: its stage, request, most rounds, shapes and noise."""
    table = tomllib.loads(examples.HEART_STUDY.with_name(f"{example}.toml").read_text())
    study = synthetic.parse(table).with_site_count(4, simulated=True)
    lines = [f"digest {study.digest}"]
    for (stage, request), release in plan(study).items():
        shapes = " ".join(f"{name}{list(shape)}" for name, shape in release.shapes.items())
        lines.append(f"{stage} {request} {release.times} {shapes} {release.noise:.4g}")
    return "\n".join(lines) + "\n"


def results_of(example):
    """Each figure by its path, of the example's first model on two splits."""
    with tempfile.TemporaryDirectory() as folder:
        (study,), _ = examples.write(example, Path(folder))
        table = tomllib.loads(study.read_text())
        table["models"] = dict([next(iter(table["models"].items()))])
        table["validation"] = table.get("validation", {}) | {"repeats": 2, "compare": []}
        table["report"] = {"table_one": example == "heart-disease"}
        results = synthetic.run(table, Path(folder, "data.csv"), site_column="hospital").results
    return dict(_flattened(results, ""))


def _flattened(value, path):
    if isinstance(value, dict | list) and value:
        for key, part in value.items() if isinstance(value, dict) else enumerate(value):
            if key not in _UNPINNED:
                yield from _flattened(part, f"{path}/{key}")
    else:
        yield path, json.dumps(value) if isinstance(value, dict | list) else value


if __name__ == "__main__":
    PINNED.mkdir(exist_ok=True)
    for name in STUDIES:
        (PINNED / f"{name}.plan.txt").write_text(plan_of(name))
    for name in WITH_RESULTS:
        (PINNED / f"{name}.results.json").write_text(json.dumps(results_of(name), indent=0) + "\n")
