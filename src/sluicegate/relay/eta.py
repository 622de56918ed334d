"""When a queued message is expected to leave, if only limits and quotas hold it back."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from .. import LimitStatus, QuotaStatus, Status
from ..limit import Limit
from .config import Batch
from .queue import Load


def eta(status: Status, line: Load, budget: Load | None = None, lines: int = 1) -> float:
    """Seconds until the last message of `line` leaves, given the `status` of its key.

    `budget` is all that waits on the `overall` limits, in `lines` lines that take turns.
    """
    seconds = 0.0
    for limits, load, place in _contests(status, line, budget or line, lines):
        if status.paused:
            seconds = max(seconds, status.paused + _unhindered(limits, load, place))
        for state in limits:
            for start, rest in _openings(state, load, place):
                paced = _unhindered(limits, load, rest) if len(limits) > 1 else 0.0
                seconds = max(seconds, start + paced)
    return seconds


def learned_eta(status: Status, line: Load, budget: Load | None = None, lines: int = 1) -> float:
    """The same, by what replies have taught: the quotas, and the rate of "auto".

    The next reply can change it greatly, so nothing is refused on its account.
    """
    seconds = max((_under_quota(quota, line) for quota in status.quotas), default=0.0)
    for limits, load, place in _contests(status, line, budget or line, lines):
        for state in limits:
            if state.rate:
                before = load.units * (place - 1) / max(load.count, 1)
                seconds = max(seconds, max(status.paused, state.retry_after) + before / state.rate)
    return seconds


def has_learned(status: Status) -> bool:
    return bool(status.quotas) or any(state.rate for state in status.limits)


def best_eta(status: Status, line: Load, budget: Load, lines: int) -> float:
    """`eta`, had nothing been spent and at the luckiest moment of each window."""
    return max(_unhindered(*contest) for contest in _contests(status, line, budget, lines))


def batch_size(batch: Batch, status: Status, load: Load, length: float) -> int:
    """How many messages of this average cost and length a batch can hold."""
    fits = [
        _fit(s.limit.capacity, s.limit, load)
        for s in status.limits
        if load.measures.get(s.limit.measure or "") or s.limit.measure == "messages"
    ]
    return max(min(batch.size, int(batch.max_bytes // (length + 1)), *fits), 1)


def _under_quota(quota: QuotaStatus, line: Load) -> float:
    cost = line.measures.get(quota.measure, line.count if quota.measure == "requests" else 0)
    if (over := cost - quota.remaining) <= 0:
        return quota.retry_after
    if not quota.limit:
        return quota.reset_after
    if not quota.steady:
        return quota.reset_after + (over - 1) // quota.limit * quota.window
    missing = quota.limit - quota.remaining
    return over * (quota.reset_after / missing if missing > 0 else quota.window / quota.limit)


def _contests(
    status: Status, line: Load, budget: Load, lines: int
) -> Iterator[tuple[Sequence[LimitStatus], Load, int]]:
    """Limits, the load that waits on them, and the message's place in that load."""
    limits = [state for state in status.limits if not state.limit.at_once]
    yield [state for state in limits if not state.overall], line, line.count
    if overall := [state for state in limits if state.overall]:
        yield overall, budget, min(budget.count, line.count * max(lines, 1))


def _openings(state: LimitStatus, load: Load, place: int) -> Sequence[tuple[float, int]]:
    """Times before which this limit keeps the message in, each with its place from then on."""
    limit = state.limit
    room = _fit(state.remaining, limit, load)
    if place <= room:
        return ()
    period = limit.period.total_seconds()
    if limit.window == "bucket":
        return [(state.reset_after + _overdraft(limit, load, place), 1)]
    batch = max(_fit(limit.max_requests, limit, load), 1)
    if limit.window != "sliding":
        windows, before = divmod(place - room - 1, batch)
        return [(state.reset_after + windows * period, before + 1)]

    # Each slot comes round once a period. Those now spent are taken to be evenly spread.
    rounds, slot = divmod(place - 1, batch)
    if slot < room:
        return [(rounds * period, slot + 1)]
    free = state.reset_after
    if not state.remaining and slot < batch - 1:
        free = state.retry_after + (free - state.retry_after) * slot / (batch - 1)
    return [(rounds * period, slot + 1), (rounds * period + free, 1)]


def _unhindered(limits: Sequence[LimitStatus], load: Load, place: int) -> float:
    """The least time in which these limits, with nothing spent, let `place` messages out."""
    seconds = 0.0
    for state in limits:
        limit = state.limit
        if limit.window == "bucket":
            seconds = max(seconds, _overdraft(limit, load, place))
        else:
            periods = (place - 1) // max(_fit(limit.max_requests, limit, load), 1)
            if limit.window != "sliding":
                periods -= 1  # the first window may be about to end
            seconds = max(seconds, periods * limit.period.total_seconds())
    return seconds


def _fit(amount: int, limit: Limit, load: Load) -> int:
    """How many messages of the load's average cost fit in `amount`."""
    cost = load.cost(limit.measure)
    return max(amount, 0) * load.count // cost if cost else load.count


def _overdraft(limit: Limit, load: Load, place: int) -> float:
    """Seconds for a full bucket to earn what `place` messages cost beyond its burst."""
    cost = load.cost(limit.measure) * place / max(load.count, 1)
    return (cost - limit.capacity) * limit.period.total_seconds() / limit.max_requests
