"""python -m benchmarks.shapes [WORD]: a call in memory, in each shape that people write.

Each shape is timed beside the peer that is fastest at the same work, in its fastest window.
"""

import itertools
import sys
import threading
import time
from functools import cache, partial

import limits

from benchmarks import peers
from benchmarks.harness import interleaved, table
from sluicegate import Throttle

CALLS = 5_000
ROOM = 10**9
SHORT, LONG = f"{ROOM}/minute", f"{ROOM}/day"
TOKENS = f"{ROOM} tokens/day"


def peers_asking(cost, second_key):
    """Makers of a function that spends `cost` for a key, and under a daily limit for `second_key`.

    Only PyrateLimiter takes several limits, and for one key. The others are asked twice, which
    unlike Sluicegate spends the first limit even when the second refuses.
    """

    def of_limits(window):
        (hit, hourly), daily = peers.with_limits(window, ROOM), limits.RateLimitItemPerDay(ROOM)
        if second_key:
            return lambda key: hit(hourly, key, cost=cost) and hit(daily, second_key, cost=cost)
        return partial(hit, hourly, cost=cost)

    def of_throttled(window):
        first, second = (peers.throttled_py(window, ROOM).limit for _ in range(2))
        if second_key:
            return lambda key: not (first(key, cost).limited or second(second_key, cost).limited)
        return partial(first, cost=cost)

    def of_pyrate(window):
        first = peers.pyrate_limiter(window, ROOM, daily=second_key == "k").try_acquire
        second = peers.pyrate_limiter(window, ROOM).try_acquire
        if second_key not in (None, "k"):
            return lambda key: first(key, cost, False) and second(second_key, cost, False)
        return partial(first, weight=cost, blocking=False)

    return {
        **{f"limits, {w}": partial(of_limits, w) for w in peers.LIMITS_WINDOWS},
        **{f"throttled-py, {w}": partial(of_throttled, w) for w in peers.THROTTLED_WINDOWS},
        **{f"PyrateLimiter, {w}": partial(of_pyrate, w) for w in peers.PYRATE_WINDOWS},
    }


@cache
def fastest_peer(cost=1, second_key=None):
    makers = peers_asking(cost, second_key)
    times = interleaved({name: partial(nanoseconds, make) for name, make in makers.items()}, 3)
    return min(makers.items(), key=lambda each: times[each[0]])


def nanoseconds(make):
    """Of this thread's CPU time, once the key has been in use for a while."""
    call = make()
    for _ in range(CALLS // 2):
        call("k")
    began = time.thread_time_ns()
    for _ in range(CALLS):
        answer = call("k")
    took = time.thread_time_ns() - began
    assert not answer.limited if hasattr(answer, "limited") else answer
    return took / CALLS


def work(key):
    return True


def allowing(*limits, cost=1, **options):
    if cost == 1:
        return lambda: Throttle(*limits, **options).allow
    return lambda: partial(Throttle(*limits, **options).allow, cost=cost)


def decorating(*limits, cost=1, **options):
    return lambda: Throttle(*limits, **options)(key="k", cost=cost)(work)


def entering(*limits, cost=1, **options):
    def call(throttle, key):
        with throttle.permit(key, cost):
            return work(key)

    return lambda: partial(call, Throttle(*limits, **options))


def changed(**where):
    throttle = Throttle(LONG)
    throttle.allow("k")
    throttle.set_limits(SHORT, **where)
    return throttle.allow


def with_a_quota():
    throttle = Throttle(SHORT)
    throttle.observe(200, {"RateLimit-Remaining": str(ROOM), "RateLimit-Reset": "3600"}, "k")
    return throttle.allow


def as_it_is(ask):
    return ask


def with_new_keys(ask):
    keys = map(str, itertools.count())
    return lambda _: ask(next(keys))


def by_hand(ask):
    return lambda key: work(key) if ask(key) else None


def with_a_semaphore(ask):
    semaphore = threading.Semaphore(4)

    def call(key):
        with semaphore:
            return work(key) if ask(key) else None

    return call


ONE, COSTLY, TWO, TWO_COSTLY, OVERALL = (), (3,), (1, "k"), (3, "k"), (1, "all")

# How Sluicegate is asked, what the peers spend, and what is put around them.
SHAPES = {
    "allow(), one limit": (allowing(SHORT), ONE, as_it_is),
    **{
        f"allow(), one {window} limit": (allowing(f"{SHORT} {window}"), ONE, as_it_is)
        for window in ("bucket", "fixed", "first-call", "calendar")
    },
    "allow(), a cost": (allowing(SHORT, cost=3), COSTLY, as_it_is),
    "allow(), a measure": (allowing(TOKENS, cost={"tokens": 3}), COSTLY, as_it_is),
    "allow(), two limits": (allowing(SHORT, LONG), TWO, as_it_is),
    "allow(), two limits, one a calendar": (allowing(SHORT, f"{LONG} calendar"), TWO, as_it_is),
    "allow(), two buckets": (allowing(f"{SHORT} bucket", f"{LONG} bucket"), TWO, as_it_is),
    "allow(), overall": (allowing(SHORT, overall=LONG), OVERALL, as_it_is),
    "allow(), only overall": (allowing(overall=LONG), ONE, as_it_is),
    "allow(), a new key each time": (lambda: with_new_keys(allowing(SHORT)()), ONE, with_new_keys),
    "allow(), after a change of period": (changed, ONE, as_it_is),
    "allow(), a key with its own limit": (allowing(LONG, keys={"k": SHORT}), ONE, as_it_is),
    "allow(), following a quota": (with_a_quota, TWO, as_it_is),
    **{
        f"{way}, {shape}": (wrap(*limits, **options), spends, around)
        for way, wrap in (("Decorated", decorating), ("with permit()", entering))
        for shape, limits, options, spends, around in (
            ("one limit", [SHORT], {}, ONE, by_hand),
            ("one bucket", [f"{SHORT} bucket"], {}, ONE, by_hand),
            ("two limits", [SHORT, LONG], {}, TWO, by_hand),
            ("a measure too", [SHORT, TOKENS], {"cost": {"tokens": 3}}, TWO_COSTLY, by_hand),
            ("concurrency", [SHORT], {"concurrency": 4}, ONE, with_a_semaphore),
            ("4 at once", [SHORT, "4 at once"], {}, ONE, with_a_semaphore),
        )
    },
}


def row(title, ours, spends, around):
    name, theirs = fastest_peer(*spends)
    makers = {"ours": ours, "theirs": lambda: around(theirs())}
    times = interleaved({who: partial(nanoseconds, make) for who, make in makers.items()}, 7)
    ours, theirs = times.values()
    return title, f"{ours / 1e3:.2f}", f"{theirs / 1e3:.2f}", f"{theirs / ours:.2f}", name


if __name__ == "__main__":
    word = " ".join(sys.argv[1:])
    rows = [row(title, *shape) for title, shape in SHAPES.items() if word in title]
    table("A call in memory", ("", "µs", "The fastest peer, µs", "Lead", "That peer"), rows)
