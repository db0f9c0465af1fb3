"""How time and memory grow with rows, features and sites, on synthetic tables.

`python scale.py [ROWS,FEATURES,SITES ...]` runs the study that `init` drafts, with five repeats:
a logistic model in three arms, and the whole report.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

from measure import FEDCOHORT, measure

SIZES = "100000,100,10", "1000000,100,10", "100000,1000,10", "100000,100,100", "1000000,100,100"
_PIECE = 50_000


def write(path: Path, rows: int, features: int, sites: int) -> None:
    """A fifth of the features are categories, and a twentieth of the numbers are missing."""
    rng = np.random.default_rng(0)
    with path.open("wb") as file:
        for start in range(0, rows, _PIECE):
            x = rng.normal(size=(features, min(_PIECE, rows - start))).round(2)
            columns = {
                f"x{at}": pa.array(feature_values, mask=rng.random(len(feature_values)) < 0.05)
                if at % 5
                else feature_values > 0.5
                for at, feature_values in enumerate(x)
            }
            columns["died"] = x[:10].sum(0) / 2 + rng.logistic(size=x.shape[1]) > 2
            columns["site"] = rng.integers(sites, size=x.shape[1])
            options = pyarrow.csv.WriteOptions(include_header=not start)
            pyarrow.csv.write_csv(pa.table(columns), file, options)


def costs(folder: Path):
    data, study, run = folder / "data.csv", folder / "study.toml", folder / "run"
    yield measure([*FEDCOHORT, "init", data, "--outcome", "died", "--out", study])
    study.write_text(study.read_text() + "\n[validation]\nrepeats = 5\n")
    yield measure([*FEDCOHORT, "check", study, data])
    yield measure(
        [*FEDCOHORT, "simulate", study, "--data", data, "--site-column", "site", "--out", run]
    )
    yield measure(
        [*FEDCOHORT, "predict", run / "models" / "logistic", data, "--out", folder / "p.csv"]
    )


if __name__ == "__main__":
    print(
        "| Rows | Features | Sites | `init` | `check` | `simulate` | `predict` |"
        + "\n"
        + "|---" * 7
        + "|"
    )
    for size in sys.argv[1:] or SIZES:
        with tempfile.TemporaryDirectory() as folder:
            write(Path(folder, "data.csv"), *(numbers := [int(n) for n in size.split(",")]))
            cells = [
                f"{cost.seconds:.1f} s, {cost.gigabytes:.1f} GB" for cost in costs(Path(folder))
            ]
        print("|", " | ".join([*(f"{n:,}" for n in numbers), *cells]), "|", flush=True)
