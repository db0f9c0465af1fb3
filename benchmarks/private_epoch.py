"""CPU seconds for one epoch of DP-SGD at the five reference sites, side by side with Opacus."""

import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import workload
from fedcohort_core.site.randomness import Randomness
from fedcohort_core.site.rows import Rows
from fedcohort_core.site.site import Site
from fedcohort_strategies.dense.settings import network_of
from fedcohort_strategies.dense.steps import Steps
from fedcohort_strategies.designs.private import declared
from fedcohort_strategies.designs.private.budget import Spend
from fedcohort_strategies.designs.private.training.learner import PrivateLearner
from fedcohort_strategies.studies import study_from_table

NUMBER = {"type": "number", "range": [-8, 8]}
MODEL = {"type": "mlp", "hidden": [40, 10], "batch_size": workload.BATCH, "optimizer": "adam"}
STUDY = study_from_table(
    {
        "name": "reference-workload",
        "outcome": {"column": "died", "positive": [1], "negative": [0]},
        "features": {f"x{index}": NUMBER for index in range(workload.FEATURES)},
        "models": {"mlp": MODEL},
        "validation": {"split": {"column": "split", "test": ["test"]}},
        "privacy": {"epsilon": 1.0},
    },
    "the workload",
)


def epoch_seconds(index: int) -> float:
    x, y = (tensor.numpy() for tensor in workload.training_rows(index))
    site = Site(STUDY, Rows(x.astype(float), y, np.arange(len(y)), np.zeros(len(y), bool)), b"")
    site.adopt(declared.scaling(STUDY, np.bincount(y)[None]))
    weights = network_of(STUDY, "mlp").initial(np.random.default_rng(0))[None]
    spend, steps = (
        Spend(1.0, 1 / np.ceil(len(y) / workload.BATCH), 0),
        Steps.of(STUDY.models["mlp"]),
    )
    learner, seconds = PrivateLearner(site, "mlp", STUDY.models["mlp"]), []
    for epoch in range(5):
        start = time.process_time()
        learner.noisy_steps(
            weights, range(1), steps, spend, 1.0, workload.BATCH, Randomness(b"", epoch)
        )
        seconds.append(time.process_time() - start)
    return min(seconds)


if __name__ == "__main__":
    peer = float(
        subprocess.check_output([sys.executable, Path(__file__).with_name("opacus_epoch.py")])
    )
    fedcohort_seconds = sum(map(epoch_seconds, range(len(workload.SITE_ROWS))))
    print(
        f"Opacus {peer * 1e3:.1f} ms, fedcohort {fedcohort_seconds * 1e3:.1f} ms: "
        f"{peer / fedcohort_seconds:.1f} times faster"
    )
