"""The SQL stores keep the older part of a long log apart, which changes no answer."""

import random
import sqlite3
from contextlib import closing

import pytest

from sluicegate import Throttle
from sluicegate.stores import open_store
from sluicegate.stores.contract import Ask
from sluicegate.stores.sql import archives
from tests.stores.histories import random_amendment, shrinkable, terms_of
from tests.stores.twins import Twins, play


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.slow)])
def url(request):
    return request.getfixturevalue(f"{request.param}_url")


@pytest.fixture
def eager(monkeypatch):
    monkeypatch.setattr(archives, "_LONG", 0)
    monkeypatch.setattr(archives, "_MOST_LOOSE", 32)
    monkeypatch.setattr(archives, "_MOST_KEPT", 2)


def sizes(url):
    with closing(sqlite3.connect(url.removeprefix("sqlite:///"))) as db:
        return dict(db.execute("SELECT key, length(value) FROM throttle_records"))


@pytest.mark.parametrize("seed", range(4))
@shrinkable(500)
def test_random_histories_get_the_same_answers(url, eager, seed, steps):
    limits = ["30/s", "90/10s", "400 tokens/minute", "40/s bucket", "50/5s fixed", "3 at once"]
    twins = Twins(url)
    twins.apply([])
    play(twins, seed, steps, limits, [0.001, 0.06, 0.1, 0.3] * 9 + [12, 200], back=False)


@pytest.mark.slow
def test_processes_that_take_turns_at_long_logs_get_the_same_answers(url):
    dice, twins = random.Random(0), Twins(url)
    twins.apply([])
    stores = [twins.store, open_store(url, twins.name, twins.clock)]
    terms = terms_of(["1500/10s", "9000/minute"], ["2000/8s"])
    for step in range(2000):
        twins.store = dice.choice(stores)
        twins.clock.advance(dice.random() / 100)
        if step == 1500:
            twins.clock.jump(-1.5)
        ops = [Ask(dice.choice("aaab"), terms, {"": 1}, dice.choice(["spend", "hold", "hold"]))]
        if twins.tickets and dice.random() < 0.4:
            ops.append(random_amendment(dice, twins.tickets, reach=dice.choice([3] * 9 + [2000])))
        twins.apply(ops)
        if step % 10 == 0:
            twins.apply([Ask("a", terms, {"": dice.randint(1, 1500)}, "look")])


def test_a_decision_rewrites_little_of_a_long_log(sqlite_url, clock):
    throttle = Throttle("900/h", store=sqlite_url, name="api", clock=clock)
    for _ in range(900):
        clock.advance(1)
        assert throttle.allow()
    assert sizes(sqlite_url)[b"="] < 1300
    later = Throttle("900/h", store=sqlite_url, name="api", clock=clock)
    assert (later.allow(), later.status().retry_after) == (False, 2701)


def test_an_archive_is_deleted_some_time_after_its_key(sqlite_url, eager, clock):
    throttle = Throttle("9/10s", store=sqlite_url, name="api", clock=clock)
    assert throttle.allow("idle")
    assert archives.PREFIX + b"=idle" in sizes(sqlite_url)
    clock.advance(20)
    assert throttle.allow("other")
    assert not [key for key in sizes(sqlite_url) if b"idle" in key]


def test_what_is_in_an_archive_is_carried_to_another_budget(url, eager, clock):
    old, new = (Throttle("9/minute", store=url, name=name, clock=clock) for name in "ab")
    for _ in range(9):
        clock.advance(1)
        assert old.allow()
    new._gate._store.carry_from("a")
    assert new.status().retry_after == old.status().retry_after == 52
