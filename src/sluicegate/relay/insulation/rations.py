"""Sharing out the connections that deliveries may have open.

A delivery holds a *ration* from before it connects until it ends. Usually there is one for all that
can be in flight. If not, flows that hang would soon hold them all, so there are three pools:

    common   Half of the rations. The flows that wait take turns.
    trial    A quarter. A flow that is not known to hang may have one, the latest to ask first.
             They are given out so slowly that the first have timed out before the last are gone.
    proven   A quarter, divided equally among the flows that have lately got through a trial.
"""

from __future__ import annotations

import asyncio
import errno
import math
import socket
import time
from collections import Counter, deque
from collections.abc import Mapping
from contextlib import suppress
from contextvars import ContextVar
from typing import Literal
from weakref import WeakKeyDictionary, WeakSet

from ..config import Flow
from .descriptors import Descriptors

Pool = Literal["common", "trial", "proven"]

_RATION: ContextVar[Ration | None] = ContextVar("ration", default=None)


class Rations:
    def __init__(self) -> None:
        self.descriptors = Descriptors()
        self.scarce = False
        self.idle: WeakKeyDictionary[asyncio.Transport, None] = WeakKeyDictionary()  # oldest first
        self._shares: dict[str, Share] = {}
        self._sizes = Counter[Pool]()
        self._used = Counter[Pool]()
        self._extras = WeakSet[socket.socket]()
        self._waiting: dict[Share, None] = {}  # in the order of their turns
        self._proven: dict[Share, None] = {}
        self._trial_every = 0.0
        self._trial_at = -math.inf
        self._timer: asyncio.TimerHandle | None = None

    def share(self, flow: str) -> Share:
        """The same one after a reload, since deliveries stay in flight."""
        return self._shares.setdefault(flow, Share(self))

    def set_flows(self, flows: Mapping[str, Flow]) -> None:
        self._shares = {name: self.share(name) for name in flows}
        for flow, share in zip(flows.values(), self._shares.values(), strict=True):
            destination = flow.http or flow.email
            assert destination
            share.concurrency, share.timeout = flow.concurrency, destination.timeout.total_seconds()
        wanted = sum(flow.concurrency for flow in flows.values())
        self.descriptors.divide(wanted, self._used.total() + len(self.idle))
        rations = min(wanted, max(self.descriptors.for_deliveries * 4 // 5, 4))
        self.scarce = rations < wanted
        quarter = rations // 4 if self.scarce else 0
        self._sizes = Counter(
            {"common": rations - 2 * quarter, "trial": quarter, "proven": quarter}
        )
        if self.scarce:
            timeout = sorted(share.timeout for share in self._shares.values())[len(flows) // 2]
            self._trial_every = timeout / (quarter * 3 / 4)
        self._serve()

    def within_reach(self, share: Share) -> int:
        """How many deliveries are worth starting. Each takes a permit, even if it has to wait."""
        if not share.answers:
            return max(self._sizes.total() // len(self._shares), 1)
        free = 0 if self._waiting else self._free("common")
        return share.held.total() + free + self._proven_free(share) + 1

    def take_now(self, share: Share) -> Pool | None:
        if not self._waiting and (not self.scarce or self._free("common")):
            return self._give(share, "common")
        return None

    async def wait_for(self, share: Share) -> Pool:
        turn: asyncio.Future[Pool] = asyncio.get_running_loop().create_future()
        share.waiting.append(turn)
        self._waiting[share] = None
        self._serve()
        try:
            return await asyncio.shield(turn)
        except asyncio.CancelledError:
            if turn.done():
                self.give_back(share, turn.result())
            else:
                self._dequeue(share, turn)
            raise

    def judge(self, share: Share, pool: Pool, hung: bool) -> None:
        share.answers = not hung
        if hung or pool != "common":
            self._proven.pop(share, None)
        if not hung and pool != "common":
            self._proven[share] = None
            if len(self._proven) > self._sizes["proven"]:
                del self._proven[next(iter(self._proven))]

    def give_back(self, share: Share, pool: Pool) -> None:
        self._used[pool] -= 1
        share.held[pool] -= 1
        self._serve()

    def extra_socket(self, *kind: int) -> socket.socket:
        """For a delivery that tries a second address of its host while the first is silent."""
        self._extras = WeakSet(each for each in self._extras if each.fileno() >= 0)
        if len(self._extras) >= self.descriptors.for_deliveries - self._sizes.total():
            raise OSError(errno.EMFILE, "Too many open files")
        self._extras.add(extra := socket.socket(*kind))
        self._close_idle()
        return extra

    def _serve(self) -> None:
        if not self._waiting:
            return
        while self._waiting and (self._free("common") or not self.scarce):
            self._grant(next(iter(self._waiting)), "common")
        for share in self._proven:
            while share.waiting and self._proven_free(share):
                self._grant(share, "proven")
        while self._free("trial") and not self._timer and (untried := self._latest_untried()):
            now = time.monotonic()
            if now < self._trial_at:
                self._timer = asyncio.get_running_loop().call_later(self._trial_at - now, self._due)
            else:
                burst = self._sizes["trial"] // 4 * self._trial_every
                self._trial_at = max(self._trial_at, now - burst) + self._trial_every
                self._grant(untried, "trial")

    def _due(self) -> None:
        self._timer = None
        self._serve()

    def _latest_untried(self) -> Share | None:
        for share in reversed(self._waiting):
            if not (share.answers is False or share.held["trial"] or share in self._proven):
                return share
        return None

    def _free(self, pool: Pool) -> int:
        return max(self._sizes[pool] - self._used[pool], 0)

    def _proven_free(self, share: Share) -> int:
        if share not in self._proven:
            return 0
        its_own = self._sizes["proven"] // len(self._proven) - share.held["proven"]
        return max(min(its_own, self._free("proven")), 0)

    def _grant(self, share: Share, pool: Pool) -> None:
        turn = share.waiting[0]
        self._dequeue(share, turn)
        turn.set_result(self._give(share, pool))

    def _dequeue(self, share: Share, turn: asyncio.Future[Pool]) -> None:
        share.waiting.remove(turn)
        del self._waiting[share]
        if share.waiting:
            self._waiting[share] = None

    def _give(self, share: Share, pool: Pool) -> Pool:
        self._used[pool] += 1
        share.held[pool] += 1
        if self.scarce:
            self._close_idle()
        return pool

    def _close_idle(self) -> None:
        room = self.descriptors.for_deliveries - self._used.total() - len(self._extras)
        while len(self.idle) > max(room, 0) and (oldest := next(iter(self.idle), None)):
            del self.idle[oldest]
            if not oldest.is_closing():
                oldest.abort()


class Share:
    """One flow's part of the rations. `answers` is whether its last delivery ended in time."""

    def __init__(self, rations: Rations) -> None:
        self.rations = rations
        self.concurrency = 1
        self.timeout = math.inf
        self.answers: bool | None = None
        self.held = Counter[Pool]()
        self.waiting: deque[asyncio.Future[Pool]] = deque()

    def most_in_flight(self) -> int:
        if self.rations.scarce:
            return min(self.concurrency, self.rations.within_reach(self))
        return self.concurrency


class Ration:
    """`async with Ration(share):` goes around all that one delivery does on the network."""

    def __init__(self, share: Share) -> None:
        self._share = share
        self._rations = share.rations
        self._socket: socket.socket | None = None
        self._connection: tuple[asyncio.Transport, socket.socket] | None = None

    @staticmethod
    def current() -> Ration | None:
        """That of the delivery which is running, or which started this task."""
        return _RATION.get()

    async def __aenter__(self) -> None:
        self._pool = self._rations.take_now(self._share) or await self._rations.wait_for(
            self._share
        )
        self._began = time.monotonic()
        self._outer = _RATION.set(self)

    async def __aexit__(self, *error: object) -> None:
        _RATION.reset(self._outer)
        if self._connection and self._connection[0].is_closing():
            # Closing waits for the peer to read what is buffered, and one that hangs never will.
            with suppress(OSError):
                self._connection[1].shutdown(socket.SHUT_RDWR)
        hung = time.monotonic() - self._began >= self._share.timeout
        self._rations.judge(self._share, self._pool, hung)
        self._rations.give_back(self._share, self._pool)

    def open_socket(self, *kind: int) -> socket.socket:
        if self._socket and self._socket.fileno() >= 0:
            return self._rations.extra_socket(*kind)
        self._socket = socket.socket(*kind)
        return self._socket

    def use(self, connection: asyncio.Transport, its: socket.socket | None = None) -> None:
        self._connection = connection, its or connection.get_extra_info("socket")
        self._rations.idle.pop(connection, None)

    def keep(self, connection: asyncio.Transport) -> None:
        """It stays open for a later delivery, unless another needs its descriptor first."""
        if self._rations.scarce:
            self._rations.idle[connection] = None
