"""Four processes that share one limit through a store."""

import multiprocessing
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path

from benchmarks.harness import table
from sluicegate import Throttle
from tests.support.postgres import Postgres
from tests.support.redis import RedisCluster, RedisServer
from tests.support.relay import most_within
from tests.support.workers import call_until

SHARED_RATE, SHARED_SECONDS = 50, 8.5


def four_processes(store, skew):
    context = multiprocessing.get_context("spawn")
    ready, results = context.Barrier(4), context.SimpleQueue()
    with closing(Throttle(f"{SHARED_RATE}/s", store=store, name="shared")) as throttle:
        workers = [
            context.Process(target=call_until, args=(throttle, SHARED_SECONDS, off, ready, results))
            for off in (0, 0, 0, skew)
        ]
        for worker in workers:
            worker.start()
    times = sorted(at for _ in workers for at in results.get())
    for worker in workers:
        worker.join()
        assert worker.exitcode == 0
    seconds = int(SHARED_SECONDS)  # a perfect sender makes one burst more than this in that time
    taken = times[min(SHARED_RATE * (seconds + 1), len(times)) - 1] - times[0]
    used = min(seconds / taken, 1) * min(len(times) / (SHARED_RATE * (seconds + 1)), 1)
    return f"{skew} s" if skew else "no", most_within(1, times), f"{used:.1%}"


def shared_stores():
    with tempfile.TemporaryDirectory() as name, ExitStack() as stack:
        folder = Path(name)
        stores = {
            "SQLite": (f"sqlite:///{folder}/shared.db", 0),
            "Redis": (stack.enter_context(RedisServer(folder / "redis")).url, 5),
            "Redis Cluster": (stack.enter_context(RedisCluster(folder)).url, 5),
            "PostgreSQL": (stack.enter_context(Postgres(fsync=True)).url(), 5),
        }
        rows = [(name, *four_processes(*store)) for name, store in stores.items()]
    header = "", "one clock off", "most in any second", "quota used"
    table(f"Four processes at {SHARED_RATE}/s", header, rows)
