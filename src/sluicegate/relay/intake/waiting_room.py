"""Where one flow's requests wait, so that they do not wait in front of other flows'."""

from __future__ import annotations

import asyncio

_MOST_WEIGHT = 2000  # about the parts of one group commit


class WaitingRoom:
    """A request that needs a worker process heads `small` or `large` until it enters the store.

    That bounds the memory of parts that wait for the store, and lets small requests pass large.
    """

    def __init__(self) -> None:
        self.small = asyncio.Lock()
        self.large = asyncio.Lock()
        self.store_faults = 0
        self._weight = 0
        self._to_store = asyncio.Lock()
        self._lighter = asyncio.Event()

    async def enter_store(self, weight: int) -> None:
        """The store serves all flows in order of arrival, so one may have only so much there."""
        if self._weight >= _MOST_WEIGHT or self._to_store.locked():
            async with self._to_store:
                while self._weight >= _MOST_WEIGHT:
                    self._lighter.clear()
                    await self._lighter.wait()
        self._weight += weight

    def leave_store(self, weight: int) -> None:
        self._weight -= weight
        self._lighter.set()
