"""State in this process's memory."""

from __future__ import annotations

import threading
from collections.abc import Sequence

from .. import _forks
from ..clock import Clock
from ..sources import Source
from ..windows import LONG_AGO, State, rule_of
from . import ledger
from .contract import SPENT, Amounts, Answer, Op, Store, Terms, Ticket
from .ledger import Record, SharedRecord

_SWEEP_PER_RECORD = 200  # microseconds

Column = dict[str, State]


class MemoryStore(Store):
    """Most keys are *plain*: they have a state for each of the default limits, and nothing else.

    Those states are kept in a column for each limit, without a `Record`. That takes half the
    memory, and leaves the ledger nothing to add to what the rules say.
    """

    shared = False

    def __init__(self, clock: Clock) -> None:
        self._now_ns, self._wall_ns = clock.monotonic_ns, clock.wall_ns
        self._lock = threading.RLock()
        self._shared = SharedRecord({}).with_times(clock.monotonic())
        self._records: dict[str, Record] = {}
        self._columns: dict[str, Column] = {}  # by state key
        self._last: Column = {}  # a key is written here last, and is plain only if it is here
        self._shape: str | None = None
        self._overall: set[str] = set()
        self._plain_until = LONG_AGO  # till then, no sweep is due and the shared record is plain
        self._sweep_at, self._sweep_interval = clock.monotonic(), 0
        self._disabled: str | None = None
        _forks.in_child[self] = MemoryStore._forked
        if _forks.is_starting_worker():
            self._disable("made again by a worker process that imported its module")

    def set_default_terms(self, terms: Terms) -> None:
        own = [rule.state_key for rule in terms.own]
        with self._lock:
            self._plain_until, self._shape = LONG_AGO, None
            if own != list(self._columns):
                self._records |= {key: self._find(key) for key in self._last}
                self._set_columns({state_key: {} for state_key in own})
            self._overall = {rule.state_key for rule in terms.overall}
            self._sweep_at += terms.sweep_interval - self._sweep_interval
            self._sweep_interval, self._shape = terms.sweep_interval, terms.shape or None

    def apply(self, ops: Sequence[Op]) -> list[Answer]:
        with self._lock:
            if (now := self._now_ns() // 1000) >= self._sweep_at:
                now = self._sweep()
            skew, answers = self._wall_ns() // 1000 - now, []
            self._plain_until = LONG_AGO
            for op in ops:
                record = self._shared if op.key is None else self._find(op.key)
                answers.append(ledger.apply(op, record, self._shared, now, skew))
                if op.key is not None:
                    self._keep(op.key, record, now)
            return answers

    # In these two, `with` would double the cost of the lock. `_db.locking` explains their `try`.

    def admit(
        self, key: str, terms: Terms, amounts: Amounts, hold: bool, source: Source | None = None
    ) -> Ticket | None:
        """The ledger's two passes, which meet at the last rule: it checks and charges in one."""
        try:
            self._lock.acquire()
            now = self._now_ns() // 1000
            if terms.shape is not self._shape or now >= self._plain_until:
                return self._admit_by_ledger(key, terms, amounts, hold, source, now)
            last, origin, new = terms.last, self._shared.origin, False
            if not (cost := amounts[last.measure]):
                return self._admit_by_ledger(key, terms, amounts, hold, source, now)
            if (state := self._last.get(key)) is None:
                if key in self._records:
                    return self._admit_by_ledger(key, terms, amounts, hold, source, now)
                if new := bool(terms.own):
                    for rule in terms.own:
                        self._columns[rule.state_key][key] = state = rule.blank()
                state = state or self._shared.states[last.state_key]
            wall = last_at = now
            if terms.on_wall_clock:
                wall = self._wall_ns() // 1000
                last_at = wall if last.on_wall_clock else now
            if others := terms.others:
                room, columns, shared = True, self._columns, self._shared.states
                for rule, name, overall in others:
                    its = shared[name] if overall else columns[name][key]
                    at = wall if rule.on_wall_clock else now
                    if not rule.fits(its, at, origin, amounts[rule.measure]):
                        room = False
                if not room:
                    last.roll(state, last_at, origin)
                    return None
            if (mark := last.admit(state, last_at, origin, cost, hold)) is None:
                return None
            ticket = SPENT
            if hold:
                marks = {last.state_key: mark}
                ticket = (now, amounts, marks, {}) if terms.own else (now, amounts, {}, marks)
            if others:
                for rule, name, overall in others:
                    if cost := amounts[rule.measure]:
                        its = shared[name] if overall else columns[name][key]
                        mark = rule.spend(its, wall if rule.on_wall_clock else now, cost, hold)
                        if hold:
                            (ticket[3] if overall else ticket[2])[name] = mark
            if new:
                for column in self._columns.values():
                    column[key] = column[key][:]  # a copy has no spare room, and few keys grow
            return ticket
        finally:
            try:  # noqa: SIM105
                self._lock.release()
            except RuntimeError:
                pass

    def finish(self, key: str, terms: Terms, ticket: Ticket) -> Ticket:
        at, amounts, marks, shared_marks = ticket
        try:
            self._lock.acquire()
            now = self._now_ns() // 1000
            if terms.shape is self._shape and key in self._last:
                for rule in terms.own:
                    if (name := rule.state_key) in marks:
                        state, cost = self._columns[name][key], amounts[rule.measure]
                        marks[name] = rule.finish(state, now, cost, marks[name], at)
            elif marks:
                ledger.finish(self._find(key), marks, amounts, now, at)
            if shared_marks:
                ledger.finish(self._shared, shared_marks, amounts, now, at)
            return ticket
        finally:
            try:  # noqa: SIM105
                self._lock.release()
            except RuntimeError:
                pass

    def _forked(self) -> None:
        self._lock = threading.RLock()
        self._disable("inherited through a fork")

    def _admit_by_ledger(
        self, key: str, terms: Terms, amounts: Amounts, hold: bool, source: Source | None, now: int
    ) -> Ticket | None:
        if now >= self._sweep_at:
            now = self._sweep()
        shared, skew = self._shared, self._wall_ns() // 1000 - now
        record = (kept := self._records.get(key)) or self._find(key)
        if terms.shape is not self._shape and (terms.overall or shared.states):
            self._plain_until = LONG_AGO
        ticket = ledger.admit(record, shared, terms, amounts, hold, source, now, skew)
        if not kept or (terms.shape is self._shape and not (kept.unstated_since or kept.heard)):
            self._keep(key, record, now)
        return ticket

    def _disable(self, how: str) -> None:
        """Refuse all use from now on, since this is one of several copies."""
        self._disabled = copied_error(how)
        self._sweep_at = self._plain_until = LONG_AGO

    def _find(self, key: str) -> Record:
        if record := self._records.get(key):
            return record
        if key in self._last:
            return Record({name: column[key] for name, column in self._columns.items()})
        return Record({})

    def _keep(self, key: str, record: Record, now: int) -> None:
        shared, states = self._shared, record.states
        usual = shared.states.keys() == self._overall and not shared.unstated_since
        self._plain_until = self._sweep_at if usual and shared.paused_until <= now else LONG_AGO
        # Stored before it is removed from elsewhere, so that an interrupt forgets nothing.
        plain = usual and self._shape and states.keys() == self._columns.keys()
        if plain and not (record.heard or record.unstated_since):
            for name, column in self._columns.items():
                column[key] = states[name]
            self._records.pop(key, None)
        elif states or record.heard:
            self._records[key] = record
            self._last.pop(key, None)
            for column in self._columns.values():
                column.pop(key, None)
        else:
            self._records.pop(key, None)

    def _set_columns(self, columns: dict[str, Column]) -> None:
        last = next(reversed(columns.values()), {})
        self._columns, self._last = columns, last

    def _sweep(self) -> int:
        """Returns the time after it, since a call must not be stamped before it may leave."""
        if self._disabled:
            raise RuntimeError(self._disabled)
        now = self._now_ns() // 1000
        skew = self._wall_ns() // 1000 - now
        busy: set[str] = set()
        for name, column in self._columns.items():
            rule = rule_of(name, None)
            expires, at = rule.expires, now + skew if rule.on_wall_clock else now
            busy.update(key for key, state in column.items() if expires(state) > at)
        # New dicts, because a dict does not shrink when entries are deleted.
        busy.intersection_update(self._last)
        self._set_columns({name: {k: of[k] for k in busy} for name, of in self._columns.items()})
        self._records = {k: kept for k, kept in self._records.items() if kept.expires(skew) > now}
        lasting = sum(kept.heard is not None for kept in self._records.values())
        now = self._now_ns() // 1000
        # Quotas can outlast many periods, so sweeping them is kept to a small share of the time.
        self._sweep_at = now + max(self._sweep_interval, lasting * _SWEEP_PER_RECORD)
        return now


def copied_error(how: str) -> str:
    return (
        f"This throttle keeps its state in memory and was {how}, so each process would get the "
        'whole limit. To share it, give it a name, as in name="my-api", and do not set '
        "store=None or SLUICEGATE_STORE=memory."
    )
