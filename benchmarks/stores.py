"""python -m benchmarks.stores [WORD]: calls a second on each shared store, beside the peers.

All are admitted, for one key. Unless a title says otherwise, `allow()` has one limit, and a wrapped
call has two.
"""

import asyncio
import itertools
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from threading import Barrier

import pyrate_limiter as pyrate
import throttled.asyncio
from psycopg_pool import ConnectionPool

from benchmarks import peers
from benchmarks.harness import interleaved, ranking, table
from sluicegate import Throttle
from tests.support.postgres import Postgres
from tests.support.redis import RedisServer

ROOM = 10**8
SECONDS = 1.0
LONGER = {"s": "10s", "h": "day"}
WORD = " ".join(sys.argv[1:])  # which a title must have
_pools = []  # one that is collected in its own thread prints an error
_names = (f"run{number}" for number in itertools.count())


def ours(url, limit, name):
    return partial(Throttle(limit, store=url, name=name).allow, "k")


def of_limits(url, window, name):
    return partial(*peers.with_limits(window, ROOM, url), name)


def of_throttled(url, window, name):
    limiter = peers.throttled_py(window, ROOM, url)
    return lambda: not limiter.limit(name).limited


def pyrate_on_sqlite(path, periods, name, method="try_acquire"):
    rates = [pyrate.Rate(ROOM * number, period) for number, period in enumerate(periods, 1)]
    bucket = pyrate.SQLiteBucket.init_from_file(rates, name, path, use_file_lock=True)
    return partial(getattr(pyrate.Limiter(bucket), method), "k")


def pyrate_on_postgres(url, name, daily=False, method="try_acquire"):
    _pools.append(pool := ConnectionPool(url, open=True))
    bucket = pyrate.PostgresBucket(pool, name, peers.pyrate_rates(ROOM, daily))
    return partial(getattr(pyrate.Limiter(bucket), method), "k")


def work():
    return True


def ours_wrapped(url, unit, name):
    """It is told of each call's return as well, to end its holds. No peer has those."""
    return Throttle(f"{ROOM}/{unit}", f"{2 * ROOM}/{LONGER[unit]}", store=url, name=name)(work)


def by_hand(make, name):
    """A peer that takes one limit is asked twice."""
    first, second = make(name), make(f"{name}-second")
    return lambda: first() and second() and work()


def decide(make, name, ready, admitted):
    call = make(name)
    call()
    ready.wait(60)
    end, count = time.monotonic() + SECONDS, 0
    while time.monotonic() < end:
        assert call() == admitted
        count += 1
    return count / SECONDS


def per_second(make, processes, spend_first=0):
    name, context = next(_names), get_context("fork")  # importing the peers takes seconds
    with context.Manager() as manager, ProcessPoolExecutor(processes, context) as pool:
        pool.submit(spend, make, name, spend_first).result()
        ready = manager.Barrier(processes)
        runs = [pool.submit(decide, make, name, ready, not spend_first) for _ in range(processes)]
        return sum(run.result() for run in runs)


def spend(make, name, calls):
    """This also makes the tables, before the callers could race to."""
    call = make(name)
    for _ in range(calls):
        call()


def compare(title, processes, makers):
    runs = {name: partial(per_second, make, processes) for name, make in makers.items()}
    title = f"{title}, {processes} process{'es' * (processes > 1)}"
    if WORD in title:
        ranking(title, "calls/s", interleaved(runs, 3), more_is_better=True)


def sqlite(folder):
    url, path = f"sqlite:///{folder}/ours.db", f"{folder}/pyrate.db"
    for unit, periods in ("s", [1000, 10_000]), ("h", [3_600_000, 86_400_000]):
        makers = {
            "Sluicegate": partial(ours, url, f"{ROOM}/{unit}"),
            "PyrateLimiter": partial(pyrate_on_sqlite, path, periods[:1]),
        }
        compare(f"SQLite, allow(), a limit per {unit}", 4, makers)
        makers = {
            "Sluicegate": partial(ours_wrapped, url, unit),
            "PyrateLimiter": partial(pyrate_on_sqlite, path, periods),
        }
        for processes in 1, 4:
            title = f"SQLite, wrapped calls, limits per {unit} and {LONGER[unit]}"
            compare(title, processes, makers)
    if WORD in "SQLite, many callers":
        crowds("SQLite", url, makers["PyrateLimiter"])


def redis(url):
    theirs = {
        **{f"limits, {w}": partial(of_limits, url, w) for w in peers.LIMITS_WINDOWS},
        **{f"throttled-py, {w}": partial(of_throttled, url, w) for w in peers.THROTTLED_WINDOWS},
    }
    makers = {f"Sluicegate, {w}": partial(ours, url, f"{ROOM}/h {w}") for w in ("sliding", "fixed")}
    compare("Redis, allow()", 1, makers | theirs)
    makers = {name: partial(by_hand, make) for name, make in theirs.items()}
    compare("Redis, wrapped calls", 1, {"Sluicegate": partial(ours_wrapped, url, "h"), **makers})


