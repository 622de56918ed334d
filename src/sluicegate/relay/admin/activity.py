"""Gathers a flow's traffic into the steps of a chart."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ...limit import AUTO, Limit
from ..queue import Traffic
from .reports import ActivityReport, moment

LONGEST_SPAN = 3600
STEPS = 60


def activity(
    traffic: Sequence[Traffic],
    now: float,
    span: int,
    limits: Sequence[Limit],
    overall: Sequence[Limit],
    keyed: bool,
) -> ActivityReport:
    candidates = (overall or limits) if keyed else (*limits, *overall)
    counted = [limit for limit in candidates if not limit.measure and limit.window != AUTO]
    step = _step(span, counted)
    steps = span // step
    start = (int(now) // step - steps + 1) * step
    arrived, released = [0] * steps, [0] * steps
    for second in traffic:
        if 0 <= (index := (second.second - start) // step) < steps:
            arrived[index] += second.arrived
            released[index] += second.released
    return ActivityReport(
        start=moment(start),
        step=step,
        arrived=arrived,
        released=released,
        limit=min((_allowance(limit, step) for limit in counted), default=None),
        per_key=keyed and not overall,
    )


def _step(span: int, limits: Sequence[Limit]) -> int:
    """Whole periods where they fit, so that a flow at its limit draws level bars."""
    period = min((limit.period.total_seconds() for limit in limits), default=1.0)
    unit = math.ceil(period) if period <= span / 5 else 1
    return math.ceil(span / STEPS / unit) * unit


def _allowance(limit: Limit, step: int) -> int:
    periods = step / limit.period.total_seconds()
    if limit.window == "bucket":
        return math.ceil(limit.max_requests * periods)
    return limit.max_requests * math.ceil(periods)
