"""What the loopback servers share: a thread of their own, and a record of arrivals."""

import asyncio
import socket
import threading
import time
from collections import deque

_given = deque(maxlen=100)


def free_port():
    """Not one of the latest, which the system offers again until its server has started."""
    while True:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            if (port := probe.getsockname()[1]) not in _given:
                _given.append(port)
                return port


class LoopbackServer:
    """Runs in its own thread, so that plain and async tests alike use it in a `with` block.

    `clock` stamps each arrival; pass a FakeClock's `now` to see them on that clock.
    """

    def __init__(self, port=0, clock=time.time):
        self.port = port
        self.clock = clock
        self.received = []

    @property
    def times(self):
        return [arrival.at for arrival in self.received]

    def wait_for(self, count, timeout=60):
        """Block until `count` have arrived, and return all that have."""
        deadline = time.monotonic() + timeout
        while len(self.received) < count:
            assert time.monotonic() < deadline, f"{len(self.received)} of {count} arrived"
            time.sleep(0.005)
        return list(self.received)

    async def arrivals(self, count, timeout=60):
        """`wait_for`, for async tests."""
        return await asyncio.to_thread(self.wait_for, count, timeout)

    def call(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(60)

    def __enter__(self):
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self.port = self.call(self._start())
        return self

    def __exit__(self, *_):
        self.call(self._shut_down())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _shut_down(self):
        await self._stop()
        others = asyncio.all_tasks() - {asyncio.current_task()}
        for task in others:
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)
