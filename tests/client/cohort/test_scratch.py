"""Unzipped records do not outlive the process that reads them."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import contextmanager

import psutil
import pytest

from fedcohort_client.cohort.scratch import scratch_folder
from histories import random_histories
from processes import until
from records import write

PAUSED_BUILD = """
import sys, time
from pathlib import Path
from fedcohort_client.cohort import build
build.Records.load = lambda *_: print(flush=True) or time.sleep(60)
build.build(None, Path(sys.argv[1]))
"""


@pytest.fixture
def temporary(tmp_path, monkeypatch):
    (folder := tmp_path / "temporary").mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


@contextmanager
def reading_a_zip_file(tmp_path, temporary):
    """A process that has unzipped some records. Its whole group is killed at the end."""
    records = write(tmp_path / "records", random_histories(20, seed=0).frames())
    command = [sys.executable, "-c", PAUSED_BUILD, shutil.make_archive(records, "zip", records)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, process_group=0) as process:
        try:
            process.stdout.readline()
            assert list(temporary.rglob("*.csv"))
            yield psutil.Process(process.pid)
        finally:
            os.killpg(process.pid, signal.SIGKILL)


def test_a_kill_leaves_no_records(tmp_path, temporary):
    with reading_a_zip_file(tmp_path, temporary):
        pass
    until(lambda: not list(temporary.iterdir()), seconds=10)


def test_the_next_start_removes_what_a_power_cut_left_and_nothing_in_use(tmp_path, temporary):
    with reading_a_zip_file(tmp_path, temporary) as process:
        (watcher,) = process.children()
        watcher.kill()
        with scratch_folder():
            pass
    assert list(temporary.rglob("*.csv"))
    with scratch_folder() as folder:
        assert list(temporary.iterdir()) == [folder]
    assert not list(temporary.iterdir())
