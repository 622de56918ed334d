import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from sluicegate import Throttle, Throttled
from sluicegate.clock import Clock
from tests.support.waiting import in_line


async def served_at(throttle, clock, key="", cost=1, wait=None):
    async with throttle.permit(key, cost, wait):
        return clock.now()


async def test_five_callers_at_two_per_ten_seconds(make, clock):
    throttle = make("2/10s")
    times = await asyncio.gather(*(served_at(throttle, clock) for _ in range(5)))
    assert times == [0, 0, 10, 10, 20]


def test_five_threads_at_two_per_ten_seconds(make, clock):
    now = make("2/10s")(clock.now)
    with ThreadPoolExecutor(5) as pool:
        assert sorted(pool.map(lambda _: now(), range(5))) == [0, 0, 10, 10, 20]


async def test_a_large_cost_is_not_starved(make, clock):
    throttle = make("4/200ms")
    costs = [1, 4, 1, 1, 1, 1, 1]
    times = await asyncio.gather(*(served_at(throttle, clock, cost=cost) for cost in costs))
    assert times == [0, 0.2, 0.4, 0.4, 0.4, 0.4, 0.6]


@pytest.mark.slow
async def test_ten_thousand_waiters_ask_the_store_a_few_times_each(clock, monkeypatch):
    throttle, asks = Throttle("10/s", clock=clock), []
    apply = throttle._gate._store.apply
    monkeypatch.setattr(throttle._gate._store, "apply", lambda ops: asks.append(1) or apply(ops))
    times = await asyncio.gather(*(served_at(throttle, clock) for _ in range(10_000)))
    assert times == [number // 10 for number in range(10_000)]
    assert len(asks) < 30_000


async def test_a_cancelled_waiter_spends_nothing_and_its_place_goes_to_the_next(clock):
    throttle = Throttle("1/10s", clock=clock)
    throttle.allow()
    first, second = (asyncio.create_task(served_at(throttle, clock)) for _ in range(2))
    await asyncio.sleep(0)
    first.cancel()
    assert await second == 10
    assert throttle.status().waiting == 0


async def test_allow_and_run_never_overtake_a_waiter():
    throttle = Throttle("4/h")
    throttle.allow()
    waiter = await in_line(throttle, cost=4)
    assert not throttle.allow()
    assert throttle.run(list, lambda no: no.retry_after) > 3000
    assert throttle.allow("another key")
    waiter.cancel()
    await asyncio.wait([waiter])
    assert throttle.allow()


async def test_callers_on_their_way_to_the_store_are_not_waiters(make):
    throttle = make("50/h", overall="50/h", clock=None)

    async def no_wait(number):
        async with throttle.permit(wait=0 if number % 2 else None):
            return await throttle.aallow()

    assert all(await asyncio.gather(*map(no_wait, range(25))))


def test_a_wait_that_cannot_be_met_fails_at_once(make, clock):
    throttle = make("1/10s")
    throttle.allow()
    with pytest.raises(Throttled) as raised, throttle.permit(wait=9.9):
        pass
    assert (clock.now(), raised.value.retry_after) == (0, 10)
    with throttle.permit(wait=10):
        assert clock.now() == 10


async def test_a_wait_runs_out_in_the_middle_of_a_line(make, clock):
    throttle = make("2/10s")

    async def outcome(wait):
        try:
            return await served_at(throttle, clock, wait=wait)
        except Throttled:
            return f"gave up at {clock.now()}"

    throttle.allow(cost=2)
    outcomes = await asyncio.gather(*map(outcome, [None, 10, None, 5, 15, 20]))
    assert outcomes == [10, 10, 20, "gave up at 0.0", "gave up at 15.0", 20]


async def test_a_call_in_flight_does_not_fail_a_wait_that_it_may_yet_allow(make, clock):
    throttle = make("1/10s")

    async def slow():
        async with throttle.permit():
            await asyncio.sleep(0.05)

    assert await asyncio.gather(slow(), served_at(throttle, clock, wait=10.5)) == [None, 10]


async def test_a_key_waiting_on_its_own_limit_holds_up_no_other(make, clock):
    throttle = make("1/h", overall="2/s")
    times = await asyncio.gather(*(served_at(throttle, clock, key) for key in "aabcd"))
    assert times == [0, 3600, 0, 1, 1]


async def test_a_large_cost_gets_its_turn_at_overall(make, clock):
    throttle, pace = make(overall="10/s"), Throttle("2/s bucket 1", clock=clock)

    async def trickle():
        for _ in range(20):
            async with pace.permit():
                await served_at(throttle, clock, "b")

    throttle.allow("b")
    large, _ = await asyncio.gather(served_at(throttle, clock, "a", 10), trickle())
    assert large == 1


async def test_keys_take_turns_at_overall(clock):
    throttle, order = Throttle(overall="1/s", clock=clock), []

    async def call(key):
        async with throttle.permit(key):
            order.append(key)

    throttle.allow()
    await asyncio.gather(*map(call, "aaaabbc"))
    assert "".join(order) == "abcabaa"


async def test_waiting_keys_take_no_seats():
    throttle = Throttle("1/h", concurrency=32)
    keys = [str(number) for number in range(32)]
    waiters = [await in_line(throttle, key) for key in keys if throttle.allow(key)]
    async with throttle.permit("fresh", wait=0):
        assert len(waiters) == 32
    for waiter in waiters:
        waiter.cancel()


async def test_waiting_for_a_seat_spends_nothing():
    throttle = Throttle("9/h", concurrency=1)
    async with throttle.permit("a"):
        waiter = await in_line(throttle, "b")
        assert throttle.status("b").remaining == 9
        assert throttle.run(list, lambda no: no.limit, key="c") is None
        assert throttle.allow("c")
    (await waiter).release()
    assert throttle.status("b").remaining == 8


async def test_a_lowered_limit_fails_the_waiter_that_no_longer_fits():
    throttle = Throttle("10/h")
    throttle.allow(cost=3)
    large, small = await in_line(throttle, cost=8), await in_line(throttle)
    throttle.set_limits("5/h")
    with pytest.raises(ValueError, match="cost 8 can never"):
        await large
    await small
    assert throttle.status().remaining == 1


async def test_a_refund_wakes_the_waiter():
    throttle = Throttle("100 tokens/h")
    async with throttle.permit(cost={"tokens": 90}) as permit:
        waiter = await in_line(throttle, cost={"tokens": 50})
        await permit.asettle(tokens=20)
        await asyncio.wait_for(waiter, 20)
    assert throttle.status().remaining == 30


async def test_a_waiter_notices_room_made_by_another_process(share):
    asleep = asyncio.Event()

    class Watched(Clock):
        poll_interval = 50_000

        def on_sleep(self, alarm):
            asleep.set()

    one, other = share("1/h", clock=None), share("1/h", clock=Watched())
    (permit,) = one.take([("", 1)])
    waiter = asyncio.create_task(other.permit().__aenter__())
    await asleep.wait()  # so it has been refused, and told to wait an hour
    permit.cancel()
    await asyncio.wait_for(waiter, 20)


def test_a_fresh_permit_is_confirmed_as_it_is_and_a_stale_one_is_taken_again_once(make, clock):
    throttle = make("1/10s")
    with throttle.permit("fresh") as permit:
        clock.advance(0.5)
        permit.confirm()
        assert throttle.status("fresh").retry_after == 10.5
    with throttle.permit("stale") as permit:
        clock.advance(3)
        permit.confirm()
        assert throttle.status("stale").retry_after == 11
        clock.advance(3)
        permit.confirm()
        assert throttle.status("stale").retry_after == 8


@pytest.mark.parametrize("limit", ["1/s", "1/s bucket"])
@pytest.mark.parametrize(
    "call",
    [
        lambda throttle: throttle(list)(),
        lambda throttle: throttle.run(list),
        lambda throttle: throttle.map(str, [1]),
    ],
)
def test_an_admission_that_comes_later_than_its_margin_is_asked_for_again(
    share, clock, monkeypatch, call, limit
):
    throttle, delays = share(limit, concurrency=1), iter([0.75])
    store = throttle._gate._store

    def slow_reply(ask, *arguments):
        answer = ask(*arguments)
        clock.advance(next(delays, 0))
        return answer

    for name in "apply", "admit":
        monkeypatch.setattr(store, name, partial(slow_reply, getattr(store, name)))
    call(throttle)
    assert (clock.now(), throttle.status().retry_after) == (0.75, 1)
    throttle.run(list, key="its seat is free")


@pytest.mark.parametrize("window", ["", "fixed", "first-call", "calendar", "bucket"])
def test_under_every_window_a_permit_is_good_for_its_shortest_margin(clock, window):
    with Throttle(f"2/minute {window}", clock=clock).permit() as permit:
        assert (permit.margin, permit.good_for()) == (1, 1)
    with Throttle(f"2/minute {window}", "9/s", clock=clock).permit() as permit:
        assert permit.margin == (1 if window in ("", "bucket") else 0.25)
        clock.advance(0.125)
        assert (permit.good_for(), permit.good_for(0.5), permit.stale) == (0.125, 0.375, False)
        clock.advance(0.000001)
        assert permit.stale


def test_confirm_does_nothing_with_no_margin(clock):
    throttle = Throttle("1/10s", margin=0, clock=clock)
    with throttle.permit() as permit:
        clock.advance(3)
        permit.confirm()
    assert throttle.status().retry_after == 7


@pytest.mark.parametrize("options", [{}, {"overall": "1/s", "concurrency": 2}])
async def test_a_stale_permit_goes_first_in_line(make, clock, options):
    throttle = make("1/s", **options)
    (slow,) = await throttle.atake([("", 1)])
    clock.advance(1.5)
    assert throttle.allow()

    async def confirm():
        await asyncio.sleep(0)
        async with slow:
            await slow.aconfirm()
            return clock.now()

    assert await asyncio.gather(served_at(throttle, clock), confirm()) == [3.5, 2.5]


@pytest.mark.parametrize("behind", ["a waiter", "a seat"])
async def test_a_plain_wait_that_would_deadlock_its_loop_raises(behind):
    throttle = Throttle("1/h", concurrency=1)
    held = await asyncio.create_task(throttle.permit("a").__aenter__())
    pending = await in_line(throttle, "a") if behind == "a waiter" else None
    key = "a" if pending else "b"
    for wait in (throttle.permit(key).__enter__, lambda: throttle.map(str, [1], key=key)):
        with pytest.raises(RuntimeError, match="block the event loop"):
            wait()
    held.release()
    if pending:
        pending.cancel()


async def test_a_plain_wait_for_a_seat_that_another_task_took_plainly_raises():
    throttle = Throttle("9/s", concurrency=1)

    async def call():
        with throttle.permit(wait=5):
            await asyncio.sleep(0)

    first, second = await asyncio.gather(call(), call(), return_exceptions=True)
    assert (first, type(second)) == (None, RuntimeError)


def test_a_permit_that_is_taken_again_is_settled_from_its_whole_cost(clock):
    throttle = Throttle("100 tokens/h", clock=clock)
    with throttle.permit(cost={"tokens": 50}) as permit:
        permit.settle(tokens=10)
        clock.advance(1)
        permit.confirm()
        permit.settle(tokens=20)
    assert throttle.status().remaining == 80


def test_a_waiter_left_on_a_closed_loop_holds_up_nobody():
    throttle, loop = Throttle("2/h"), asyncio.new_event_loop()
    throttle.allow()
    loop.set_exception_handler(lambda *_: None)
    loop.run_until_complete(in_line(throttle, cost=2))
    loop.close()
    assert throttle.allow()


@pytest.mark.slow
def test_many_threads_and_loops_share_one_throttle(make):
    throttle = make("20/100ms", concurrency=3, margin=30, clock=None)
    calls, lock, flying, most = [], threading.Lock(), 0, 0

    def arrive(change):
        nonlocal flying, most
        with lock:
            flying += change
            most = max(most, flying)
            calls.extend([time.monotonic()] * (change > 0))

    @throttle
    def plain():
        arrive(1)
        time.sleep(0.001)
        arrive(-1)

    @throttle
    async def awaited():
        arrive(1)
        await asyncio.sleep(0.001)
        arrive(-1)

    async def many():
        await asyncio.gather(*(awaited() for _ in range(20)))

    with ThreadPoolExecutor(12) as pool:
        loops = [pool.submit(asyncio.run, many()) for _ in range(3)]
        for future in [pool.submit(plain) for _ in range(60)] + loops:
            future.result()
    assert len(calls) == 120
    assert most <= 3
    assert min(late - early for early, late in zip(calls, calls[20:], strict=False)) >= 0.1


@pytest.mark.parametrize(("took", "trips", "wait"), [(0.5, 1, 10), (1.5, 0, 9.5)])
def test_the_store_hears_of_a_return_only_if_that_shortens_a_hold(
    share, clock, monkeypatch, took, trips, wait
):
    throttle, sent = share("1/10s", "9/day fixed"), []
    store, apply = throttle._gate._store, throttle._gate._store.apply
    with throttle.permit():
        clock.advance(took)
        monkeypatch.setattr(store, "apply", lambda ops: sent.append(ops) or apply(ops))
    assert (len(sent), throttle.status().retry_after) == (trips, wait)
