"""Who may ask next: a line per key, and one line for keys that wait on what all keys share.

A call that waits for a quota of its own source steps aside into a line with its like.

A trip to a shared store takes time. So while a line's calls are being admitted, those near its head
may ask *early*. They go in their turn all the same, and give back what they got if anyone ahead of
them has to wait, or if the room shrinks meanwhile.
"""

from __future__ import annotations

import threading
from bisect import bisect_left
from collections.abc import Callable, Hashable, Iterator
from itertools import count, takewhile

from ..clock import Alarm, Clock
from ..sources import Source
from ..stores.contract import Terms
from .call import Call, running_loop

Rank = tuple[bool, int]

MOST_ASKING = 128


class Waiter(Alarm):
    """One that is `in_flight` has its place already, so it goes first: others may need that place.

    It is nested in another call, or has given back a stale permit.
    """

    asking = False  # and so is everyone ahead of it
    answered = False
    crowded_out = False
    wants_quota = False
    left = False
    shared_turn = 0
    terms: Terms | None = None

    def __init__(self, clock: Clock, awaited: bool, call: Call, in_flight: bool) -> None:
        super().__init__(clock, running_loop() if awaited else None)
        self.key = call.key
        self.source = call.source
        self.line: Hashable = call.key
        self.owner = call.owner or call.asked_for
        self.in_flight = in_flight
        self.rank = not in_flight, -call.priority
        self.turn = 0 if in_flight else call.turn

    def gone(self) -> bool:
        return self.left or (self.loop is not None and self.loop.is_closed())


class Line(list[tuple[Rank, int, Waiter]]):
    """In order of rank, and then of turn."""

    # Until its head has been made to wait, a line is only callers on their way to the store.
    stalled = False
    streak = MOST_ASKING  # admissions since the last refusal, which is how many may ask at once

    def head(self) -> Waiter | None:
        """Safe without the lock."""
        return first[0][2] if (first := self[:1]) else None

    def waiters(self) -> Iterator[Waiter]:
        return (waiter for _, _, waiter in self[:])

    def find(self, waiter: Waiter, turn: int) -> int | None:
        index = bisect_left(self, (waiter.rank, turn))
        return index if index < len(self) and self[index][2] is waiter else None

    def add(self, waiter: Waiter, turn: int) -> None:
        index = bisect_left(self, (waiter.rank, turn))
        self.insert(index, (waiter.rank, turn, waiter))
        self.call_off(index + 1)

    def call_off(self, start: int) -> None:
        """Those from `start` on who are asking must give back what they get."""
        for _, _, waiter in self[start : MOST_ASKING + 1]:
            if not waiter.asking:
                break
            waiter.asking = False
            waiter.wake()


