"""Does the limit hold where it is enforced, and how much of the quota does that leave in use?

python -m benchmarks.accuracy [NAME]... runs only the cases of those names, or "shared".
"""

import copy
import math
import multiprocessing
import statistics
import sys
import time
from contextlib import ExitStack

from benchmarks.accuracy.cases import CASES, PLOTTED
from benchmarks.accuracy.shared import shared_stores
from benchmarks.harness import table
from benchmarks.wire import Receiver, Route
from tests.support.gateways import Gateway

SIDE_BY_SIDE = 12
LONGEST_STALL, TRIES = 0.04, 3


def batches(cases):
    """A case's senders always run together, and so does a next case that fits beside them."""
    batch = []
    for case in cases:
        if sum(len(each.senders) for each in (*batch, case)) > SIDE_BY_SIDE and batch:
            yield batch
            batch = []
        batch.append(case)
    yield from [batch] if batch else ()


def race(cases):
    """Each sender has a process and a quota of its own, and their bursts are out of step."""
    context, lanes, routes = multiprocessing.get_context("fork"), {}, {}
    with ExitStack() as stack:
        for case in cases:
            limiter = stack.enter_context(case.receiver())
            for name, send in case.senders:
                lanes[path := f"/{len(lanes)}"] = case, name, send
                own = limiter.at(path) if isinstance(limiter, Gateway) else copy.deepcopy(limiter)
                routes[path] = Route(own, case.out, case.back)
        receiver, ready = stack.enter_context(Receiver(routes)), context.Barrier(len(lanes))

        def start():
            time.sleep(ready.wait(120) / len(lanes))

        workers = [
            context.Process(
                target=send, args=(receiver.url + path, start, case.seconds + 1, case.callers)
            )
            for path, (case, _, send) in lanes.items()
        ]
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join()
            assert worker.exitcode == 0
        runs, began = {case.title: {} for case in cases}, math.inf
        for path, (case, name, _) in lanes.items():
            arrivals = receiver.take(path)
            began = min(began, arrivals[0].at)
            since_first = (each._replace(at=each.at - arrivals[0].at) for each in arrivals)
            runs[case.title][name] = [each for each in since_first if each.at < case.seconds]
        return runs, receiver.longest_stall(began)


def calm_race(cases):
    """A machine that stalls adds delays that the case does not state, so that race is run again."""
    races = [race(cases)]
    while races[-1][1] > LONGEST_STALL and len(races) < TRIES:
        races.append(race(cases))
    return min(races, key=lambda each: each[1])


def share(case, arrivals):
    """Once settled, it is timed over whole periods' worth of calls, so no burst is cut in two."""
    times = [each.at for each in arrivals if not each.refused and each.at >= case.settle]
    quota = case.rate * case.period
    whole = (len(times) // quota - 1) * quota
    if not case.settle or whole <= 0 or times[-1] < case.seconds - case.period - 1:
        return len(times) / (case.seconds - case.settle) / case.rate  # which a stall does lower
    taken = statistics.median(end - start for start, end in zip(times, times[whole:], strict=False))
    return whole / taken / case.rate


def row(case, name, arrivals):
    refused = [each.at for each in arrivals if each.refused]
    part = f"{len(refused)} ({len(refused) / len(arrivals):.1%})" if refused else 0
    return name, part, sum(at >= 2 for at in refused), f"{share(case, arrivals):.1%}"


def main(names):
    known = {"shared", *(case.name for case in CASES)}
    if unknown := set(names) - known:
        sys.exit(f"There is no case {min(unknown)!r}. Choose from: {', '.join(sorted(known))}.")
    plotted = None
    for batch in batches(case for case in CASES if case.name in (names or known)):
        runs, stall = calm_race(batch)
        plotted = runs.get(PLOTTED.title, plotted)
        for case in batch:
            rows = [row(case, *run) for run in runs[case.title].items()]
            table(case.title, ("", "429s", "after the first 2 s", "quota used"), rows)
            print(f"\nThe machine held the receiver up for at most {stall * 1000:.0f} ms.")
    if "shared" in (names or known):
        shared_stores()
    if plotted:
        from benchmarks.accuracy.plot import draw_arrivals  # last, as it starts threads

        draw_arrivals(PLOTTED.title, plotted, PLOTTED.rate)


if __name__ == "__main__":
    main(sys.argv[1:])
