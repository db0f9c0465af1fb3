"""The same two apps on Flower's own runtime, which takes seconds for each exchange."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import synthetic
from places import ROOT
from processes import free_port, until


@pytest.mark.slow
def test_superlink_gives_the_coefficients_of_a_simulation(deploy, tmp_path):
    table = synthetic.study(split=synthetic.FIXED)
    sites = synthetic.with_split(synthetic.hospitals((300, 200)))
    deployment, api = deploy(table, sites), free_port()
    home = tmp_path / "flwr"
    home.mkdir()
    (home / "config.toml").write_text(
        f'[superlink.test]\naddress = "127.0.0.1:{api}"\ninsecure = true\n'
    )
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    env = os.environ | {"FLWR_HOME": str(home), "PATH": path}
    study, started = tmp_path / "study.toml", []

    def start(*command):
        with (tmp_path / f"flower-{len(started)}.log").open("w") as log:
            started.append(
                subprocess.Popen(command, env=env, stdout=log, stderr=log, process_group=0)
            )

    try:
        start(
            "flower-superlink",
            "--insecure",
            "--disable-runtime-dependency-installation",
            *("--host=127.0.0.1", f"--port={api}"),
        )
        for site in sites:
            config = f'kit="{deployment.kit(site)}" study="{study}" data="{tmp_path / site}.csv"'
            start(
                "flower-supernode",
                "--insecure",
                *(f"--superlink=127.0.0.1:{api}", f"--port={free_port()}", "--node-config", config),
            )
        config = f'study="{study}" kit="{deployment.kit("coordinator")}" out="{tmp_path / "run"}"'
        command = ["flwr", "run", ROOT / "flower-app", "test", "-c", config]
        until(lambda: subprocess.run(command, env=env).returncode == 0)
        until(lambda: len(list(tmp_path.glob("kits/*/results"))) == 2, seconds=900)
    finally:
        for process in started:
            os.killpg(process.pid, signal.SIGTERM)
            process.wait()
    expected = synthetic.run(table, sites).results
    assert synthetic.estimates(deployment.results()).equals(synthetic.estimates(expected))
