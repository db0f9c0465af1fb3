"""A real deployment on loopback: kits, a coordinator and clients, each a process of its own."""

import json
import select
import socket
import threading
from contextlib import closing, suppress

from fedcohort.provisioning import Kits
from fedcohort_client.state.store import Store
from processes import Running, cli, free_port, write_study


class Deployment:
    def __init__(self, folder, table, sites):
        self.folder, self.sites, self.port, self.started = folder, list(sites), free_port(), []
        write_study(folder, table, sites)
        self.kits = Kits(folder / "kits", days=2)
        self.kits.found("localhost", self.port)
        for site in sites:
            self.kits.add(site)
        if len(sites) == 2 and "parties" not in table:
            self.allow_two_sites()

    def allow_two_sites(self, more=""):
        """more: other lines for each site's policy."""
        for site in self.sites:
            (self.kit(site) / "policy.toml").write_text(f"min_other_sites = 1\n{more}")

    def kit(self, name):
        return self.folder / "kits" / name

    def _start(self, name, arguments, **options):
        log = self.folder / f"{name}-{len(self.started)}.log"
        self.started.append(Running(log, arguments, **options))
        return self.started[-1]

    def server(self, *more, out="run", **options):
        arguments = [self.folder / "study.toml", "--kit", self.kit("coordinator")]
        return self._start(
            "server", ["server", *arguments, "--out", self.folder / out, *more], **options
        )

    def client(self, site, *more, kit=None, study="study.toml", **options):
        arguments = ["--kit", kit or self.kit(site), "--study", self.folder / study]
        arguments += ["--data", self.folder / f"{site}.csv", "--once", *more]
        return self._start(site, ["client", *arguments], **options)

    def run(self, out="run"):
        for party in [self.server(out=out), *map(self.client, self.sites)]:
            party.ends(0)
        return self.results(out)

    def results(self, out="run"):
        return json.loads((self.folder / out / "results.json").read_text())

    def weights(self, out="run"):
        paths = sorted((self.folder / out).glob("models/*/weights.safetensors"))
        assert paths
        return [path.read_bytes() for path in paths]

    def audit(self, site):
        with closing(Store.read_only(self.kit(site))) as store:
            return list(store.entries())

    def provision(self, *arguments):
        done = cli("provision", "--out", self.folder / "kits", *arguments)
        assert done.returncode == 0, done.stderr

    def dial(self, site, port, host="localhost"):
        (self.kit(site) / "kit.toml").write_text(f'format = 1\nhost = "{host}"\nport = {port}\n')

    def close(self):
        for party in self.started:
            party.kill()


class Relay:
    """Forwards to one loopback port. It can be an HTTP proxy, and drop links that are idle."""

    def __init__(self, target, proxy=False, idle=None):
        self._target, self._proxy, self._idle = target, proxy, idle
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port, self.requests, self.dropped = self._listener.getsockname()[1], [], 0
        self._links = []
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        for link in self._links:
            with suppress(OSError):
                link.shutdown(socket.SHUT_RDWR)

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.cut()

    def _accept(self):
        with suppress(OSError):
            while True:
                self._links.append(self._listener.accept()[0])
                threading.Thread(target=self._forward, args=self._links[-1:], daemon=True).start()

    def _forward(self, near):
        with near, suppress(OSError), socket.create_connection(("127.0.0.1", self._target)) as far:
            if self._proxy:
                self.requests.append(near.recv(4096).split(b"\r\n")[0].decode())
                near.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            while ready := select.select([near, far], [], [], self._idle)[0]:
                for source in ready:
                    if not (data := source.recv(2**16)):
                        return
                    (far if source is near else near).sendall(data)
            self.dropped += 1
