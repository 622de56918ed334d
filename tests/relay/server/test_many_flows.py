"""What a flow costs a relay while it has nothing to do."""

import threading

import pytest

from sluicegate._db import sqlite
from sluicegate.testing import FakeClock
from tests.support.relay import LINES, LocalRelay, flow, until


@pytest.mark.slow
async def test_an_idle_flow_has_no_thread_and_no_connection_to_the_store(tmp_path, receiver):
    names, before = [f"f{number}" for number in range(30)], set(threading.enumerate())
    async with LocalRelay(tmp_path, "".join(flow(n, receiver.url, "1/h") for n in names)) as relay:
        for name in names:
            await relay.post(name, "x")
        for name in names:
            await relay.settled(name, delivered=1)
        await until(lambda: "sluicegate" not in {t.name for t in {*threading.enumerate()} - before})
        assert len(sqlite._open_files(sqlite.site_of(f"{tmp_path}/sluicegate.db"))) < 12


@pytest.mark.slow
async def test_a_flow_that_waits_sleeps_until_the_clock_is_set_forward(tmp_path, receiver):
    clock = FakeClock()
    async with LocalRelay(tmp_path, flow("f", receiver.url, "1/h", LINES), clock) as relay:
        await relay.post("f", "1\n2")
        await relay.run_for(10)
        clock.jump(3600)
        await relay.settled("f", delivered=2)
