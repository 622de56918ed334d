"""A dispatcher's work on the store: record what has happened, then admit what may go next.

All of this runs on the store's thread, and in one commit, so that a round costs the event loop one
wait and the store one write.
"""

from __future__ import annotations

import logging
import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from ... import Permit, Throttle
from ...clock import Clock
from ...replies import Advice
from ...sources import Source
from ..queue import Claim, ClaimEnd, Due, Head, Queue, Transaction
from .delivery import Delivery
from .outcomes import Ended, News, record
from .plan import EVERY_KEY, Capacity, Turns, Waiting, offer, plan

log = logging.getLogger("sluicegate.relay")

_AFTER_A_LOST_CLAIM = 0.05
_CALLERS_LOOKED_AT = 50
_LONGEST_KEPT = 1.0

Waiters = Collection[tuple[str, int, Source | None]]
"""The keys, priorities and sources of the callers who are waiting."""


@dataclass
class PendingWrites:
    """What has happened since the last round. Writing it twice does no harm."""

    advice: list[tuple[Advice, Permit]] = field(default_factory=list)  # of each reply
    paused: set[str] = field(default_factory=set)  # the keys that it will pause
    ended: list[Ended] = field(default_factory=list)
    woken: set[str] = field(default_factory=set)  # flows whose lines may be due sooner
    refunds: set[tuple[str, str]] = field(default_factory=set)  # likewise single lines: flow, key

    def __bool__(self) -> bool:
        return bool(self.advice or self.ended or self.woken)

    def add(self, later: PendingWrites) -> PendingWrites:
        self.advice += later.advice
        self.paused |= later.paused
        self.ended += later.ended
        self.woken |= later.woken
        self.refunds |= later.refunds
        return self


@dataclass
class _Decided:
    """What a round has come to. None of it holds until the commit."""

    wait: float  # from `began`, until another round could admit more
    began: float = 0.0
    answered_at: float = 0.0
    granted: list[tuple[Head, Permit]] = field(default_factory=list)
    claims: Sequence[Sequence[Claim]] = ()  # for each that was granted
    news: list[News] = field(default_factory=list)


