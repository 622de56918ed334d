"""Tells a shared store of calls that have returned, many at a time when they come thick and fast.

Each is told with the time since its return, so its hold ends where it would have. Until then the
hold stands, so news that is late or lost only leaves callers slower.
"""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Hashable, Sequence

from ..clock import Clock
from ..stores.contract import Amend, Answer, Op, Store, Ticket
from ..windows import EXACT_STAMPS
from .call import Call

DELAY = 10_000
"""The longest that a return is kept back, in microseconds, and their usual gap when none is."""
_BURST = 20  # returns that are told at once, however close together

_Return = tuple[Call, Ticket, int]  # with the time by which the call had arrived


class Returns:
    """Every trip to the store passes through `apply`, and takes along what is untold."""

    def __init__(self, store: Store, clock: Clock) -> None:
        self.may_wait = store.shared and not clock.fake  # no timer runs on a fake clock
        self._store = store
        self._clock = clock
        self._untold: deque[_Return] = deque()
        self._telling = threading.RLock()
        self._busy_until = clock.monotonic()
        self._pid = os.getpid()

    def are_thick(self, now: int) -> bool:
        """Count a return, and say whether they have been coming more often than every DELAY."""
        lead = self._busy_until - now
        self._busy_until = now + min(max(lead, 0), _BURST * DELAY) + DELAY
        return lead >= _BURST * DELAY

    def add(self, call: Call, ticket: Ticket, arrived: int) -> None:
        """The call has no ticket until the store has answered. It takes no lock."""
        if self._pid != os.getpid():
            self._start_afresh()
        call.ticket, call.posted = None, ticket
        self._untold.append((call, ticket, arrived))

    def apply(self, ops: Sequence[Op], all_returns: bool = False) -> list[Answer]:
        """With `all_returns`, it waits for any other thread that is telling some."""
        if not (self._untold or all_returns):
            return self._store.apply(ops)
        if self._pid != os.getpid():
            self._start_afresh()
        try:  # `_db.locking` explains this
            if self._telling.acquire(blocking=all_returns):
                return self._apply_with_returns(ops)
        finally:
            try:  # noqa: SIM105
                self._telling.release()
            except RuntimeError:
                pass
        return self._store.apply(ops)

    def _start_afresh(self) -> None:
        """uWSGI forks without telling Python, and a return must never be told twice."""
        self._untold, self._telling, self._pid = deque(), threading.RLock(), os.getpid()

    def _apply_with_returns(self, ops: Sequence[Op]) -> list[Answer]:
        groups: dict[Hashable, list[_Return]] = {}
        for _ in range(len(self._untold)):
            groups.setdefault(_kind(each := self._untold.popleft()), []).append(each)
        now, amends, told = self._clock.monotonic(), [], []
        for group in groups.values():
            call, ticket, arrived = group[0]
            if call.terms.worth_telling(ticket, arrived - call.asked_at):
                if len(group) > 1:
                    ticket, arrived = _as_one(group)
                early = max(now - arrived, 0)
                amends.append(Amend(call.key, call.terms, ticket, {}, True, early=early))
                told.append(group)
            else:
                for call, ticket, _ in group:
                    call.ticket = ticket
        answers = self._store.apply([*amends, *ops]) if amends or ops else []
        for group, answer in zip(told, answers, strict=False):
            assert answer.ticket
            _, _, own, shared = answer.ticket
            for call, (at, amounts, _, _), _ in group:
                call.ticket = at, amounts, own, shared
        return answers[len(amends) :]


def _kind(each: _Return) -> Hashable:
    """Calls of one kind share their entries in the logs, and arrived at much the same time."""
    call, (_, _, own, shared), arrived = each
    if not (period := call.terms.shortest_log):
        return call
    moment = arrived * EXACT_STAMPS // period
    return call.key, call.terms, moment, tuple(own.items()), tuple(shared.items())


def _as_one(group: list[_Return]) -> tuple[Ticket, int]:
    _, (_, _, own, shared), _ = group[0]
    total: dict[str, int] = {}
    for _, (_, amounts, _, _), _ in group:
        for measure, amount in amounts.items():
            total[measure] = total.get(measure, 0) + amount
    latest = max(ticket[0] for _, ticket, _ in group)
    return (latest, total, own, shared), max(arrived for _, _, arrived in group)
