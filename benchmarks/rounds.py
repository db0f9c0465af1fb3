"""Seconds a round on the reference workload, side by side with the fastest peer.

`python rounds.py [TRIALS]` prints the medians as a Markdown table. Trials are interleaved, so that
a change in the machine's speed reaches all alike. One further run of each measures memory.
"""

import json
import socket
import statistics
import sys
import tempfile
from functools import partial
from pathlib import Path

import pandas as pd

import workload
from measure import FEDCOHORT, Cost, measure


def peer(_folder: Path, memory: bool) -> tuple[float, Cost]:
    cost = measure([sys.executable, Path(__file__).with_name("flower_grpc.py")], memory=memory)
    return float(cost.output), cost


def simulated(repeats: int, folder: Path, memory: bool) -> tuple[float, Cost]:
    workload.write(folder, repeats)
    command = [*FEDCOHORT, "simulate", folder / "study.toml", "--data", folder / "data.csv"]
    cost = measure([*command, "--site-column", "site", "--out", folder / "run"], memory=memory)
    return _a_round(folder) / repeats, cost


def deployed(folder: Path, memory: bool, repeats: int = 1, route=None) -> tuple[float, Cost]:
    """route: gives the port that a site dials, for the coordinator's."""
    workload.write(folder, repeats)
    sites = dict(list(pd.read_csv(folder / "data.csv", dtype=str).groupby("site")))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = ["--host", "127.0.0.1", "--port", port := probe.getsockname()[1]]
    kits, study = folder / "kits", folder / "study.toml"
    measure([*FEDCOHORT, "provision", *address, "--sites", ",".join(sites), "--out", kits])
    commands = [
        [*FEDCOHORT, "server", study, "--kit", kits / "coordinator", "--out", folder / "run"]
    ]
    for site, rows in sites.items():
        rows.to_csv(data := folder / f"{site}.csv", index=False)
        if route:
            dialled = f'format = 1\nhost = "127.0.0.1"\nport = {route(port)}\n'
            (kits / site / "kit.toml").write_text(dialled)
        site_options = ["--kit", kits / site, "--study", study, "--data", data]
        commands.append([*FEDCOHORT, "client", *site_options, "--once"])
    cost = measure(*commands, memory=memory)
    return _a_round(folder), cost


def _a_round(folder: Path) -> float:
    results = json.loads((folder / "run" / "results.json").read_text())
    return results["models"]["mlp"]["train_seconds"] / workload.ROUNDS


CASES = {
    "Flower's legacy gRPC, unencrypted": peer,
    "`simulate`, one repeat": partial(simulated, 1),
    "`simulate`, 490 repeats, for each": partial(simulated, 490),
    "`server` and `client`s, durable writes": deployed,
}


def run(case, memory: bool) -> tuple[float, Cost]:
    with tempfile.TemporaryDirectory() as folder:
        return case(Path(folder), memory)


if __name__ == "__main__":
    trials = int(sys.argv[1]) if len(sys.argv) > 1 else 3
    timings = [[run(case, False) for case in CASES.values()] for _ in range(trials)]
    rounds = [statistics.median(trial[at][0] for trial in timings) for at in range(len(CASES))]
    print("| | ms a round | times faster | whole command, s | peak memory, GB |")
    print("|---|---|---|---|---|")
    for at, (name, case) in enumerate(CASES.items()):
        whole = statistics.median(trial[at][1].seconds for trial in timings)
        figures = rounds[at] * 1e3, rounds[0] / rounds[at], whole, run(case, True)[1].gigabytes
        print("| {} | {:.2f} | {:.1f} | {:.1f} | {:.2f} |".format(name, *figures))