class Rounds:
    def __init__(self, queue: Queue, clock: Clock) -> None:
        self._queue = queue
        self._clock = clock
        self._turns = Turns()
        self._failed = False

    def run(
        self,
        throttle: Throttle,
        pending: PendingWrites,
        capacities: Sequence[Capacity],
        waiters: Waiters | None = None,
    ) -> tuple[list[Delivery], float]:
        """The deliveries to start, and the seconds until another round could admit more."""
        if pending.woken or pending.refunds:
            self._turns = self._turns.woken()
        wait = self._turns.overall_until - self._now()
        if wait > 0:
            capacities = []
        else:
            wait = math.inf
        if not (pending or capacities):
            return [], wait
        throttle._obey_all(pending.advice)
        pending.advice = []
        if self._failed and pending and capacities:
            # What keeps messages from leaving must not keep outcomes from being recorded.
            self._commit(throttle, pending, [], None, wait)
        self._failed = True
        decided = self._commit(throttle, pending, capacities, waiters, wait)
        self._failed = False
        return self._deliveries(decided), decided.wait - (self._now() - decided.began)

    def kept_from(self, key: str, priority: int, source: Source | None) -> float:
        return self._turns.kept_from(key, priority, self._now(), source)

    def _now(self) -> float:
        return self._clock.monotonic() / 1e6

    def _commit(
        self,
        throttle: Throttle,
        pending: PendingWrites,
        capacities: Sequence[Capacity],
        waiters: Waiters | None,
        wait: float,
    ) -> _Decided:
        flows = {ended.claims[0].flow for ended in pending.ended} | pending.woken
        flows |= {flow for flow, _ in pending.refunds} | {each.flow for each in capacities}
        decided = _Decided(wait)
        try:
            with self._queue.write(flows, durable=False, budget=throttle.name) as transaction:
                decided.began = self._now()
                decided.news += self._record(transaction, pending)
                self._admit(transaction, throttle, capacities, waiters, decided)
        except BaseException:
            for _, permit in decided.granted:
                if self._queue.lends:  # it was undone with the rest, so there is nothing to refund
                    permit.release(returned=False, wait=False)
                else:
                    permit.cancel()
            raise
        for level, text, fields in decided.news:
            log.log(level, text, extra=fields)
        return decided

    def _record(self, transaction: Transaction, pending: PendingWrites) -> list[News]:
        news = record(transaction, pending.ended)
        for flow, key in pending.refunds:
            transaction.defer(flow, {key: 0})
        for flow in pending.woken:
            transaction.wake(flow)
        return news

    def _admit(
        self,
        transaction: Transaction,
        throttle: Throttle,
        capacities: Sequence[Capacity],
        waiters: Waiters | None,
        decided: _Decided,
    ) -> None:
        """Ask for a permit for each head, claim those that get one, and put off the other lines."""
        per_line = self._turns.per_line
        dues = [transaction.heads(c.flow, c.requests, per_line, c.cut) for c in capacities]
        decided.wait = min([decided.wait, *(d.next_in for d in dues if d.next_in is not None)])
        callers = None if waiters is None else _ahead(throttle, waiters, dues)
        now = self._now()
        offered = offer(self._turns, list(zip(capacities, dues, strict=True)), now, callers)
        if not (offered.heads or offered.delays):
            return
        if hopeless := _hopeless(throttle, offered.heads):
            decided.news += _bury(transaction, hopeless)
            decided.wait = 0.0
            return
        answers = throttle.take([(h.key, h.cost, offered.sources[h.flow]) for h in offered.heads])
        pairs = zip(offered.heads, answers, strict=True)
        decided.granted = [(head, permit) for head, permit in pairs if isinstance(permit, Permit)]
        decided.answered_at = self._now()
        delays, again_in, self._turns = plan(self._turns, offered, answers, now)
        decided.claims = transaction.claim(heads := [head for head, _ in decided.granted])
        lost = {head.key for head, claims in zip(heads, decided.claims, strict=True) if not claims}
        if lost:
            self._turns, again_in = self._turns.woken(), _AFTER_A_LOST_CLAIM
        since = decided.answered_at - decided.began  # the queue counts from when the write began
        for flow, keys in delays.items():
            transaction.defer(flow, {key: s + since for key, s in keys.items() if key not in lost})
        decided.wait = min(decided.wait, again_in + since)

    def _deliveries(self, decided: _Decided) -> list[Delivery]:
        """A permit that did not get its message is given back."""
        deliveries = []
        for (head, permit), claims in zip(decided.granted, decided.claims, strict=True):
            if claims:
                deliveries.append(
                    Delivery(self._queue, self._clock, head, claims, permit, decided.answered_at)
                )
            else:
                permit.cancel()
        return deliveries


def _bury(transaction: Transaction, hopeless: Sequence[tuple[Head, str]]) -> list[News]:
    news: list[News] = []
    for head, reason in hopeless:
        transaction.reopen(claims := transaction.claim([head])[0])
        transaction.end(*(ClaimEnd(doomed, "dead", reason=reason) for doomed in claims))
        news += [(logging.WARNING, reason, {"flow": head.flow, "id": each.id}) for each in claims]
    return news


def _hopeless(throttle: Throttle, heads: Sequence[Head]) -> list[tuple[Head, str]]:
    """The heads whose cost the limit can no longer admit."""
    found = []
    for head in heads:
        try:
            throttle.check_cost(head.cost, head.key)
        except ValueError as error:
            found.append((head, f"The limit has changed: {error}"))
    return found


def _ahead(throttle: Throttle, waiters: Waiters, dues: Sequence[Due]) -> Waiting:
    """A caller that a quota holds back would leave unused the permit that was kept for it.

    One whose own key has room is waiting for the overall limit, as every key does.
    """
    keys = {head.key for due in dues for head in due.heads}
    rivals = [each for each in waiters if each[0] in keys or (keys and throttle.overall)]
    rivals.sort(key=lambda each: -each[1])
    by_source = defaultdict[Source | None, list[str]](list)
    for key, _, source in rivals[:_CALLERS_LOOKED_AT]:
        by_source[source].append(key)
    statuses = {
        (key, source): status
        for source, some in by_source.items()
        for key, status in zip(some, throttle.statuses(some, source=source), strict=True)
    }
    ahead: dict[str, int] = {}
    for key, priority, source in rivals:
        if status := statuses.get((key, source)):
            if any(quota.retry_after > _LONGEST_KEPT for quota in status.quotas):
                continue
            own = any(one.retry_after and not one.overall for one in status.limits)
            if throttle.overall and not (status.paused or own):
                ahead.setdefault(EVERY_KEY, priority)
        ahead.setdefault(key, priority)
    return ahead
