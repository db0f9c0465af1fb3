"""The CPU against a GPU: a wide network on the reference workload, and the encoder on scans."""

import tempfile
import time
from pathlib import Path

import numpy as np
import torch

import fedcohort
import workload
from fedcohort_core import devices
from fedcohort_strategies.designs.vertical.training.encoder import Encoder


def kernel(folder: Path, device: str):
    workload.write(folder, repeats=20, rounds=10)
    study = folder / "study.toml"
    study.write_text(study.read_text().replace("[40, 10]", "[256, 64]"))
    run = fedcohort.simulate(study, folder / "data.csv", site_column="site", device=device)
    return run.results["models"]["mlp"]["train_seconds"], run.models["mlp"].risk(
        folder / "data.csv"
    )


def encoder(_folder: Path, device: str):
    images = np.random.default_rng(0).integers(256, size=(256, 3, 224, 224), dtype=np.uint8)
    with devices.using(device):
        network = Encoder()
        network.features(images[:8])
        start, features = time.perf_counter(), network.features(images)
    return time.perf_counter() - start, features


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for job in (kernel, encoder):
            seconds, expected = job(Path(folder), "cpu")
            print(f"{job.__name__}: {seconds:.1f} s on the CPU")
            if torch.cuda.is_available():
                seconds, on_gpu = job(Path(folder), "cuda")
                print(f"  {seconds:.1f} s on the GPU, within {np.abs(on_gpu - expected).max():.1g}")
