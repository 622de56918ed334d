"""A dispatcher's work on the store: record what has happened, then admit what may go next.

All of this runs on the store's thread, so that one round costs the event loop one wait.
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
from ..queue import ClaimEnd, Due, Head, Queue
from .delivery import Delivery
from .outcomes import Ended, record
from .plan import EVERY_KEY, Capacity, Delays, Turns, Waiting, offer, plan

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


class Rounds:
    def __init__(self, queue: Queue, clock: Clock) -> None:
        self._queue = queue
        self._clock = clock
        self._turns = Turns()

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
        dues = self._record(throttle, pending, capacities) if pending or capacities else []
        now = self._now()
        wait = min([wait, *(due.next_in for due in dues if due.next_in is not None)])
        callers = None if waiters is None else _ahead(throttle, waiters, dues)
        offered = offer(self._turns, list(zip(capacities, dues, strict=True)), now, callers)
        if not (offered.heads or offered.delays):
            return [], wait
        if hopeless := _hopeless(throttle, offered.heads):
            self._bury(hopeless)
            return [], 0.0
        answers = throttle.take([(h.key, h.cost, offered.sources[h.flow]) for h in offered.heads])
        delays, again_in, self._turns = plan(self._turns, offered, answers, now)
        pairs = zip(offered.heads, answers, strict=True)
        granted = [(head, permit) for head, permit in pairs if isinstance(permit, Permit)]
        deliveries = self._claim(throttle, granted, delays)
        if len(deliveries) < len(granted):
            self._turns, again_in = self._turns.woken(), _AFTER_A_LOST_CLAIM
        return deliveries, min(wait - (self._now() - now), again_in)

    def kept_from(self, key: str, priority: int, source: Source | None) -> float:
        return self._turns.kept_from(key, priority, self._now(), source)

    def _now(self) -> float:
        return self._clock.monotonic() / 1e6

    def _record(
        self, throttle: Throttle, pending: PendingWrites, capacities: Sequence[Capacity]
    ) -> list[Due]:
        """Write what is pending, and read each flow's heads while the rows are at hand."""
        throttle._obey_all(pending.advice)
        pending.advice = []
        flows = {ended.claims[0].flow for ended in pending.ended} | pending.woken
        flows |= {flow for flow, _ in pending.refunds} | {each.flow for each in capacities}
        with self._queue.write(flows, durable=False, budget=throttle.name) as transaction:
            news = record(transaction, pending.ended)
            for flow, key in pending.refunds:
                transaction.defer(flow, {key: 0})
            for flow in pending.woken:
                transaction.wake(flow)
            per_line = self._turns.per_line
            dues = [transaction.heads(c.flow, c.requests, per_line, c.cut) for c in capacities]
        for level, text, fields in news:
            log.log(level, text, extra=fields)
        return dues

    def _bury(self, hopeless: Sequence[tuple[Head, str]]) -> None:
        with self._queue.write({head.flow for head, _ in hopeless}, durable=False) as transaction:
            for head, reason in hopeless:
                transaction.reopen(claims := transaction.claim([head])[0])
                for doomed in claims:
                    transaction.end(ClaimEnd(doomed, "dead", reason=reason))
                    log.warning(reason, extra={"flow": head.flow, "id": doomed.id})

    def _claim(
        self, throttle: Throttle, granted: list[tuple[Head, Permit]], delays: Delays
    ) -> list[Delivery]:
        """Claim the granted heads, and give back each permit that does not get its message."""
        flows = {head.flow for head, _ in granted} | set(delays)
        if not flows:
            return []
        answered_at = self._now()
        try:
            with self._queue.write(flows, durable=False, budget=throttle.name) as transaction:
                late = self._now() - answered_at  # the wait for the lock is part of each delay
                claims = list(zip(granted, transaction.claim([h for h, _ in granted]), strict=True))
                refunded = {head.key for (head, _), members in claims if not members}
                for flow, keys in delays.items():
                    kept = {key: s - late for key, s in keys.items() if key not in refunded}
                    transaction.defer(flow, kept)
        except BaseException:
            for _, permit in granted:
                permit.cancel()
            raise
        deliveries = []
        for (head, permit), members in claims:
            if members:
                deliveries.append(
                    Delivery(self._queue, self._clock, head, members, permit, answered_at)
                )
            else:
                permit.cancel()
        return deliveries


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
