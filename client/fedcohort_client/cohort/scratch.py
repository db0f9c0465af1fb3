"""Provides a temporary folder for patients' records, which does not outlive its process.

A killed process cannot tidy up, so a small watcher waits for it to end and then removes the folder.
If the watcher dies too, as in a power cut, the next process to need such a folder removes the old.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

_PREFIX = "fedcohort-records-"
_LOCK = ".lock"
# A service manager signals all of a service's processes, so the watcher ignores SIGTERM.
_WATCHER = """\
import shutil, signal, sys
signal.signal(signal.SIGTERM, signal.SIG_IGN)
sys.stdin.buffer.read()
shutil.rmtree(sys.argv[1], ignore_errors=True)
"""


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """Yield a new folder that only this user can read, and remove it afterwards."""
    _remove_abandoned()
    with tempfile.TemporaryDirectory(prefix=_PREFIX) as name:
        command = [sys.executable, "-I", "-S", "-c", _WATCHER, name]
        # In a session of its own, it survives a signal to this process's group. Leaving the block
        # closes its pipe, as a kill would, and waits for it.
        with (
            subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True),
            FileLock(Path(name, _LOCK)),
        ):
            yield Path(name)


def _remove_abandoned() -> None:
    """Remove this user's folders that hold records and that no living process has locked."""
    for folder in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        # The lock's Timeout is an OSError, as is a folder that has just gone.
        with suppress(OSError):
            is_this_users = not folder.is_symlink() and folder.stat().st_uid == os.getuid()
            # An empty folder may belong to a process that is about to lock it.
            if is_this_users and any(path.name != _LOCK for path in folder.iterdir()):
                with FileLock(folder / _LOCK, timeout=0):
                    shutil.rmtree(folder)
