from datetime import UTC, datetime

import pytest

from sluicegate.relay.config import parse_config
from sluicegate.relay.destinations import Parcel, open_destination
from sluicegate.relay.insulation.executor import Executor
from sluicegate.relay.insulation.processes import Processes
from sluicegate.relay.part import Part
from sluicegate.testing import FakeClock
from tests.support.tls import Authority


class Opened:
    def __init__(self, tables, executor, clock):
        flow = parse_config(f'[flows.alerts]\nlimit = "1/s"\n{tables}').flows["alerts"]
        self.destination = open_destination(flow, executor, clock)
        self.confirmed = 0

    async def send(
        self, body=b"{}", type="application/json", *, id="m1", confirm=None, reached=(), **fields
    ):
        parcel = Parcel(id, Part(body, type, **fields), id, reached=reached)
        return await self.destination.deliver(parcel, confirm or self._count)

    async def _count(self):
        self.confirmed += 1


@pytest.fixture
def clock():
    return FakeClock(datetime.now(UTC))


@pytest.fixture
async def opened(clock):
    """Opens the destination that some lines of a flow describe."""
    made, processes = [], Processes()

    def open_one(tables):
        made.append(Opened(tables, Executor(processes), clock))
        return made[-1]

    yield open_one
    for one in made:
        await one.destination.close()
    processes.close()


@pytest.fixture(scope="session")
def authority(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("tls"))
