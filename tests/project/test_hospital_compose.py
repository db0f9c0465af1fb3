"""docker/hospital.yml, with its variables filled in as Compose fills them. No container is run."""

import posixpath
import re
import shlex
from pathlib import Path

import pytest
import yaml

from places import ROOT

COMPOSE = ROOT / "docker" / "hospital.yml"


@pytest.mark.parametrize(
    "data", ["/srv/export.xlsx", "/srv/St Mary's/May 2026.csv.gz", "/kit/omop", "./export.parquet"]
)
def test_the_client_is_given_the_export_under_its_own_name(data):
    def filled(text):
        return re.sub(r"\$\{(\w+)[^}]*\}", lambda name: data if name[1] == "DATA" else "", text)

    service = yaml.safe_load(COMPOSE.read_text())["services"]["hospital"]
    command = shlex.split(filled(service["command"]))
    given = posixpath.normpath(command[command.index("--data") + 1])
    (mount,) = (volume for volume in service["volumes"] if filled(volume["source"]) == data)
    assert given == posixpath.normpath(filled(mount["target"]))
    assert given.startswith("/data/")
    assert Path(given).name == Path(data).name
    assert mount["read_only"]
