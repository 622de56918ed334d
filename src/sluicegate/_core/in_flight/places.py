"""The places of the wrapped calls that are in flight in this process.

Nothing here waits: the lines say who may try next. Giving up a place takes no lock, so a finalizer
may do it, and it can be done again if an interrupt has cut it short.
"""

from __future__ import annotations

import gc
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from ...stores.contract import Terms
from ...windows import FOREVER
from ..call import Call, Holder, Owner
from ..lines import Lines

_IDLE_KEYS = 64


class Places:
    """A call needs one under `concurrency`, and under each limit "at once" of its terms."""

    def __init__(
        self, concurrency: int | None, lines: Lines, on_nesting: Callable[[], None]
    ) -> None:
        self.on_free: Callable[[Holder], None] | None = None
        self._concurrency = concurrency or FOREVER
        self._lines = lines
        self._on_nesting = on_nesting
        self._lock = threading.RLock()
        self._taken: dict[Holder, None] = {}
        self._by_key: dict[str, dict[Holder, None]] = {}  # under the limits "at once"
        self._collected_at = 0.0
        self._lenders: dict[tuple[Owner, str], Holder] = {}
        # Holders land here when their callers go. No Python runs for that, so nothing can stop it.
        self._gone: set[Holder] = set()
        self._on_gone = self._gone.add

    def acquire(self, call: Call, terms: Terms | None) -> bool:
        """Give the call a place of its own, unless it has one or is nested.

        With no `terms`, it is left to the store to keep to their limits.
        """
        if (self._gone or self._lenders or call.holder) and self.borrow(call):
            return True
        try:  # `with` would double the cost of the lock. `_db.locking` explains this.
            self._lock.acquire()
            if len(self._taken) >= self._concurrency:
                return False
            key, of_key = call.key, None
            if not terms or terms.has_places:
                if (of_key := self._by_key.get(key)) is None:
                    of_key = self._add_key(key)
                most_of_key, most = terms.most_at_once if terms else (FOREVER, FOREVER)
                if len(of_key) >= most_of_key or len(self._taken) >= most:
                    return False
            # What a holder refers to is kept in no local, since a traceback would keep that alive.
            block = call.block
            if not (block and block()):
                block, call.token = None, call.token or {None}
            holder = Holder(block() if block else call.token, self._on_gone)
            holder.key, holder.owner, holder.request = key, (owner := call.owner), call.request
            holder.over, holder.first, holder.lease = False, None, None
            holder.others, call.holder = [], holder
            self._taken[holder] = None
            if of_key is not None:
                of_key[holder] = None
        finally:
            try:  # noqa: SIM105
                self._lock.release()
            except RuntimeError:
                pass
        if owner and not holder.request:
            self._lenders[owner, key] = holder
        return True

    def borrow(self, call: Call) -> bool:
        """Whether the call has a place, if need be that of the permit that it is inside."""
        if self._gone:
            self.reclaim()
        if call.holder and not call.holder.over:
            return True
        if not (lender := self._lenders.get((call.owner, call.key))):
            return False
        if call.request and any(each.request for each in lender.sharers()):
            return False
        holder = self._share(call, lender.first or lender)
        if lender.over:
            self.release(holder)
            return False
        self._on_nesting()
        return True

    def lends(self, owner: Owner, key: str) -> bool:
        return (owner, key) in self._lenders

    def adopt(self, call: Call) -> None:
        """Put the call's place in the name of its present owner."""
        if (before := call.holder) and not before.over:
            holder = self._share(call, before.first or before)
            self.release(before)
            if call.owner and not call.request:
                self._lenders.setdefault((call.owner, call.key), holder)

    def keep(self, holder: Holder, anchor: object) -> Holder:
        """Keep a request's place, past its end, for at most as long as `anchor` lives."""
        kept, first = Holder(anchor, self._on_gone), holder.first or holder
        kept.key, kept.owner, kept.first = holder.key, holder.owner, first
        kept.over, kept.request = False, True
        first.others.append(kept)
        return kept

    def release(self, holder: Holder) -> None:
        holder.over = True
        if self._lenders.get(name := (holder.owner, holder.key)) is holder:
            self._lenders.pop(name, None)
        first = holder.first or holder
        if first.over and not (first.others and first.sharers()):
            if first.lease and self.on_free:
                self.on_free(first)
            if self._by_key and (of_key := self._by_key.get(first.key)):
                of_key.pop(first, None)
            self._taken.pop(first, None)
            if self._lines.by_key:
                self._lines.wake_for_place(first.key)
        if holder is not first:
            with suppress(ValueError):
                first.others.remove(holder)

    def leave(self, call: Call) -> None:
        if holder := call.holder:
            self.release(holder)
            call.holder = None

    def reclaim(self) -> None:
        """Give up the places whose callers have gone."""
        for holder in list(self._gone):
            self.release(holder)
            self._gone.discard(holder)

    def collect(self, unless_within: float = 0.0) -> None:
        """A dropped reply can be in a cycle, and waiting makes no garbage."""
        now = time.monotonic()
        if now >= self._collected_at + unless_within and any(h.request for h in self.holders()):
            self._collected_at = now
            gc.collect()

    def taken(self) -> list[Holder]:
        return list(self._taken)

    def holders(self) -> list[Holder]:
        return [each for first in self.taken() for each in first.sharers()]

    def count(self, key: str) -> tuple[int, int]:
        """Those of the key, and all of them."""
        return len(self._by_key.get(key, ())), len(self._taken)

    def filled_by(self, owns: Callable[[Owner], bool], key: str | None, terms: Terms) -> bool:
        """Whether a call for `key` can get no place until one of these owners gives one up."""
        theirs = {each.first or each for each in self.holders() if owns(each.owner)}
        most_of_key, most = terms.most_at_once
        of_key = sum(place.key == key for place in theirs)
        return len(theirs) >= min(most, self._concurrency) or of_key >= most_of_key

    def _add_key(self, key: str) -> dict[Holder, None]:
        """Idle keys are dropped here, since that needs the lock."""
        if len(self._by_key) > 2 * len(self._taken) + _IDLE_KEYS:
            self._by_key = {each: places for each, places in self._by_key.items() if places}
        return self._by_key.setdefault(key, {})

    def _share(self, call: Call, first: Holder) -> Holder:
        if not (block := call.block) or not block():
            block, call.token = None, call.token or {None}
        holder = Holder(block() if block else call.token, self._on_gone)
        holder.key, holder.owner, holder.request = call.key, call.owner, call.request
        holder.over, holder.first, call.holder = False, first, holder
        first.others += (holder,)
        if block:
            call.token = None  # at once, lest an interrupt leave the call with two holders
        return holder
