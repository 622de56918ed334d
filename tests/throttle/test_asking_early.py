"""The callers in a line share trips to a shared store, and still go in their order."""

import asyncio
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from sluicegate.stores.contract import Ask
from tests.support.relay import wait_until


def trips_of(throttle, monkeypatch, then=lambda: None):
    store, apply, trips = throttle._gate._store, throttle._gate._store.apply, []

    def spy(ops):
        if asks := [op for op in ops if isinstance(op, Ask) and op.mode == "hold"]:
            trips.append(len(asks))
            then()
        return apply(ops)

    monkeypatch.setattr(store, "apply", spy)
    return trips


async def at_once(throttle, monkeypatch, calls):
    """Tasks that have all come to the throttle before the store has answered any."""
    all_came = threading.Event()
    trips_of(throttle, monkeypatch, all_came.wait)
    tasks = [asyncio.create_task(call) for call in calls]
    await asyncio.sleep(0)
    asyncio.get_running_loop().call_soon(all_came.set)
    return tasks


async def serve(throttle, served, name, key="", cost=1, **options):
    async with throttle.permit(key, cost, **options):
        served.append((name, throttle.clock.now()))


@pytest.mark.parametrize("keys", [1, 60])
async def test_a_line_that_has_waited_is_admitted_in_few_trips(share, clock, monkeypatch, keys):
    throttle, served = share(overall="60/10s", margin=0), []
    assert throttle.allow(cost=60)
    trips = trips_of(throttle, monkeypatch, lambda: clock.now() and time.sleep(0.004))
    await asyncio.gather(*(serve(throttle, served, n, str(n % keys)) for n in range(60)))
    assert served == [(number, 10) for number in range(60)]
    assert len(trips) < 45


async def test_cheap_calls_give_back_what_they_got_behind_a_costly_one(share, monkeypatch):
    throttle, served = share("6/10s"), []
    costs = [2, 5, 1, 1, 1, 1]
    calls = [serve(throttle, served, n, cost=cost) for n, cost in enumerate(costs)]
    await asyncio.gather(*await at_once(throttle, monkeypatch, calls))
    assert served == list(enumerate([0, 10, 10, 20, 20, 20]))
    assert throttle.status().remaining == 3


async def test_an_urgent_call_gets_a_place_from_those_who_asked_early(
    share, no_glances, monkeypatch
):
    throttle, served = share("99/10s", concurrency=4), []
    calls = [serve(throttle, served, n, priority=int(n == 6)) for n in range(7)]
    await asyncio.wait_for(asyncio.gather(*await at_once(throttle, monkeypatch, calls)), 20)
    assert [name for name, _ in served] == [0, 6, 1, 2, 3, 4, 5]
    throttle.close()
    assert throttle.status().remaining == 92


async def test_a_call_that_is_cancelled_after_asking_early_spends_nothing(share, monkeypatch):
    throttle, served = share("9/10s"), []
    tasks = await at_once(throttle, monkeypatch, [serve(throttle, served, n) for n in range(5)])
    tasks[2].cancel()
    await asyncio.wait(tasks)
    assert [name for name, _ in served] == [0, 1, 3, 4]
    throttle.close()
    assert throttle.status().remaining == 5


async def test_a_permit_that_aged_behind_slow_callers_is_taken_afresh(share, clock, monkeypatch):
    throttle, left = share("99/4s"), []

    async def hog():
        async with throttle.permit() as permit:
            left.append(permit.good_for())
            clock.advance(0.1)

    await asyncio.gather(*await at_once(throttle, monkeypatch, [hog() for _ in range(12)]))
    assert min(left) >= 0.5


def test_a_thread_that_found_no_line_keeps_its_turn_while_it_asks(share, clock, monkeypatch):
    throttle, asking = share("1/10s"), threading.Event()
    admit = throttle._gate._store.admit
    assert throttle.allow()

    def slow_refusal(*arguments):
        asking.set()
        wait_until(lambda: throttle.status().waiting)
        return admit(*arguments)

    monkeypatch.setattr(throttle._gate._store, "admit", slow_refusal)
    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(throttle(clock.now))
        asking.wait()
        second = pool.submit(throttle(clock.now))
    assert (first.result(), second.result()) == (10, 20)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_threads_and_tasks_of_all_kinds_are_charged_just_what_they_used(share, no_glances, seed):
    dice, used = random.Random(seed), []
    throttle = share("60/40ms", "99999/h", overall="90/40ms", concurrency=12, clock=None, margin=9)

    def options():
        return (
            dice.choice("aab"),
            dice.choice([1, 1, 9]),
            dice.choice([None, 30]),
            dice.randrange(2),
        )

    def plain():
        for _ in range(15):
            with throttle.permit(*(given := options())):
                used.append(given[:2])

    async def awaited():
        for _ in range(5):
            async with throttle.permit(*(given := options())):
                used.append(given[:2])
                await asyncio.sleep(0)

    async def many():
        await asyncio.gather(*(awaited() for _ in range(20)))

    with ThreadPoolExecutor(10) as pool:
        runs = [pool.submit(plain) for _ in range(8)]
        for run in runs + [pool.submit(asyncio.run, many()) for _ in range(2)]:
            run.result(60)
    throttle.close()
    for key in "ab":
        spent = 99999 - throttle.status(key).limits[1].remaining
        assert spent == sum(cost for its, cost in used if its == key)
