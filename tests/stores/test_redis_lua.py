"""The Lua gives the answers that the Python gives, to the microsecond."""

import random
import uuid
from datetime import UTC, datetime

import pytest

from sluicegate.stores import open_store
from sluicegate.stores.contract import SPENT, Amend, Ask
from sluicegate.stores.sql import rows
from sluicegate.testing import FakeClock
from sluicegate.windows import EXACT_STAMPS, SECOND
from tests.stores.histories import (
    SHARED,
    describe,
    random_amendment,
    random_op,
    random_terms,
    shrinkable,
    terms_of,
    with_dice,
)

VAST = [
    *("999999999989/3659d", "999999999989/3659d fixed", "999999999989/3659d first-call"),
    *("999999999989/3659.7d bucket", "99999999977/1.000003s bucket 999999999989"),
    *("777777777773/day bucket", "1000000000000/month calendar"),
]
BEFORE_DAYLIGHT_SAVING = datetime(2027, 3, 27, 22, 59, 40, tzinfo=UTC)


class Twins:
    """Applies ops to Redis and to rows in a dict, and insists on the same answers."""

    def __init__(self, url, start=BEFORE_DAYLIGHT_SAVING):
        self.clock = FakeClock(start)
        self.store = open_store(url, uuid.uuid4().hex, self.clock)
        self.origin = self.clock.wall()
        self.rows = {}
        self.tickets = []

    def expect(self, ops):
        now, keys = self.clock.wall(), rows.row_keys(ops)
        found = {key: self.rows[key] for key in keys if key in self.rows}
        expected, changed = rows.apply(ops, found, now, self.origin)
        self.rows |= {row.key: row for row in changed}
        self.rows = {k: r for k, r in self.rows.items() if r.expires > now or k not in keys}
        for op, answer in zip(ops, expected, strict=True):
            if answer.ticket:
                self.tickets.append((op.key, op.terms, answer.ticket))
        return expected

    def apply(self, ops):
        assert self.store.apply(ops) == self.expect(ops), ops

    def allow(self, key, terms):
        """Returns whether the store took its fast path."""
        ticket = self.store.admit(key, terms, {"": 1}, False)
        assert bool(ticket) == bool(self.expect([Ask(key, terms, {"": 1}, "spend")])[0].ticket)
        return ticket in (SPENT, None)

    def play(self, dice, terms, size=1, reports=0.03):
        ops = [random_op(dice, self.tickets, dice.choice(terms), reports) for _ in range(size)]
        for op in ops:
            describe(self.clock, op)
        self.apply(ops)


def play(twins, seed, steps, limits, gaps, overall_from=0, back=True, reports=0.03):
    dice = random.Random(seed)
    callers = [random_terms(dice, limits, overall_from == 0) for _ in range(2)]
    for step, dice in with_dice(seed, steps):
        if dice.random() < 0.05:
            callers[dice.randrange(2)] = random_terms(dice, limits, step >= overall_from)
        if (luck := dice.random()) < 0.04 and back:
            twins.clock.jump(-dice.choice(gaps) * dice.random())
        elif luck < 0.6:
            twins.clock.advance(dice.choice(gaps) * dice.choice([1, dice.random()]))
        twins.play(dice, callers, dice.choice([1, 1, 1, 4]), reports)
    twins.store.close()


@pytest.mark.parametrize("seed", range(24))
@shrinkable(600)
def test_random_histories_get_the_same_answers(redis_url, seed, steps):
    dice = random.Random(seed)
    gaps = [1e-6, 0.001, 0.1, 0.25, 1] * 4 + [5, 10, 60] * dice.randrange(3)
    gaps += [3600, 90_000] * dice.randrange(2)
    start = BEFORE_DAYLIGHT_SAVING if dice.randrange(4) else None
    play(Twins(redis_url, start), seed, steps, dice.sample(SHARED, 6), gaps)


@pytest.mark.parametrize("seed", range(12))
@shrinkable(1200)
def test_replies_teach_the_same(redis_url, seed, steps):
    limits = ["auto", "40/s", "30/s bucket", "900 tokens/10s"]
    gaps = [0.001, 0.02, 0.1, 0.3, 1] * 8 + [5, 700] * (seed % 2)
    play(Twins(redis_url), seed, steps, limits, gaps, back=seed % 3 == 0, reports=0.35)


@pytest.mark.parametrize("seed", range(6))
@shrinkable(800)
def test_leases_are_given_and_lapse_alike(redis_url, seed, steps):
    limits = ["1 at once", "2 at once", "3 at once", "40/s"]
    play(Twins(redis_url), seed, steps, limits, [0.001, 0.02, 0.1, 0.3, 1] * 4 + [25])


