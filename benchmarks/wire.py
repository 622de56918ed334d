"""Both ends of the wire: a receiver and a crowd of senders, each far cheaper than a relay.

They speak just enough HTTP for that. Times are on the monotonic clock, which processes share.
"""

import asyncio
import itertools
import multiprocessing
import random
import re
import time
from collections import defaultdict
from http import HTTPStatus
from typing import NamedTuple
from urllib.parse import urlsplit

LABEL_BYTES = 16
STALLS = "stalls"
_TICK = 0.005
_LENGTH = re.compile(rb"\r\ncontent-length: *(\d+)", re.IGNORECASE)
_numbers = itertools.count()


class Arrival(NamedTuple):
    at: float
    label: bytes  # the start of the body
    refused: bool


class Delay(NamedTuple):
    """Seconds from `least` to `most`, and `more` on top for a share of the requests."""

    least: float = 0
    most: float = 0
    share: float = 0
    more: float = 0

    def draw(self, dice):
        return dice.uniform(self.least, self.most) + self.more * (dice.random() < self.share)


class Route(NamedTuple):
    """The way out to a limiter, and the way back."""

    limiter: object
    out: Delay
    back: Delay


class _Connection(asyncio.Protocol):
    """Calls `heard(transport, first line's second word, body)` for each request or response."""

    def __init__(self, heard, lost=lambda: None):
        self._heard = heard
        self._lost = lost
        self._buffer = b""

    def connection_made(self, transport):
        self._transport = transport

    def connection_lost(self, error):
        self._lost()

    def data_received(self, data):
        head, blank, body = (received := self._buffer + data).partition(b"\r\n\r\n")
        length = _LENGTH.search(head)
        if not blank or (length and len(body) < int(length[1])):
            self._buffer = received
        else:
            self._buffer = b""
            self._heard(self._transport, head.split(b" ", 2)[1].decode(), body)


async def _receive(pipe, routes):
    loop = asyncio.get_running_loop()
    arrivals, dice = defaultdict(list), defaultdict(lambda: random.Random(0))

    def accept(transport, path, body):
        arrivals[path].append((time.monotonic(), body[:LABEL_BYTES], False))
        transport.write(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n")

    def travel(transport, path, body):
        out, back = routes[path].out.draw(dice[path]), routes[path].back.draw(dice[path])
        loop.call_later(out, judge, transport, path, body, back)

    def judge(transport, path, body, back):
        status, headers = routes[path].limiter.answer(now := time.monotonic())
        arrivals[path].append((now, body[:LABEL_BYTES], status != 200))
        fields = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        head = f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\n{fields}Content-Length: 0\r\n\r\n"
        loop.call_later(back, transport.write, head.encode())

    def tick(due):
        """A receiver that is held up adds that much to the trips, so it says for how long."""
        if (late := loop.time() - due) > _TICK:
            arrivals[STALLS].append((due, late, False))
        loop.call_later(_TICK, tick, loop.time() + _TICK)

    def answer():
        path, take = pipe.recv()
        pipe.send(arrivals.pop(path, []) if take else len(arrivals[path]))

    server = await loop.create_server(
        lambda: _Connection(travel if routes else accept), "127.0.0.1", 0, backlog=1024
    )
    if routes:
        tick(loop.time())
    pipe.send(server.sockets[0].getsockname()[1])
    loop.add_reader(pipe.fileno(), answer)
    await server.serve_forever()


def _run_receiver(*arguments):
    asyncio.run(_receive(*arguments))


class Receiver:
    """A server in a process of its own, which keeps each path's arrivals apart.

    It accepts everything at once, unless it has `routes`, by path. Every path gets the same series
    of random numbers.
    """

    def __init__(self, routes=None):
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_run_receiver, args=(theirs, routes))

    def __enter__(self):
        self._process.start()
        self.url = f"http://127.0.0.1:{self._pipe.recv()}"
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.join()

    def count(self, path):
        self._pipe.send((path, False))
        return self._pipe.recv()

    def longest_stall(self, since):
        return max((late for at, late, _ in self.take(STALLS) if at > since), default=0)

    def take(self, path, count=0):
        """The arrivals since the last `take`, once there are at least `count`."""
        deadline = time.monotonic() + 300
        while (arrived := self.count(path)) < count:
            assert time.monotonic() < deadline, f"{arrived} of {count} arrived at {path}"
            time.sleep(0.02)
        self._pipe.send((path, True))
        return list(map(Arrival._make, self._pipe.recv()))


class Sent(NamedTuple):
    began: float
    ended: float
    labels: list[bytes]

    @property
    def rate(self):
        return len(self.labels) / (self.ended - self.began)


def send(urls, seconds, senders=50, size=1024, headers=lambda number: "", expected="202"):
    """Each sender posts to one of `urls`, a message at a time. Every answer is `expected`."""
    labels, began = [], time.monotonic()

    async def sender(url):
        loop = asyncio.get_running_loop()
        closed, outcome = loop.create_future(), "The connection was dropped."

        def post(transport, status=expected, answer=b""):
            nonlocal outcome
            if status != expected or time.monotonic() > began + seconds:
                outcome = status, answer
                transport.close()
                return
            labels.append(b"%0*d" % (LABEL_BYTES, number := next(_numbers)))
            head = (
                f"POST {url.path} HTTP/1.1\r\nHost: {url.netloc}\r\n{headers(number)}"
                f"Content-Type: text/plain\r\nContent-Length: {size}\r\n\r\n"
            )
            transport.write(head.encode() + labels[-1].ljust(size, b"x"))

        transport, _ = await loop.create_connection(
            lambda: _Connection(post, lambda: closed.set_result(None)), url.hostname, url.port
        )
        post(transport)
        await closed
        assert outcome[0] == expected, outcome

    async def crowd():
        targets = itertools.islice(itertools.cycle(map(urlsplit, urls)), senders)
        await asyncio.gather(*map(sender, targets))

    asyncio.run(crowd())
    return Sent(began, time.monotonic(), labels)


def check_delivered(sent, arrivals):
    assert sorted(each.label for each in arrivals) == sent.labels, "lost or repeated messages"
