"""The reference workload with 20 repeats, when each site has a 50 ms, 20 Mbit/s link.

`python slow_links.py [ROUND_TRIP_MS]`. A link is a relay on loopback that paces and delays each
direction. The peer trains one repeat at a time, so its figure is 20 times that of one.
"""

import asyncio
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

import flower_grpc
import rounds
import workload

REPEATS, BYTES_A_SECOND = 20, 20e6 / 8


class Links:
    """sent: bytes towards the coordinator, and from it."""

    def __init__(self, round_trip: float) -> None:
        self._delay, self._loop, self.sent = round_trip / 2, asyncio.new_event_loop(), [0, 0]
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    def to(self, port: int) -> int:
        """A new link, as the port to dial."""

        async def connect(near_reader, near_writer):
            with suppress(OSError):
                far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
                up, down = (near_reader, far_writer, 0), (far_reader, near_writer, 1)
                await asyncio.gather(self._carry(*up), self._carry(*down))
            near_writer.close()

        listening = asyncio.start_server(connect, "127.0.0.1", 0)
        server = asyncio.run_coroutine_threadsafe(listening, self._loop).result()
        return server.sockets[0].getsockname()[1]

    async def _carry(self, reader, writer, direction: int) -> None:
        free = 0.0
        while data := await reader.read(2**14):
            free = max(free, self._loop.time()) + len(data) / BYTES_A_SECOND
            self.sent[direction] += len(data)
            self._loop.call_at(free + self._delay, writer.write, data)
        self._loop.call_at(max(free, self._loop.time()) + 2 * self._delay, writer.close)


def row(name: str, training: float, whole: float, links: Links, times: int) -> None:
    up, down = (times * bytes_sent / len(workload.SITE_ROWS) / 1e6 for bytes_sent in links.sent)
    print(f"| {name} | {times * training:.1f} | {times * whole:.1f} | {up:.0f}, {down:.0f} |")


if __name__ == "__main__":
    round_trip = float(sys.argv[1]) / 1e3 if sys.argv[1:] else 0.05
    print("| | training, s | whole command, s | MB from a site, and to it |\n|---|---|---|---|")
    links, start = Links(round_trip), time.perf_counter()
    peer = flower_grpc.coordinate(lambda to: f"127.0.0.1:{links.to(int(to.split(':')[1]))}")
    row("Flower", peer * workload.ROUNDS, time.perf_counter() - start, links, REPEATS)
    with tempfile.TemporaryDirectory() as folder:
        links = Links(round_trip)
        ours, cost = rounds.deployed(Path(folder), False, REPEATS, links.to)
    row("fedcohort", ours * workload.ROUNDS, cost.seconds, links, 1)
    print(f"Training is {peer * REPEATS / ours:.1f} times as fast.")
