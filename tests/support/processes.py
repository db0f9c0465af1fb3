"""Running the command line as real processes."""

import socket
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import tomli_w

COMMAND = [sys.executable, "-m", "fedcohort"]


def cli(*arguments, **options):
    return subprocess.run(
        [*COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=240, **options
    )


def write_study(folder, table, sites):
    (folder / "study.toml").write_text(tomli_w.dumps(table))
    for name, frame in sites.items():
        frame.to_csv(folder / f"{name}.csv", index=False)
    return [folder / "study.toml", *(f"--site={name}={folder / name}.csv" for name in sites)]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (awaited_value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return awaited_value


def alive(processes):
    running = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                running.append(process)
    return running


class Running:
    """A command in the background, with all that it has printed."""

    def __init__(self, log, arguments, env=None, prefix=(), python=sys.executable):
        self.log, self._env = log, env
        self._command = [*prefix, python, *COMMAND[1:], *map(str, arguments)]
        self.start()

    def start(self):
        with self.log.open("a") as file:
            self.process = subprocess.Popen(self._command, stdout=file, stderr=file, env=self._env)

    @property
    def text(self):
        return self.log.read_text()

    def says(self, words, seconds=60):
        try:
            until(lambda: words in self.text, seconds)
        except AssertionError:
            raise AssertionError(f"{words!r} is not in:\n{self.text}") from None

    def ends(self, status, seconds=90):
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(seconds)
        assert self.process.returncode == status, self.text
        assert "Traceback" not in self.text

    def kill(self):
        self.process.kill()
        self.process.wait()
