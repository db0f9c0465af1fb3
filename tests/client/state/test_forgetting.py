"""What a site forgets leaves no byte in its store's files."""

import signal
import sqlite3
import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest

from bench import Bench
from fedcohort_client.state.store import Store
from synthetic import hospitals, study

SCORE = b"a score!"
KILLED_ON_FORGETTING = f"""
import os, signal, sys
from pathlib import Path
import numpy as np
from fedcohort_client.state.store import Store
store = Store.open(Path(sys.argv[1]))
store._empty_log = lambda: os.kill(os.getpid(), signal.SIGKILL)
with store.transaction():
    store.remember("study", "scores", {{"scores": np.frombuffer({SCORE!r} * 5000)}})
with store.transaction():
    store.forget_memory("study")
"""


def remember(store, study, key="scores", score=SCORE, patients=5000):
    with store.transaction():
        store.remember(study, key, {"scores": np.frombuffer(score * patients)})


def holds_a_score(folder):
    return any(SCORE in path.read_bytes() for path in folder.glob("site.sqlite*"))


def test_the_end_of_a_run_leaves_no_score(tmp_path):
    bench = Bench(study(), hospitals())
    with closing(Store.open(tmp_path)) as store:
        bench.sites["A"].hospital.store = store
        bench.grid.roll.agree_keys()
        bench.conduct()
        remember(store, bench.study.digest)
        assert holds_a_score(tmp_path)
        bench.grid.roll.farewell(bench.sites, lambda _: None)
        assert not holds_a_score(tmp_path)


def test_another_studys_memory_is_kept_and_shelters_nothing(tmp_path):
    with closing(Store.open(tmp_path)) as store:
        for key in range(60):
            remember(store, "ended", str(key % 25), patients=1 + key * 37 % 200)
            remember(store, "running", str(key % 25), b"another!", 1 + key * 53 % 200)
        with store.transaction():
            store.forget_memory("ended")
        assert not holds_a_score(tmp_path)
        assert store.recall("running", "3")["scores"].tobytes().startswith(b"another!")


def test_a_reader_only_delays_it(tmp_path):
    with closing(Store.open(tmp_path)) as store, closing(Store.read_only(tmp_path)) as reader:
        remember(store, "study")
        reader._db.execute("BEGIN")
        reader.fact("head")
        with store.transaction():
            store.forget_memory("study")
        reader._db.rollback()
        with store.transaction():
            pass
        assert not holds_a_score(tmp_path)


def test_a_restart_finishes_what_a_kill_interrupted(tmp_path):
    killed = subprocess.run([sys.executable, "-c", KILLED_ON_FORGETTING, tmp_path])
    assert killed.returncode == -signal.SIGKILL
    assert holds_a_score(tmp_path)
    with closing(Store.open(tmp_path)):
        assert not holds_a_score(tmp_path)


def test_a_site_remembers_more_than_one_sqlite_value_holds():
    store = Store.temporary(b"secret")
    store._db.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, 10_000)
    for key, size in [("scores.1", 9_000), ("scores.10", 7), ("scores.1", 5_000)]:
        store.remember("study", key, {"logits": np.arange(size)})
    np.testing.assert_array_equal(store.recall("study", "scores.1")["logits"], np.arange(5_000))
    np.testing.assert_array_equal(store.recall("study", "scores.10")["logits"], np.arange(7))
    with pytest.raises(KeyError):
        store.recall("study", "scores")