def redis_shapes(url):
    """Each beside throttled-py's `fixed_window`, the fastest peer, asked once for each limit."""
    one, two = [f"{ROOM}/h"], [f"{ROOM}/h", f"{2 * ROOM}/day"]

    def allowing(limits, cost=1, **options):
        return lambda name: partial(
            Throttle(*limits, store=url, name=name, **options).allow, "k", cost
        )

    def wrapping(limits, **options):
        return lambda name: Throttle(*limits, store=url, name=name)(**options)(work)

    once = partial(of_throttled, url, "fixed_window")
    twice, rows = partial(by_hand, once), []
    for title, *makers in (
        ("allow(), a cost of 3", allowing(one, 3), once),
        ("allow(), two limits", allowing(two), twice),
        ("allow(), one limit and one overall", allowing(one, overall=two[1]), twice),
        ("Wrapped, limits per second and per 10 s", partial(ours_wrapped, url, "s"), twice),
        ("Wrapped, two limits, one a calendar", wrapping([one[0], f"{two[1]} calendar"]), twice),
        ("Wrapped, one limit", wrapping(one), once),
        ("Wrapped, one bucket", wrapping([f"{one[0]} bucket"]), once),
        ("Wrapped, two limits, with a wait", wrapping(two, wait=5), twice),
    ):
        runs = {make: partial(in_a_fork, alone, make) for make in makers}
        rows.append(beside(title, *interleaved(runs, 3).values()))
    table("Redis, other shapes", ("", "calls/s", "throttled-py", "Lead"), rows)


def beside(title, ours, theirs):
    return title, f"{ours:,.0f}", f"{theirs:,.0f}", f"{ours / theirs:.2f}"


def alone(make):
    return decide(make, next(_names), Barrier(1), True)


def in_threads(make, threads=16):
    call, end = make(next(_names)), time.monotonic() + SECONDS

    def caller(_):
        return sum(call() for _ in itertools.takewhile(end.__gt__, iter(time.monotonic, 0)))

    with ThreadPoolExecutor(threads) as pool:
        return sum(pool.map(caller, range(threads))) / (time.monotonic() - end + SECONDS)


def in_tasks(make, tasks):
    async def caller(call, end):
        count = 0
        while time.monotonic() < end:
            count += await call()
        return count

    async def run():
        await (call := make(next(_names)))()
        end = time.monotonic() + SECONDS
        counts = await asyncio.gather(*(caller(call, end) for _ in range(tasks)))
        return sum(counts) / (time.monotonic() - end + SECONDS)

    return asyncio.run(run())


def crowds(title, url, theirs, theirs_async=None):
    """Callers in one process. PyrateLimiter's async method blocks the loop while it asks."""

    async def awaited():
        return True

    def ours_async(name):
        return Throttle(f"{ROOM}/h", f"{2 * ROOM}/day", store=url, name=name)(awaited)

    pair = ours_async, theirs_async or partial(theirs, method="try_acquire_async")
    rows = []
    for who, measure, makers in (
        ("16 threads", in_threads, (partial(ours_wrapped, url, "h"), theirs)),
        ("One task", partial(in_tasks, tasks=1), pair),
        ("50 tasks", partial(in_tasks, tasks=50), pair),
    ):
        runs = {make: partial(in_a_fork, measure, make) for make in makers}
        rows.append(beside(who, *interleaved(runs, 3).values()))
    table(f"{title}, many callers", ("", "calls/s", "The peer", "Lead"), rows)


def in_a_fork(measure, make):
    """So that no thread or connection is left to the runs that follow."""
    next(_names)
    results = (context := get_context("fork")).SimpleQueue()
    process = context.Process(target=lambda: results.put(measure(make)))
    process.start()
    process.join()
    assert not results.empty()
    return results.get()


def throttled_twice(url, name):
    limit = peers.throttled_py("fixed_window", ROOM, url, throttled.asyncio).limit

    async def call():
        return not ((await limit(name)).limited or (await limit(f"{name}-second")).limited)

    return call


def redis_history(url):
    rows = [
        ("far from spent", f"{per_second(partial(ours, url, f'{ROOM}/day'), 1):,.0f}"),
        ("70000/day, all spent", f"{per_second(partial(ours, url, '70000/day'), 1, 70_000):,.0f}"),
    ]
    table("Redis, a day's limit", ("", "decisions/s"), rows)


def redis_cpu(server):
    """What one node can serve is set by this, since it runs scripts on one core."""

    def used():
        cpu = server.client.info("cpu")
        return cpu["used_cpu_sys"] + cpu["used_cpu_user"]

    throttle, rows = Throttle(f"{ROOM}/h", store=server.url, name="cpu"), []
    for name, call in (("allow()", throttle.allow), ("a wrapped call", throttle(lambda: None))):
        before = used()
        for _ in range(20_000):
            call()
        rows.append((name, f"{(used() - before) / 20_000 * 1e6:.0f}"))
    table("Redis, the server's CPU", ("", "µs a call"), rows)


def postgres(url):
    makers = {
        "Sluicegate": partial(ours, url, f"{ROOM}/h"),
        "PyrateLimiter": partial(pyrate_on_postgres, url),
    }
    wrapped = {
        "Sluicegate": partial(ours_wrapped, url, "h"),
        "PyrateLimiter": partial(pyrate_on_postgres, url, daily=True),
    }
    for processes in 1, 4:
        compare("PostgreSQL, allow()", processes, makers)
        compare("PostgreSQL, wrapped calls", processes, wrapped)
    if WORD in "PostgreSQL, many callers":
        crowds("PostgreSQL", url, wrapped["PyrateLimiter"])


def main():
    with tempfile.TemporaryDirectory() as folder:
        sqlite(folder)
        with RedisServer(Path(folder)) as server:
            redis(server.url)
            if WORD in "Redis, other shapes":
                redis_shapes(server.url)
            if WORD in "Redis, many callers":
                twice = partial(by_hand, partial(of_throttled, server.url, "fixed_window"))
                crowds("Redis", server.url, twice, partial(throttled_twice, server.url))
            if WORD in "Redis":
                redis_history(server.url)
                redis_cpu(server)
    with Postgres(fsync=True) as server:
        postgres(server.url())


if __name__ == "__main__":
    main()