@pytest.mark.parametrize("seed", range(3))
@shrinkable(200)
def test_more_limits_than_a_record_keeps_are_dropped_alike(redis_url, seed, steps):
    twins = Twins(redis_url)
    for _, dice in with_dice(seed, steps):
        twins.clock.advance(dice.random())
        twins.play(dice, [random_terms(dice, SHARED, True) for _ in range(3)], size=3)


@pytest.mark.parametrize("seed", range(6))
@shrinkable(600)
def test_vast_counts_and_periods_lose_no_digit(redis_url, seed, steps):
    play(Twins(redis_url), seed, steps, VAST, [1e-6, 0.3, 1, 3600, 86_400, 3e6])


@pytest.mark.parametrize("seed", range(6))
@shrinkable(600)
def test_a_cluster_gives_the_same_answers_before_and_after_overall_binds_it(
    cluster_url, seed, steps
):
    limits = random.Random(seed).sample(SHARED, 6)
    play(Twins(cluster_url), seed, steps, limits, [0.001, 0.1, 1, 5], overall_from=240, back=False)


def test_logs_too_long_to_be_exact_are_rounded_alike(redis_url):
    dice, twins = random.Random(0), Twins(redis_url)
    terms, longest = terms_of(["3500/20s"], margin=200_000), 0
    for step in range(4000):
        twins.clock.advance(dice.random() / 100)
        if step == 3000:
            twins.clock.jump(-1.5)
        if step == 3500:
            terms = terms_of(["3000/20s", "2000/9s"], margin=200_000)
        ops = [Ask("a", terms, {"": dice.randint(1, 2)}, dice.choice(["spend", "hold"]))]
        if twins.tickets and dice.random() < 0.3:
            ops.append(random_amendment(dice, twins.tickets, reach=dice.choice([3, 3, 2000])))
        twins.apply(ops)
        longest = max(longest, len(twins.rows[b"=a"].value) // 16)
    assert longest > EXACT_STAMPS + 100


@pytest.mark.parametrize("url", ["redis_url", "cluster_url"])
@pytest.mark.parametrize("limit", ["3/s", "70/4s", "9/s fixed", "7/0.9s bucket 3", *VAST[3:5]])
@shrinkable(1800)
def test_the_fast_path_does_what_the_ledger_does(url, limit, request, steps):
    twins, terms = Twins(request.getfixturevalue(url)), terms_of([limit])
    twins.allow("first", terms)  # which may have to fetch the origin
    assert twins.allow("first", terms)
    for step, dice in with_dice(limit, steps):
        twins.clock.advance(dice.choice([0, 0.001, 0.01, 0.02, 0.05] * 20 + [1, 5]))
        key, luck = dice.choice("aaab"), dice.random()
        if luck < 0.01 and url == "redis_url":
            twins.clock.jump(-dice.random())
        elif luck < 0.1:
            twins.play(dice, [terms])
        elif luck < 0.2 and step > 1600:
            twins.play(dice, [random_terms(dice, SHARED, step > 1720)])
        twins.allow(key, terms)
        if luck > 0.5:
            twins.apply([Ask(key, terms, {"": 1}, "look")])


def test_the_fast_path_rounds_a_long_log_as_the_ledger_does(redis_url):
    dice, twins, terms = random.Random(0), Twins(redis_url), terms_of(["1900/10s"])
    for step in range(5000):
        twins.clock.advance(dice.random() / 100)
        assert twins.allow("a", terms)
        if step % 10 == 0:
            twins.apply([Ask("a", terms, {"": dice.randint(1, 1900)}, "look")])


def test_a_bucket_that_is_never_empty_still_counts_single_calls(redis_url, clock):
    store, terms = open_store(redis_url, "busy", clock), terms_of(["1000000000000/s bucket"])
    full, single = (Ask("", terms, {"": cost}, "owe") for cost in (10**12, 1))
    for _ in range(100):  # 10^16 in all, where doubles are 2 apart
        store.apply([*[full] * 100, single])
        clock.advance(100)
    (answer,) = store.apply([single._replace(mode="look")])
    assert answer.readings[0].remaining == 10**12 - 100


@pytest.mark.parametrize("later", [1, 25, 85, -70])
def test_a_call_that_straddles_two_calendar_windows_is_refunded_alike(redis_url, later):
    twins, terms = Twins(redis_url), terms_of(["9/minute calendar"], margin=30 * SECOND)
    twins.apply([Ask("a", terms, {"": 6}, "hold")])
    refund = Amend(*twins.tickets[0], {"": 2}, True)
    twins.clock.jump(later)
    twins.apply([Ask("a", terms, {"": 1}, "spend"), refund, Ask("a", terms, {"": 5}, "look")])
