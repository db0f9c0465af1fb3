"""The manual's own model family, added as the manual says, passes the contract suite."""

import os
import re
import shutil
import subprocess
import sys

from places import ROOT

FAMILY, REGISTRY_LINE, *_ = re.findall(
    r"```python\n(.*?)```", (ROOT / "docs" / "strategies.md").read_text(), re.DOTALL
)


def test_a_family_is_one_module_and_one_line(tmp_path):
    package = tmp_path / "fedcohort_strategies"
    shutil.copytree(ROOT / "strategies" / "fedcohort_strategies", package)
    (package / "models" / "centroid.py").write_text(FAMILY)
    registry = (package / "registry.py").read_text()
    assert REGISTRY_LINE.count("\n") == 1
    (package / "registry.py").write_text(registry.removesuffix("}\n") + REGISTRY_LINE + "}\n")
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    contract = ROOT / "tests" / "promises" / "test_contract.py"
    options = "-k", "centroid", "--basetemp", tmp_path / "runs", "-p", "no:cacheprovider"
    done = subprocess.run(
        [sys.executable, "-m", "pytest", contract, *options],
        env=os.environ | {"PYTHONPATH": path},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout
    assert "12 passed" in done.stdout
