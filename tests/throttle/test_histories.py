"""Random histories of waiters, cancellations, pauses and limit changes, judged afterwards."""

import asyncio
import random
from collections import defaultdict

import pytest

from sluicegate import Throttle, Throttled
from sluicegate.testing import FakeClock

KEYS = "abc"
OVERALL = 9
SEATS = 4


class History:
    def __init__(self, seed, store):
        self.rng, self.clock = random.Random(seed), FakeClock()
        self.count = 4
        self.throttle = Throttle(
            "4/s",
            overall=f"{OVERALL}/s",
            concurrency=SEATS,
            clock=self.clock,
            store=store,
            name="history",
        )
        self.pace = Throttle("20/s bucket 1", clock=self.clock)
        self.paused_until = defaultdict(int)
        self.calls, self.tasks, self.flying = [], [], 0
        self.last_served = defaultdict(int)
        self.counts = [(0, 4)]

    def record(self, key, cost):
        now = self.clock.monotonic()
        # A pause can land between an admission and its call, but only within one instant.
        for since, until in (self.paused_until.get(each, (0, 0)) for each in (key, None)):
            assert not since < now < until
        self.calls.append((now, key, cost))

    async def call(self, number, key, cost, wait):
        try:
            async with self.throttle.permit(key, cost, wait):
                self.record(key, cost)
                if wait != 0:
                    assert number > self.last_served[key]
                    self.last_served[key] = number
                self.flying += 1
                try:
                    assert self.flying <= SEATS
                    for _ in range(self.rng.randrange(4)):
                        await asyncio.sleep(0)
                finally:
                    self.flying -= 1
        except Throttled:
            assert wait is not None
        except ValueError:
            assert cost > min(count for _, count in self.counts)

    async def step(self, number):
        rng, key, dice = self.rng, self.rng.choice(KEYS), self.rng.random()
        if dice < 0.5:
            wait = rng.choice([None, None, None, 0, 0.7, 5])
            call = self.call(number, key, rng.randint(1, self.count), wait)
            self.tasks.append(asyncio.create_task(call))
        elif dice < 0.6 and self.tasks:
            rng.choice(self.tasks[-10:]).cancel()
        elif dice < 0.68 and self.throttle.allow(key):
            self.record(key, 1)
        elif dice < 0.71:
            who, now = rng.choice([key, None]), self.clock.monotonic()
            self.throttle.pause(0.8, who)
            self.paused_until[who] = now, now + 800_000
        elif dice < 0.76:
            self.count = rng.randint(2, 6)
            self.counts.append((self.clock.monotonic(), self.count))
            self.throttle.set_limits(f"{self.count}/s")
        else:
            for _ in range(rng.randrange(12)):
                async with self.pace.permit():
                    pass

    def count_at(self, now):
        before = [count for at, count in self.counts if at < now][-1:]
        return max(before + [count for at, count in self.counts if at == now])


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.slow
async def test_no_span_is_over_the_limit_and_no_waiter_is_left_behind(seed, sqlite_url):
    history = History(seed, sqlite_url if seed < 8 else None)
    for number in range(1, 200):
        await history.step(number)
    _, left_behind = await asyncio.wait(history.tasks, timeout=90)
    assert not left_behind
    for task in history.tasks:
        assert task.cancelled() or task.result() is None
    assert len(history.calls) > 30
    for index, (now, key, _) in enumerate(history.calls):
        span = [call for call in history.calls[: index + 1] if now - call[0] < 1_000_000]
        assert sum(cost for _, _, cost in span) <= OVERALL
        assert sum(cost for _, each, cost in span if each == key) <= history.count_at(now)
    history.throttle.close()
    history.clock.advance(5)
    history.throttle.set_limits("9/s")
    seats = history.throttle.take([("a", 1)] * (SEATS + 1))
    assert [isinstance(seat, Throttled) for seat in seats] == [False] * SEATS + [True]
