"""Installing: which Python `make` takes, and plain pip outside the checkout."""

import os
import shutil
import subprocess
import sys

import pytest

import synthetic
from fedcohort import InputError, examples
from fedcohort_strategies.designs.vertical import study
from places import ROOT
from pooled_fits import PLAIN, assert_equals_statsmodels

needs_make = pytest.mark.skipif(not shutil.which("make"), reason="needs make")


def program(folder, name, script):
    (folder / name).write_text(f"#!/bin/sh\n{script}\n")
    (folder / name).chmod(0o755)


def find_python(version, **environment):
    command = [ROOT / "scripts" / "find-python", version]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | environment, capture_output=True)
    return done.stdout.decode().strip()


def test_the_projects_python_is_preferred_then_pyenvs_then_python3(tmp_path):
    # Like pyenv's shim, this fails in a folder whose .python-version is not installed.
    program(tmp_path, "python3", "[ ! -e .python-version ] && echo default")
    program(tmp_path, "python3.14", "exit 127")
    assert find_python("3.14", PATH=str(tmp_path)) == "default"
    program(tmp_path, "pyenv", '[ "$PYENV_VERSION" = 3.14 ] && echo from-pyenv')
    assert find_python("3.14", PATH=str(tmp_path)) == "from-pyenv"
    program(tmp_path, "python3.14", "echo on-the-path")
    assert find_python("3.14", PATH=str(tmp_path)) == "on-the-path"


@needs_make
def test_an_environment_of_another_python_is_rebuilt(tmp_path):
    def planned():
        command = ["make", "--dry-run", "demo", f"VENV={tmp_path}", f"PYTHON={sys.executable}"]
        return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout

    (tmp_path / "bin").mkdir()
    for name in ("pyvenv.cfg", "installed"):
        (tmp_path / name).touch()
    program(tmp_path / "bin", "python", f'exec "{sys.executable}" "$@"')
    assert "install" not in planned()
    program(tmp_path / "bin", "python", "echo /usr 3.11.2")
    assert "venv --clear" in planned()
    assert "pip install" in planned()


def test_a_vertical_study_says_which_python_it_needs(monkeypatch, tmp_path):
    monkeypatch.setattr(study, "find_spec", lambda name: name != "tenseal")
    monkeypatch.setattr(sys, "version_info", (3, 15, 0))
    with pytest.raises(InputError, match=r"needs TenSEAL.*Python 3\.14"):
        examples.write("scans-synthetic", tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.parametrize("version", ["3.14", "3.15"])
def test_plain_pip_gives_a_working_command(source, version, tmp_path):
    """On 3.15 it runs the demo, and on 3.14 the vertical example. It needs a package index."""

    def run(*command):
        clean = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        subprocess.run(command, cwd=tmp_path, env=clean, check=True)

    if not (python := find_python(version)).endswith(version):
        pytest.skip(f"there is no Python {version}")
    address = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run(sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", ROOT)
        address = next(tmp_path.glob("*.whl")).as_uri()
    run(python, "-m", "venv", "env")
    run("env/bin/pip", "install", "--quiet", f"fedcohort[vertical] @ {address}")
    if version == "3.15":
        run("env/bin/fedcohort", "demo", "--out", "run")
    else:
        run("env/bin/fedcohort", "example", "scans-synthetic", "--out", ".")
        parties = "--site=clinic=clinic.csv", "--site=imaging=imaging.csv"
        run("env/bin/fedcohort", "simulate", "study.toml", *parties, "--out", "run")
    shutil.rmtree(tmp_path / "env")
    assert (tmp_path / "run" / "report.html").exists()


@pytest.mark.slow
def test_a_coordinator_and_its_sites_may_have_different_pythons(deploy):
    """It needs the environment that .ci/run makes for 3.15."""
    if not (newer := ROOT / ".venv-3.15" / "bin" / "python").exists():
        pytest.skip("needs: make demo PYTHON=python3.15 VENV=.venv-3.15")
    table, sites = synthetic.study(PLAIN), synthetic.hospitals()
    deployment = deploy(table, sites)
    for party in [deployment.server(python=newer), *map(deployment.client, sites)]:
        party.ends(0)
    assert_equals_statsmodels(table, sites, deployment.results())
