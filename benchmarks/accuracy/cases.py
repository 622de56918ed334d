"""The receivers, the ways to them, and who sends to each."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple

from benchmarks.accuracy.senders import (
    RATE,
    botocore_adaptive,
    every_face,
    leaky_bucket,
    library,
    moving_window,
    pyrate_limiter,
    throttled_py,
)
from benchmarks.wire import Delay
from tests.support.gateways import haproxy, limit_req
from tests.support.limiters import Bucket, Strict, Windows

JITTER = Delay(0, 0.03)


class Case(NamedTuple):
    """`receiver` starts one, and gives its limiter. With no `settle`, the run counts from cold."""

    name: str
    title: str
    receiver: Callable
    senders: list
    out: Delay = JITTER
    back: Delay = Delay()
    callers: int = 50
    settle: int = 10
    seconds: int = 40
    rate: int = RATE
    period: int = 1


def model(limiter):
    return partial(nullcontext, limiter)


def peers():
    """A bucket lets its burst through on top of its rate, so aiolimiter gets a second try."""
    windows = throttled_py("gcra", RATE), throttled_py("sliding_window")
    return [pyrate_limiter(), moving_window(), *windows, leaky_bucket(RATE), leaky_bucket(1)]


def nginx_case(burst, rate=RATE):
    limit = f"{rate}/s bucket {burst}"
    senders = [*every_face(limit), leaky_bucket(burst, rate), throttled_py("gcra", burst, rate)]
    return Case("nginx", f"nginx, {limit}", partial(limit_req, rate, burst), senders, rate=rate)


def quota_case(title, limiter, too_high):
    senders = [*every_face(too_high), *every_face("auto")]
    return Case(
        "headers", f"Quota headers: {title}", model(limiter), senders, period=limiter.period
    )


def slow_case(title, back, **more):
    senders = [library("20/s"), *every_face("20/s", "auto"), pyrate_limiter()]
    return Case("slow", title, STRICT, senders, back=back, settle=15, **more)


STRICT = model(Strict(RATE))
COLD = {"callers": 10, "settle": 0}
CASES = [
    Case("strict", "Strict, delays of 0 to 30 ms", STRICT, [*every_face("20/s"), *peers()]),
    PLOTTED := Case(
        "strict",
        "Strict, delays of 0 to 150 ms",
        STRICT,
        [*every_face("20/s"), *peers()],
        Delay(0, 0.15),
    ),
    *map(nginx_case, (40, 20, 2, 1)),
    nginx_case(1, rate=10),
    nginx_case(2)._replace(title="nginx, 20/s bucket 2, calls of 240 ms", back=Delay(0.225, 0.225)),
    Case(
        "haproxy",
        "HAProxy",
        partial(haproxy, RATE),
        [
            *map(library, ("20/s", "19/s bucket 2", "auto")),
            pyrate_limiter(),
            leaky_bucket(1),
        ],
    ),
    quota_case("100 in each 5 s", Windows(5 * RATE, 5), "500/5s"),
    quota_case("20 in each second", Windows(RATE), "100/s"),
    quota_case("a bucket of 100, in OpenAI's form", Bucket(RATE, 1, 100, tells=True), "100/s"),
    Case(
        "unknown",
        "Strict, with no hint",
        STRICT,
        [*every_face("auto"), botocore_adaptive(), *every_face("25/s")],
        **COLD,
    ),
    Case(
        "unknown",
        "nginx, 20/s bucket 5, with no hint",
        partial(limit_req, RATE, 5),
        [*every_face("auto"), botocore_adaptive(), library("25/s")],
        **COLD,
    ),
    slow_case("Strict, calls of 240 ms", Delay(0.235, 0.235), out=Delay(0, 0.01)),
    slow_case("Strict, calls of 120 to 360 ms", Delay(0.12, 0.35), out=Delay(0, 0.01)),
    slow_case("Strict, calls of 240 ms, delays of 0 to 30 ms", Delay(0.225, 0.225)),
    slow_case(
        "Strict, calls of 240 ms, 1% held up by 200 ms on the way",
        Delay(0.225, 0.225),
        out=Delay(0, 0.03, 0.01, 0.2),
        seconds=120,
    ),
]
