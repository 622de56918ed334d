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
from ..stores.contract import Amend, Amounts, Answer, Ask, Op, Store, Terms, Ticket
from ..windows import EXACT_STAMPS, FOREVER, SECOND
from .call import Call

LONGEST_DELAY = 40_000
_SHORTEST_DELAY = 1_000  # that is worth its timer
_SLACK_SHARE = 25
_BURST = 20  # returns that are told at once, however close together

_Return = tuple[Call, Ticket, int]  # with the time by which the call had arrived


class Returns:
    """Trips to the store pass through here, and take along what is untold.

    A store may be quickest at a lone ask, so that takes them only when they are nearly due.
    """

    def __init__(self, store: Store, clock: Clock) -> None:
        self.may_wait = store.shared and not clock.fake  # no timer runs on a fake clock
        self._store = store
        self._clock = clock
        self._untold: deque[_Return] = deque()
        self._telling = threading.RLock()
        self._due = self._nearly_due = FOREVER
        self._busy_until = clock.monotonic()
        self._pid = os.getpid()

    def delay_for(self, terms: Terms, now: int) -> int:
        """Count a return. It may be told this much later, if they come more often than that."""
        delay = min(terms.slack // _SLACK_SHARE, LONGEST_DELAY)
        if delay < _SHORTEST_DELAY or not self.may_wait:
            return 0
        lead = self._busy_until - now
        self._busy_until = now + min(max(lead, 0), _BURST * delay) + delay
        return delay if lead >= _BURST * delay else 0

    def add(self, call: Call, ticket: Ticket, arrived: int, now: int, delay: int) -> bool:
        """Returns whether a trip is now due sooner. It takes no lock.

        The call has no ticket until the store has answered.
        """
        if self._pid != os.getpid():
            self._start_afresh()
        call.ticket, call.posted = None, ticket
        self._untold.append((call, ticket, arrived))
        if sooner := now + delay < self._due:
            self._due, self._nearly_due = now + delay, now + delay // 2
        return sooner

    def due_in(self) -> float | None:
        """Seconds until a trip must be made, if one must."""
        return (
            None if self._due == FOREVER else max(self._due - self._clock.monotonic(), 0) / SECOND
        )

    def admit(self, call: Call, amounts: Amounts) -> Ticket | None:
        """As the store's own, which does not say why it refuses."""
        if not self._untold or call.asked_at < self._nearly_due:
            return self._store.admit(call.key, call.terms, amounts, True, call.source)
        return self.apply([Ask(call.key, call.terms, amounts, "hold", call.source)])[0].ticket

    def apply(self, ops: Sequence[Op], all_returns: bool = False) -> list[Answer]:
        """With `all_returns`, it waits for any other thread that is telling some."""
        if not (self._untold or all_returns):
            return self._store.apply(ops)
        lone = len(ops) == 1 and isinstance(ops[0], Ask) and ops[0].mode == "hold"
        lone = lone and not all_returns and self._clock.monotonic() < self._nearly_due
        # A refusal is asked for again, since the holds that are over would lengthen its wait.
        if lone and (answers := self._store.apply(ops))[0].ticket:
            return answers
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
        self._due = FOREVER

    def _apply_with_returns(self, ops: Sequence[Op]) -> list[Answer]:
        self._due = FOREVER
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
