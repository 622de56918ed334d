"""The proxy beside a bare aiohttp reverse proxy and nginx, with room in the limit."""

import http.client
import statistics
import tempfile
import time
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from urllib.parse import urlsplit

from aiohttp import web

from benchmarks import peer_relays
from benchmarks.harness import interleaved, table
from benchmarks.split import megabytes, sampling
from benchmarks.throughput import NO_LIMIT, SECONDS, cpu_seconds
from benchmarks.wire import Receiver, check_delivered, send
from tests.support import gateways
from tests.support.loopback import LoopbackServer
from tests.support.postgres import Postgres
from tests.support.relay import RelayProcess

CALLS = 500
MEGABYTE = b"x" * 2**20


@contextmanager
def nginx(upstream):
    with gateways.nginx(
        f"upstream api {{ server {urlsplit(upstream).netloc}; keepalive 64; "
        f"keepalive_requests 10000000; }}",
        'proxy_pass http://api; proxy_http_version 1.1; proxy_set_header Connection "";',
    ) as running:
        yield f"http://127.0.0.1:{running.port}/", [running.pid]


@contextmanager
def ours(upstream, folder, name, limit=NO_LIMIT, store=None):
    text = f'store = "{store or f"sqlite:///{name}.db"}"\n'
    text += f'[proxies.p]\nupstream = "{upstream}"\nlimit = "{limit}"'
    with RelayProcess(folder, text, name) as relay:
        yield f"{relay.url}/proxies/p/", [relay.process.pid], relay


def crowd(receiver, url, pids):
    before = cpu_seconds(pids)
    sent = send([url], SECONDS, expected="200")
    check_delivered(sent, receiver.take("/", len(sent.labels)))
    return sent.rate, (cpu_seconds(pids) - before) / len(sent.labels) * 1e6


def one_at_a_time(receiver, url):
    address, took = urlsplit(url), []
    with closing(http.client.HTTPConnection(address.netloc)) as connection:
        for _ in range(CALLS):
            began = time.perf_counter()
            connection.request("POST", address.path, MEGABYTE[:1024])
            answer = connection.getresponse()
            assert (answer.status, answer.read()) == (200, b"")
            took.append(time.perf_counter() - began)
    receiver.take("/", CALLS)
    return statistics.median(took) * 1e3


def speed(folder):
    with ExitStack() as stack:
        receiver, enter = stack.enter_context(Receiver()), stack.enter_context
        database = enter(enter(Postgres(fsync=True)).database())
        ends = {
            "Sluicegate, SQLite": enter(ours(receiver.url, folder, "second"))[:2],
            "The same, a limit per hour": enter(ours(receiver.url, folder, "hour", "9000000/h"))[
                :2
            ],
            "Sluicegate, PostgreSQL": enter(ours(receiver.url, folder, "pg", store=database))[:2],
            "A bare aiohttp proxy": enter(
                peer_relays.running([peer_relays.reverse_proxy], receiver.url, folder)
            ),
            "nginx": enter(nginx(receiver.url)),
        }
        crowds = {name: partial(crowd, receiver, *end) for name, end in ends.items()}
        interleaved(crowds, 1)  # to warm up
        rates = interleaved(crowds)
        urls = {"": f"{receiver.url}/"} | {name: url for name, (url, _) in ends.items()}
        times = interleaved({n: partial(one_at_a_time, receiver, url) for n, url in urls.items()})
    bare = rates["A bare aiohttp proxy"][0]
    table(
        "1 KiB calls from 50 callers, and the time added to a lone one",
        ("", "calls a second", "of the bare proxy's", "CPU µs a call", "ms added, median"),
        [
            (
                name,
                f"{rate:,.0f}",
                f"{rate / bare:.0%}",
                f"{cpu:.0f}",
                f"{times[name] - times['']:.2f}",
            )
            for name, (rate, cpu) in rates.items()
        ],
    )


class Mirror(LoopbackServer):
    """Answers with as many megabytes as it was sent."""

    async def _start(self):
        self._runner = web.ServerRunner(web.Server(self._handle, access_log=None))
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0).start()
        return self._runner.addresses[0][1]

    async def _stop(self):
        await self._runner.cleanup()

    async def _handle(self, request):
        size = sum([len(chunk) async for chunk in request.content.iter_any()])
        await (response := web.StreamResponse()).prepare(request)
        for _ in range(size // len(MEGABYTE)):
            await response.write(MEGABYTE)
        return response


def large_bodies(folder):
    rows = []
    with Mirror() as mirror, ours(f"http://127.0.0.1:{mirror.port}", folder, "large") as started:
        address, relay = urlsplit(started[0]), started[2]
        for size in (1, 100, 1000):
            with (
                sampling(partial(megabytes, relay)) as memory,
                closing(http.client.HTTPConnection(address.netloc)) as connection,
            ):
                began = time.perf_counter()
                connection.request("PUT", address.path, (MEGABYTE for _ in range(size)))
                pieces = iter(partial(connection.getresponse().read, len(MEGABYTE)), b"")
                assert sum(map(len, pieces)) == size * len(MEGABYTE)
                rows.append(
                    (
                        size,
                        f"{time.perf_counter() - began:.2f}",
                        f"{max([megabytes(relay), *memory]):.0f}",
                    )
                )
    table("A body up, and then as much down", ("MiB", "seconds", "peak MB"), rows)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        speed(folder)
        large_bodies(folder)
