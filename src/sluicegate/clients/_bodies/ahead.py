"""Reading the start of a body ahead of its caller, who still gets all of it."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from contextvars import copy_context
from typing import TYPE_CHECKING

from ...replies import LARGEST_BODY, PATIENCE

if TYPE_CHECKING:
    import asyncio


class _Ahead:
    """It is `whole` if the body ended in what was read. A fault is kept for the caller to meet."""

    def __init__(self) -> None:
        self.whole = False
        self._chunks: deque[bytes] = deque()
        self._size = 0
        self._fault: Exception | None = None
        self._give_up_at = time.monotonic() + PATIENCE

    def _enough_with(self, chunk: bytes) -> bool:
        self._chunks.append(chunk)
        self._size += len(chunk)
        return self._size >= LARGEST_BODY or time.monotonic() > self._give_up_at

    def start(self) -> bytes:
        return b"".join(self._chunks.copy())

    def _again(self) -> Iterator[bytes]:
        while self._chunks:
            yield self._chunks.popleft()


class ReadAhead(_Ahead):
    """`hang_up` ends a read that another thread is blocked in."""

    def __init__(self, source: Iterator[bytes], hang_up: Callable[[], None]) -> None:
        super().__init__()
        self._source = source
        self._hang_up = hang_up
        self._thread: threading.Thread | None = None

    def peek(self, aside: bool) -> bytes:
        """A read that times out spoils its connection, so one that may stall is made `aside`."""
        if aside:
            self._thread = threading.Thread(
                None, copy_context().run, "sluicegate-body", [self._read], daemon=True
            )
            self._thread.start()
            self._thread.join(PATIENCE)
        else:
            self._read()
        return self.start()

    def __iter__(self) -> Iterator[bytes]:
        yield from self._again()
        if self._thread:
            self._thread.join()
            yield from self._again()
        if self._fault:
            raise self._fault
        yield from self._source

    def stop(self) -> None:
        if self._thread and self._thread.is_alive():
            self._hang_up()
            self._thread.join(PATIENCE)

    def _read(self) -> None:
        try:
            self.whole = not any(map(self._enough_with, self._source))
        except Exception as error:
            self._fault = error


class AsyncReadAhead(_Ahead):
    def __init__(self, source: AsyncIterator[bytes]) -> None:
        super().__init__()
        self._source = source
        self._task: asyncio.Task[None] | None = None

    async def peek(self, aside: bool) -> bytes:
        if aside:
            import asyncio

            self._task = asyncio.create_task(self._read())
            await asyncio.wait([self._task], timeout=PATIENCE)
        else:
            await self._read()
        return self.start()

    async def __aiter__(self) -> AsyncIterator[bytes]:
        for chunk in self._again():
            yield chunk
        if self._task:
            await self._task
            for chunk in self._again():
                yield chunk
        if self._fault:
            raise self._fault
        async for chunk in self._source:
            yield chunk

    async def stop(self) -> None:
        if self._task and self._task.cancel():
            import asyncio

            await asyncio.wait([self._task])

    async def _read(self) -> None:
        try:
            async for chunk in self._source:
                if self._enough_with(chunk):
                    return
            self.whole = True
        except Exception as error:
            self._fault = error
