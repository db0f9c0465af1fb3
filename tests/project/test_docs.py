"""The manual's code runs, and its links lead somewhere."""

import os
import re
import runpy
import shlex
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import typer

import synthetic
from bench import Bench
from fedcohort import cli
from fedcohort_core.protocol.kit import Kit
from fedcohort_server.grpc_grid import GrpcGrid
from fedcohort_strategies.models.logistic.model import Logistic
from optional import needs_tenseal
from places import ROOT
from processes import free_port
from synthetic import hospitals, study

*_, OWN_STRATEGY, OWN_APP = re.findall(
    r"```python\n(.*?)```", (ROOT / "docs" / "strategies.md").read_text(), re.DOTALL
)
PAGES = ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))
LONG = "differential-privacy", "heart-study", "covid-study", "diabetes-study"


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def test_every_command_in_the_manual_parses():
    commands, seen = typer.main.get_command(cli.app).commands, set()
    for text in (text for page in PAGES for text in blocks(page, "(?:sh|text)")):
        for line in re.findall(
            r"^ *fedcohort (.*?)(?: &)?$", text.replace("\\\n", ""), re.MULTILINE
        ):
            name, *arguments = shlex.split(line, comments=True)
            commands[name].make_context(name, arguments)
            seen.add(name)
    assert len(seen) > 10


@pytest.mark.parametrize(
    "page",
    [
        "../README",
        "tutorial",
        pytest.param("vertical", marks=[pytest.mark.slow, needs_tenseal]),
        *(pytest.param(page, marks=pytest.mark.slow) for page in LONG),
    ],
)
def test_a_pages_commands_run_as_written(page, tmp_path):
    """All but those that install."""
    page = ROOT / "docs" / f"{page}.md"
    script = re.sub(r"(?m)^(make|pip) .*", "", "".join(blocks(page, "sh")))
    script += "".join(f"python -c {shlex.quote(code)}\n" for code in blocks(page, "python"))
    path = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    command = ["bash", "-euc", script.replace("9092", str(free_port()))]
    with subprocess.Popen(command, cwd=tmp_path, env=os.environ | path, process_group=0) as shell:
        try:
            assert shell.wait(1200) == 0
        finally:
            with suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)
    assert list(tmp_path.glob("**/report.html"))


def test_the_reference_is_that_of_the_code():
    written = runpy.run_path(str(ROOT / "docs" / "reference.py"))["page"]()
    assert (ROOT / "docs" / "reference.md").read_text("utf-8") == written


def test_links_lead_to_a_file_and_a_heading():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page, path)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
                slugs = [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
                assert anchor in slugs, (page, anchor)


def test_the_example_strategy_adds_half_of_its_last_step(monkeypatch):
    def weights(rounds):
        model = {"type": "logistic", "strategy": "fedavg", "rounds": rounds}
        bench = Bench(study({"m": model}), hospitals())
        scaling, trained = bench.train()
        return next(bench.study.fitting("m")).first_weights(scaling), trained

    (start, first), (_, second), defined = weights(1), weights(2), {}
    exec(OWN_STRATEGY, defined)
    monkeypatch.setitem(Logistic.trainers, "fedavg", defined["FedMomentum"])
    np.testing.assert_allclose(weights(2)[1], second + 0.5 * (first - start), atol=1e-5)


def test_the_example_app_fits_the_model_of_a_simulation(deploy, tmp_path):
    table = study({"logistic": synthetic.LOGISTIC}, split=synthetic.FIXED)
    sites = synthetic.with_split(hospitals((300, 200)))
    deployment = deploy(table, sites)
    kit = Kit.read(deployment.kit("coordinator"), "coordinator")
    with GrpcGrid(kit, f"127.0.0.1:{kit.address.port}", lambda _: True, 2**26) as grid:
        for site in sites:
            deployment.client(site)
        defined = {
            "grid": grid,
            "study_file": tmp_path / "study.toml",
            "kit_folder": deployment.kit("coordinator"),
            "run_folder": tmp_path / "run",
        }
        exec(OWN_APP, defined)
    weights = defined["result"].arrays["parameters"].numpy()
    np.testing.assert_allclose(weights, Bench(table, sites).train("logistic")[1])
    simulated = synthetic.run(table, sites).models["logistic"]
    np.testing.assert_allclose(defined["model"].risk(sites["A"]), simulated.risk(sites["A"]))
