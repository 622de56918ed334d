"""A store's answer as a status, or as a refusal."""

from __future__ import annotations

from ..errors import Cause, Throttled
from ..limit import Limit
from ..results import LimitStatus, QuotaStatus, Status
from ..stores.contract import Answer, QuotaReading, Reading, Terms
from ..windows import SECOND

UNKNOWN_WAIT = SECOND // 100
"""What is said of a wait for calls in flight, since nobody knows when they will end."""


def status_of(terms: Terms, answer: Answer, waiting: int) -> Status:
    readings = iter(answer.readings)
    limits = tuple(
        _limit_status(limit, overall, _places(limit, taken) if limit.at_once else next(readings))
        for stated, overall, taken in zip(
            (terms.own, terms.overall), (False, True), answer.leases, strict=True
        )
        for limit in stated.limits
    )
    quotas = tuple(map(quota_status, answer.quotas))
    counted = [each for each in limits if not each.limit.measure or not each.remaining] or limits
    left = [each.remaining for each in counted]
    left += [each.remaining for each in quotas if each.measure == "requests" or not each.remaining]
    paused = pause_in(answer) / 1e6
    wait = max(paused, *(e.retry_after for e in limits), *(e.retry_after for e in quotas))
    return Status(0 if paused else min(left), wait, waiting, limits, paused, quotas)


def _limit_status(limit: Limit, overall: bool, reading: Reading) -> LimitStatus:
    left, delay, reset, _, gap = reading
    return LimitStatus(limit, overall, left, delay / 1e6, reset / 1e6, 1e9 / gap if gap else None)


def _places(limit: Limit, taken: int) -> Reading:
    delay = 0 if taken < limit.capacity else UNKNOWN_WAIT
    return Reading(max(0, limit.capacity - taken), delay, 0, delay)


def quota_status(quota: QuotaReading) -> QuotaStatus:
    seconds = quota.delay / 1e6, quota.reset / 1e6, quota.span / 1e6
    return QuotaStatus(
        quota.name, quota.measure, quota.limit or None, quota.remaining, *seconds, quota.steady
    )


def pause_in(answer: Answer) -> int:
    """A quota that the receiver calls spent is a pause, for the calls that it binds."""
    return max([answer.paused, *(quota.delay for quota in answer.quotas if quota.spent)])


def refusal_of(key: str, terms: Terms, answer: Answer) -> Throttled:
    """It has no `limit` for a pause or a quota, and no delay either if the limits have room."""
    delay = earliest = answer.paused
    limit, own = None, bool(answer.paused)
    for index, (rule, reading) in enumerate(zip(terms.rules, answer.readings, strict=True)):
        if reading.delay > delay:
            delay, limit = reading.delay, rule.limit
        earliest = max(earliest, reading.earliest)
        own |= index < len(terms.own) and reading.delay > 0
    cause: Cause = "limit" if limit else "pause"
    for quota in answer.quotas:
        if quota.delay > delay:
            delay, limit, cause = quota.delay, None, "quota"
        earliest = max(earliest, quota.earliest)
        own |= quota.delay > 0
    for stated, taken in zip((terms.own, terms.overall), answer.leases, strict=True):
        if stated.at_once and taken >= stated.at_once.capacity:
            if not delay:
                delay, earliest, limit, cause = UNKNOWN_WAIT, UNKNOWN_WAIT, stated.at_once, "place"
            own |= stated is terms.own
    overall = delay > 0 and not own
    return Throttled(delay / 1e6, key, limit, earliest / 1e6, overall, cause=cause)
