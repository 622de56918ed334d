from contextlib import ExitStack, closing
from datetime import UTC, datetime

import pytest

from sluicegate.relay.queue import open_queue
from sluicegate.testing import FakeClock
from tests.support.queue import start


@pytest.fixture
def clock():
    return FakeClock(datetime(2030, 1, 1, tzinfo=UTC))


@pytest.fixture
def connect(url, clock):
    """Opens one more queue on the store, as another relay or a command would."""
    with ExitStack() as stack:
        yield lambda clock=clock: stack.enter_context(closing(open_queue(url, clock)))


@pytest.fixture
def queue(connect):
    """Leads the one flow, "f"."""
    queue = connect()
    start(queue)
    return queue
