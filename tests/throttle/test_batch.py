import asyncio
import contextvars
import signal
import subprocess
import sys
import threading

import pytest

from sluicegate import Throttle


@pytest.fixture(params=["map", "amap"])
def batch(request):
    def run(throttle, fn, items, **options):
        async def awaited(item):
            await asyncio.sleep(0)
            return fn(item)

        if request.param == "map":
            return throttle.map(fn, items, **options)
        return asyncio.run(throttle.amap(awaited, items, **options))

    return run


def test_a_batch_skips_what_is_not_ipv4_and_reports_what_was_throttled(batch, make):
    entities = ["8.8.8.8", "example.com", "1.1.1.1", "::1", "9.9.9.9"]
    outcomes = batch(
        make("2/5000ms first-call"),
        lambda ip: f"about {ip}",
        iter(entities),
        where=lambda entity: entity.count(".") == 3,
        wait=0,
    )
    assert [o.item for o in outcomes] == entities
    assert [o.status for o in outcomes] == ["done", "skipped", "done", "skipped", "throttled"]
    assert [o.value for o in outcomes if o.value] == ["about 8.8.8.8", "about 1.1.1.1"]
    assert str(outcomes[-1].error) == "Your lookup for [9.9.9.9] was throttled."


def test_wait_sits_out_a_minutes_limit_but_not_a_days(batch, make, clock):
    throttle = make("2/minute", "7/day calendar")
    outcomes = batch(throttle, lambda _: clock.now(), range(10), wait=120, label=hex)
    assert [o.value for o in outcomes] == [0, 0, 60, 60, 120, 120, 180, None, None, None]
    assert str(outcomes[9].error) == "Your lookup for [0x9] was throttled."
    assert clock.now() == 180


def test_a_waiting_key_holds_up_no_other(batch, clock):
    items = ["a"] * 40 + ["b", "c", "b"]
    outcomes = batch(Throttle("1/s", clock=clock), lambda _: clock.now(), items, key=str)
    assert [o.value for o in outcomes] == [*range(40), 0, 0, 1]


def test_items_wait_for_overall_one_after_another(batch, clock):
    throttle = Throttle(overall="1/10s", clock=clock)
    outcomes = batch(throttle, lambda _: clock.now(), range(6), key=str, wait=15)
    assert [o.value for o in outcomes] == [0, 10, 20, 30, 40, 50]


def test_an_item_that_fails_or_cannot_be_priced_stops_no_other(batch, clock):
    throttle = Throttle("5/s", clock=clock)
    outcomes = batch(throttle, lambda n: 6 // (n - 2), [1, 2, 9, 3], cost=int)
    assert [(o.value, type(o.error)) for o in outcomes] == [
        (-6, type(None)),
        (None, ZeroDivisionError),
        (None, ValueError),
        (6, type(None)),
    ]


@pytest.mark.parametrize(("concurrency", "overlap"), [(None, 32), (3, 3)])
def test_calls_overlap_up_to_concurrency(concurrency, overlap):
    together, lock, flying, most = threading.Barrier(overlap), threading.Lock(), 0, 0

    def call(_):
        nonlocal flying, most
        with lock:
            flying += 1
            most = max(most, flying)
        together.wait(30)
        with lock:
            flying -= 1

    outcomes = Throttle("999/s", concurrency=concurrency).map(call, range(overlap * 3), wait=0)
    assert ({o.status for o in outcomes}, most) == ({"done"}, overlap)


def test_stop_on_starts_no_more_calls_and_is_raised(batch, clock):
    def call(number):
        if number == 2:
            raise PermissionError("revoked")

    seen, throttle = [], Throttle("1/s", "9/h", clock=clock)
    with pytest.raises(PermissionError, match="revoked"):
        batch(throttle, call, range(9), stop_on=OSError, progress=seen.append)
    assert [o.status for o in seen] == ["done", "done", "failed"]
    assert throttle.status().limits[1].remaining == 6


def test_an_error_in_progress_stops_the_batch(batch):
    def progress(outcome):
        raise OSError("disk full")

    with pytest.raises(OSError, match="disk full"):
        batch(Throttle("1/h"), str, range(3), progress=progress)


def test_progress_runs_in_the_callers_thread_and_calls_see_its_context(batch, clock):
    tenant, threads = contextvars.ContextVar("tenant"), []
    tenant.set("acme")
    outcomes = batch(
        Throttle("9/s", clock=clock),
        lambda _: tenant.get(),
        range(20),
        where=lambda n: n,
        progress=lambda _: threads.append(threading.get_ident()),
    )
    assert threads == [threading.get_ident()] * 20
    assert {o.value for o in outcomes[1:]} == {"acme"}


def test_map_refuses_an_async_function():
    with pytest.raises(TypeError, match="amap"):
        Throttle("1/s").map(asyncio.sleep, [0])


@pytest.mark.parametrize(
    "run",
    [
        "throttle.map(call, range(9), progress=report)",
        "asyncio.run(throttle.amap(partial(asyncio.to_thread, call), range(9), progress=report))",
    ],
)
@pytest.mark.slow
def test_ctrl_c_lets_the_call_in_flight_finish_and_is_raised(run):
    program = f"""
import asyncio, signal, time, sluicegate
from functools import partial
signal.signal(signal.SIGINT, signal.default_int_handler)
throttle = sluicegate.Throttle("100/s", concurrency=1)
def call(n):
    print("started", n, flush=True)
    input()
    time.sleep(0.5)
def report(outcome):
    print(outcome.status, outcome.item)
try:
    {run}
except KeyboardInterrupt:
    print("interrupted")
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", program], **pipes) as child:
        assert child.stdout.readline() == "started 0\n"
        child.send_signal(signal.SIGINT)
        assert child.communicate("\n", timeout=60)[0] == "done 0\ninterrupted\n"
