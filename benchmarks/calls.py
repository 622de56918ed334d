"""What one call costs in memory, and what importing costs, beside the peers."""

import asyncio
import compileall
import subprocess
import sys
import threading
import time
from collections import deque
from functools import partial

import aiolimiter
import limits.aio
import throttled.asyncio

import sluicegate
from benchmarks import peers
from benchmarks.harness import interleaved, ranking
from sluicegate import Throttle

CALLS = 20_000
ROOM = 10**9


def bare_deque(count):
    lock, stamps = threading.Lock(), deque()

    def allow(key):
        with lock:
            now = time.monotonic()
            while stamps and stamps[0] <= now - 3600:
                stamps.popleft()
            if len(stamps) >= count:
                return False
            stamps.append(now)
            return True

    return allow


def deciders(count):
    """Makers of a function and the arguments that it is called with."""

    def of_limits(window):
        hit, item = peers.with_limits(window, count)
        return hit, (item, "k")

    def of_throttled(window):
        return peers.throttled_py(window, count).limit, ("k",)

    def of_pyrate(window):
        return peers.pyrate_limiter(window, count).try_acquire, ("k", 1, False)

    return {
        "Sluicegate, sliding": lambda: (Throttle(f"{count}/h").allow, ("k",)),
        **{f"limits, {w}": partial(of_limits, w) for w in peers.LIMITS_WINDOWS},
        **{f"throttled-py, {w}": partial(of_throttled, w) for w in peers.THROTTLED_WINDOWS},
        **{f"PyrateLimiter, {w}": partial(of_pyrate, w) for w in peers.PYRATE_WINDOWS},
        "a bare locked deque": lambda: (bare_deque(count), ("k",)),
    }


def nanoseconds(make, spend_first=0, admitted=None):
    call, arguments = make()
    for _ in range(spend_first):
        call(*arguments)
    began = time.thread_time_ns()
    for _ in range(CALLS):
        answer = call(*arguments)
    took = time.thread_time_ns() - began
    if admitted is not None:
        assert (not answer.limited if hasattr(answer, "limited") else answer) == admitted
    return took / CALLS


def decorators():
    def by_hand(window):
        hit, item = peers.with_limits(window, ROOM)
        return lambda fn: lambda: fn() if hit(item, "k") else None

    return {
        "Sluicegate, sliding": lambda: Throttle(f"{ROOM}/h")(key="k"),
        **{f"limits, {w} (by hand)": partial(by_hand, w) for w in peers.LIMITS_WINDOWS},
        **{
            f"throttled-py, {w}": partial(peers.throttled_py, w, ROOM, key="k")
            for w in peers.THROTTLED_WINDOWS
        },
        **{
            f"PyrateLimiter, {w}": lambda w=w: peers.pyrate_limiter(w, ROOM).as_decorator(name="k")
            for w in peers.PYRATE_WINDOWS
        },
    }


async def entering(context):
    for _ in range(CALLS):
        async with context():
            pass


async def awaiting(call, *arguments):
    for _ in range(CALLS):
        assert await call(*arguments)


def async_loops():
    async def of_limits(window):
        limiter = limits.aio.strategies.STRATEGIES[window](limits.aio.storage.MemoryStorage())
        await awaiting(limiter.hit, limits.RateLimitItemPerHour(ROOM), "k")

    def reusing(limiter):
        return entering(lambda: limiter)

    def of_throttled(window):
        return reusing(peers.throttled_py(window, ROOM, api=throttled.asyncio, key="k"))

    def of_pyrate(window):
        return awaiting(peers.pyrate_limiter(window, ROOM).try_acquire_async, "k")

    return {
        "Sluicegate, sliding": lambda: entering(partial(Throttle(f"{ROOM}/h").permit, "k")),
        **{f"limits, {w}": partial(of_limits, w) for w in peers.LIMITS_WINDOWS},
        **{f"throttled-py, {w}": partial(of_throttled, w) for w in peers.THROTTLED_WINDOWS},
        **{f"PyrateLimiter, {w}": partial(of_pyrate, w) for w in peers.PYRATE_WINDOWS},
        "aiolimiter (no keys)": lambda: reusing(aiolimiter.AsyncLimiter(ROOM, 3600)),
    }


def async_nanoseconds(make):
    async def timed():
        loop, began = make(), time.thread_time_ns()
        await loop
        return (time.thread_time_ns() - began) / CALLS

    return asyncio.run(timed())


def import_microseconds(module):
    program = (
        f"import time; t = time.perf_counter(); import {module}; print(time.perf_counter() - t)"
    )
    return float(subprocess.check_output([sys.executable, "-c", program])) * 1e6


def compare(title, unit, measure, makers, rounds=5):
    """Shows each peer in its fastest window."""
    runs = {name: partial(measure, make) for name, make in makers.items()}
    results = interleaved(runs, rounds)
    fastest = {}
    for name in results:
        peer = name.partition(",")[0]
        fastest[peer] = min(fastest.get(peer, name), name, key=results.get)
    ranking(title, unit, {name: results[name] for name in fastest.values()})


def main():
    admitted = partial(nanoseconds, admitted=True)
    compare("allow(), admitted (20,000/h)", "ns", admitted, deciders(CALLS))
    refused = partial(nanoseconds, spend_first=100, admitted=False)
    compare("allow(), refused (100/h)", "ns", refused, deciders(100))
    decorated = {
        name: lambda make=make: (make()(lambda: 1), ()) for name, make in decorators().items()
    }
    compare("A decorated call", "ns", admitted, decorated)
    compare("async with permit()", "ns", async_nanoseconds, async_loops())
    # pip compiled the peers when it installed them, but not this editable install.
    compileall.compile_dir(sluicegate.__path__[0], quiet=1)
    modules = ("sluicegate", "limits", "throttled", "pyrate_limiter", "aiolimiter")
    compare("import", "µs", import_microseconds, {name: name for name in modules})


if __name__ == "__main__":
    main()
