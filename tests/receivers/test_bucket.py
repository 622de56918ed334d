"""A bucket counts a wrapped call from when it has certainly arrived."""

import heapq
import random
from fractions import Fraction
from itertools import pairwise

import pytest

from sluicegate import Limit, Throttle, Throttled
from sluicegate.windows import rule_for


@pytest.mark.parametrize(
    ("limit", "margin"),
    [
        ("10/s bucket 1", 0.05),
        ("20/s bucket 3", 0.1),
        ("2/s bucket 40", 0.25),
        ("1/h bucket 2", 1),
        ("1/100ms bucket", 0.025),
    ],
)
def test_the_default_margin_costs_burst_and_not_rate(limit, margin):
    assert Throttle(limit).take([("", 1)])[0].margin == margin


@pytest.mark.parametrize(("takes", "free_at"), [(0, 10), (0.3, 10.3), (4, 11)])
def test_a_call_starts_to_drain_when_it_returns_or_its_margin_passes(make, clock, takes, free_at):
    throttle = make("1/10s bucket", margin=1)
    with throttle.permit():
        (refusal,) = throttle.take([("", 1)])
        assert (refusal.earliest, refusal.retry_after) == (10, 11)
        clock.advance(takes)
    assert clock.now() + throttle.status().retry_after == pytest.approx(free_at)


def test_a_margin_of_zero_counts_departures(make):
    throttle = make("1/10s bucket", margin=0)
    with throttle.permit():
        assert throttle.status().retry_after == 10


def test_slow_calls_keep_the_whole_rate(clock):
    throttle = Throttle("20/s bucket 2", clock=clock)
    for _ in range(201):
        throttle.permit().__enter__().release(returned=False)
    assert clock.now() == pytest.approx(10)


def test_a_receiver_that_counts_whole_milliseconds_sees_the_whole_gap(make, clock):
    throttle, seen = make("3/s bucket 1"), []
    for _ in range(10):
        with throttle.permit():
            seen.append(clock.monotonic() // 1000)
    assert {late - early for early, late in pairwise(seen)} == {334, 335}


def test_a_call_that_outlived_its_hold_ends_no_other(make, clock):
    throttle = make("1/s bucket", margin=0.5)
    (slow,) = throttle.take([("", 1)])
    clock.advance(5)
    throttle.take([("", 1)])
    slow.release()
    assert throttle.status().retry_after == 1.5


def test_a_slow_call_is_refunded_what_has_not_drained(make, clock):
    throttle = make("10 tokens/s bucket 1000", margin=1)
    with throttle.permit(cost={"tokens": 600}) as permit:
        clock.advance(11)
        permit.settle(tokens=200)
    assert throttle.status().remaining == 900


def test_very_many_holds_share_entries():
    rule = rule_for(Limit.parse("1000000/s bucket"), None)
    state = rule.blank()
    for now in range(0, 1_000_000, 50):
        assert rule.admit(state, now, 0, 1, True)
        assert len(state) < 250


@pytest.mark.parametrize("seed", range(30))
@pytest.mark.slow
def test_no_order_of_arrivals_overfills_the_receivers_bucket(clock, seed):
    dice = random.Random(seed)
    rate, burst, margin = dice.choice([5, 7, 200]), dice.choice([1, 2, 9, 90]), 0.2
    throttle = Throttle(f"{rate} tokens/s bucket {burst}", margin=margin, clock=clock)
    events, arrivals = [], []
    for number in range(1500):
        clock.advance(dice.choice([0, 0, 0.1, 1] * 20 + [100]) / rate)
        while events and events[0][0] <= clock.monotonic():
            _, _, permit, real, arrival = heapq.heappop(events)
            steps = [lambda p=permit, r=real: p.settle(tokens=r), permit.release]
            for step in dice.sample(steps, 2) if real else [permit.cancel]:
                step()
            arrivals.append((arrival, real))
        cost = dice.choice([1, dice.randint(1, burst)])
        (permit,) = throttle.take([("", {"tokens": cost})])
        if not isinstance(permit, Throttled):
            arrival = clock.monotonic() + round(dice.choice([0, 1, dice.random()]) * margin * 1e6)
            returns = arrival + dice.choice([0, 0, 500_000])
            real = dice.choice([cost, dice.randint(0, cost)])
            heapq.heappush(events, (returns, number, permit, real, arrival))
    level, then = 0, 0
    for at, cost in sorted(arrivals):
        level, then = max(level - Fraction((at - then) * rate, 10**6), 0) + cost, at
        assert level <= burst
    assert len(arrivals) > 20