class Lines:
    def __init__(self) -> None:
        self.by_key: dict[Hashable, Line] = {}
        self._asides: dict[str, set[Hashable]] = {}  # by key, the names of its other lines
        self.shared = Line()
        self.count = 0
        self.turns = count(1)
        self.given_back = 0  # a count of the early asks that were
        self._early: set[Waiter] = set()
        self._lock = threading.RLock()

    def join(self, waiter: Waiter, stalled: bool) -> None:
        with self._lock:
            waiter.turn = waiter.turn or next(self.turns)
            line = self.by_key.setdefault(waiter.line, Line())
            line.stalled |= stalled
            before = line.head()
            self.count += 1
            line.add(waiter, waiter.turn)
            if before and line.head() is waiter:
                # It keeps its turn in the shared line for when it is first again.
                self._leave_shared(before, waiter)

    def leave(self, waiter: Waiter) -> None:
        """It may be done again, by anyone, if an interrupt has cut it short."""
        with self._lock:
            self._early.discard(waiter)
            line = self.by_key.get(waiter.line, Line())
            index = line.find(waiter, waiter.turn)
            following = line[1][2] if index == 0 and len(line) > 1 else None
            self._leave_shared(waiter, following)
            if following and (following.answered or not following.asking):
                following.wake()
            if index is not None:
                del line[index]
                self.count -= 1
            if not line:
                self.by_key.pop(waiter.line, None)
                if asides := self._asides.get(waiter.key):
                    asides.discard(waiter.line)
                    if not asides:
                        del self._asides[waiter.key]
                if not self.by_key:
                    self.by_key.clear()  # gives back the table's memory

    def step_aside(self, waiter: Waiter, like: Hashable) -> None:
        """Move to the line of those who are `like` it, so as to hold up no others."""
        with self._lock:
            if waiter.line != (name := (waiter.key, like)):
                self.asked(waiter, admitted=False)
                self.leave(waiter)
                waiter.line, waiter.shared_turn = name, 0
                self._asides.setdefault(waiter.key, set()).add(name)
                self.join(waiter, stalled=True)

    def turn(
        self, waiter: Waiter, acquire: Callable[[], bool], key_is_full: Callable[[], bool]
    ) -> bool:
        """Whether the waiter may ask the store now: it is first, and can `acquire` a place."""
        with self._lock:
            if waiter.line == waiter.key and (source := waiter.source) and self._asides:
                for like in source.site, source:
                    if (waiter.key, like) in self.by_key:
                        self.step_aside(waiter, like)
            line = self.by_key[waiter.line]
            if self._head(line) is not waiter:
                return False
            waiter.crowded_out = False
            if waiter.in_flight or (not self.shared and acquire()):
                return True
            # Before it tries, since whoever frees a place looks for it there without the lock.
            waiter.crowded_out = True
            self._enter_shared(waiter)
            if self._head(self.shared) is waiter and acquire():
                waiter.crowded_out = False
                return True
            if key_is_full():  # so it holds up no other key
                self._leave_shared(waiter, None)
                waiter.shared_turn = 0
            line.stalled = True
            return False

    def ask(self, waiter: Waiter) -> bool:
        """Take note that the waiter is asking. Returns whether others may do so beside it."""
        with self._lock:
            waiter.asking, waiter.answered, others = True, False, False
            for line, index in self._places_of(waiter):
                if index + 1 < min(line.streak, len(line)):
                    line[index + 1][2].wake()
                    others = True
            return others

    def ask_early(self, waiter: Waiter, acquire: Callable[[], bool]) -> bool:
        """`ask`, if the waiter may do so before its turn, and can `acquire` a place."""
        with self._lock:
            line, index = self._places_of(waiter)[-1]
            if not 0 < index < line.streak or (
                line is not self.shared and self._others_share(line)
            ):
                return False
            before = line[index - 1][2]
            if not (before.asking and before.loop is waiter.loop and acquire()):
                return False
            self._early.add(waiter)
            self.ask(waiter)
            return True

    def may_go(self, waiter: Waiter) -> bool:
        """Whether one that has asked early is now first. If not, it is woken when that changes."""
        with self._lock:
            waiter.answered = True
            line = self.by_key[waiter.line]
            if self._head(line) is not waiter:
                return False
            if self.shared:
                self._enter_shared(waiter)
                if (index := self.shared.find(waiter, waiter.shared_turn)) != 0:
                    assert index
                    waiter.asking &= self.shared[index - 1][2].asking
                    return False
            return waiter.asking

    def asked(self, waiter: Waiter, admitted: bool, gave_back: bool = False) -> None:
        with self._lock:
            self.given_back += gave_back
            self._early.discard(waiter)
            for line, index in self._places_of(waiter):
                if admitted:
                    line.streak = min(line.streak + 1, MOST_ASKING)
                else:
                    line.streak, waiter.asking = 0, False
                    line.call_off(index + 1)

    def call_off(self, key: str | None) -> None:
        """There is less room for `key`, or for all, so those who asked early must ask again."""
        with self._lock:
            for waiter in list(self._early):
                if key in (None, waiter.key) or (waiter.terms and waiter.terms.has_overall):
                    waiter.asking = False
                    waiter.wake()

    def may_get_back(self, key: str | None, given_back: int) -> bool:
        """Whether an answer that was asked for at `given_back` may count what is never used."""
        with self._lock:
            early = (waiter for waiter in list(self._early) if not waiter.gone())
            return self.given_back != given_back or any(key in (None, w.key) for w in early)

    def refused(self, waiter: Waiter, overall: bool) -> None:
        """The store said no: to all keys (`overall`), or to this one, which then holds up none."""
        with self._lock:
            line = self.by_key[waiter.line]
            line.stalled = True
            if overall and line.head() is waiter:
                self._enter_shared(waiter)
            elif line.head() is waiter:
                self._leave_shared(waiter, None)
                waiter.shared_turn = 0

    def ahead(
        self, key: str, shared: bool, priority: int = 0, source: Source | None = None
    ) -> Waiter | None:
        """The waiter that a call for `key` would overtake by asking now."""
        with self._lock:
            lines = self._lines_of(key, source)
            heads = [self._head(line) for line in lines if line.stalled]
            heads += [self._head(self.shared)] if shared else []
            return next((head for head in heads if head and head.rank <= (True, -priority)), None)

    def wake_for_place(self, key: str) -> None:
        """A place is free. This takes no lock, so a finalizer may call it."""
        for line in (self.shared, *self._lines_of(key)):
            if (head := line.head()) and head.crowded_out:
                head.wake()

    def wake_heads(self, key: str) -> None:
        """Something was given back to `key`."""
        with self._lock:
            for line in (*self._lines_of(key), self.shared):
                if line and (head := self._head(line)):
                    head.wake()

    def wake_for_quota(self, key: str) -> None:
        """A reply has come, which may have left more room than was thought."""
        with self._lock:
            for line in self._lines_of(key):
                if (head := self._head(line)) and head.wants_quota:
                    head.wake()

    def wake_all(self, key: str | None = None) -> None:
        for waiter in self.waiters(key):
            waiter.wake()

    def waiting(self, key: str) -> int:
        return sum(map(len, self._lines_of(key)))

    def waiters(self, key: str | None = None) -> list[Waiter]:
        lines = list(self.by_key.values()) if key is None else self._lines_of(key)
        return [waiter for line in lines for waiter in line.waiters()]

    def behind_own_thread(self, waiter: Waiter | None) -> bool:
        """Whether a task of this thread is ahead of `waiter`, or for None, in any line."""
        me = threading.get_ident()
        with self._lock:
            lines = [self.by_key[waiter.line], self.shared] if waiter else self.by_key.values()
            ahead = (
                w for line in lines for w in takewhile(lambda w: w is not waiter, line.waiters())
            )
            return any(other.thread == me and not other.gone() for other in ahead)

    def _lines_of(self, key: str, source: Source | None = None) -> list[Line]:
        asides = ((key, source.site), (key, source)) if source else self._asides.get(key, ())
        return [line for name in (key, *asides) if (line := self.by_key.get(name))]

    def _places_of(self, waiter: Waiter) -> list[tuple[Line, int]]:
        """Where it stands in its own line, and in the shared one if it is there."""
        line = self.by_key.get(waiter.line, Line())
        places = [(line, line.find(waiter, waiter.turn) or 0)]
        if self.shared and (index := self.shared.find(waiter, waiter.shared_turn)) is not None:
            places.append((self.shared, index))
        return places

    def _others_share(self, line: Line) -> bool:
        """Whether other keys wait in the shared line, and so have a turn after this one's head."""
        return any(waiter is not line.head() for _, _, waiter in self.shared[:2])

    def _head(self, line: Line) -> Waiter | None:
        while (head := line.head()) and head.gone():
            self.leave(head)
        return head

    def _enter_shared(self, waiter: Waiter) -> None:
        waiter.shared_turn = waiter.shared_turn or next(self.turns)
        if self.shared.find(waiter, waiter.shared_turn) is None:
            self.shared.add(waiter, waiter.shared_turn)

    def _leave_shared(self, waiter: Waiter, successor: Waiter | None) -> None:
        """Its `successor` enters at once, or a key of lower priority could slip in between."""
        if not self.shared:
            return
        if successor:
            self._enter_shared(successor)
        if (index := self.shared.find(waiter, waiter.shared_turn)) is not None:
            if index == 0 and len(self.shared) > 1:
                self.shared[1][2].wake()
            del self.shared[index]
