"""The windows that count up to an end, and then start again."""

from __future__ import annotations

from datetime import UTC, datetime, time, timedelta, tzinfo

from ..limit import CALENDAR_UNITS, Limit
from .rule import LONG_AGO, SECOND, Rule, State


class _Counter(Rule):
    """State: [end of the current window, used in it]. A charge's mark is that end."""

    def blank(self) -> State:
        return [LONG_AGO, 0]

    def used(self, state: State, now: int) -> int:
        return state[1]

    def delay(self, state: State, now: int, cost: int) -> int:
        return 0 if state[1] + cost <= self.count else state[0] - now

    def fits(self, state: State, now: int, origin: int, cost: int) -> bool:
        self.roll(state, now, origin)
        return state[1] + cost <= self.count

    def admit(self, state: State, now: int, origin: int, cost: int, hold: bool) -> int | None:
        self.roll(state, now, origin)
        if (used := state[1] + cost) > self.count:
            return None
        state[1] = used
        return state[0]

    def spend(self, state: State, now: int, cost: int, hold: bool) -> int:
        state[1] += cost
        return state[0]

    def refund(self, state: State, now: int, amount: int, mark: int, spent_at: int) -> None:
        if mark == state[0]:
            state[1] = max(0, state[1] - amount)

    def expires(self, state: State) -> int:
        return state[0]


class Fixed(_Counter):
    """Back-to-back windows from the origin."""

    def roll(self, state: State, now: int, origin: int) -> None:
        start = now - (now - origin) % self.period
        end = start + self.period
        if state[0] <= start:
            state[1] = 0
        # A window from another origin hands on its count, and so does one from before a step back.
        state[0] = end if state[0] <= end else min(state[0], end + self.period)


class FirstCall(_Counter):
    """A window opens at the origin, then at the first call strictly more than a period later."""

    def roll(self, state: State, now: int, origin: int) -> None:
        length = self.period + 1
        if origin + length <= state[0] and 0 < state[0] - now <= length:
            return
        origin = min(origin, now)
        if state[0] <= origin:
            state[1] = 0
        state[0] = min(max(state[0], origin + length), now + length)
        if state[0] <= now:
            state[:] = now + length, 0


class Calendar(_Counter):
    """State: [end, used, used in the next window too]. `now` is wall-clock time."""

    def __init__(self, limit: Limit, margin: int | None) -> None:
        super().__init__(limit, margin)
        self._window = 0, 0
        self.zone: tzinfo = UTC
        if limit.tz and limit.tz != "UTC":
            from zoneinfo import ZoneInfo

            self.zone = ZoneInfo(limit.tz)

    def blank(self) -> State:
        return [LONG_AGO, 0, 0]

    def roll(self, state: State, now: int, origin: int) -> None:
        start, end = self.bounds(now)
        if state[0] <= start:
            state[1:] = state[2] if state[0] == start else 0, 0
        state[0] = end if state[0] <= end else min(state[0], self.bounds(end)[1])

    def fits(self, state: State, now: int, origin: int, cost: int) -> bool:
        start, end = self._window
        if not start <= now < end == state[0]:
            self.roll(state, now, origin)
        return state[1] + cost <= self.count >= state[2] + cost

    admit = Rule.admit

    def delay(self, state: State, now: int, cost: int) -> int:
        if state[2] + cost > self.count:
            return self.bounds(state[0])[1] - now
        return super().delay(state, now, cost)

    def spend(self, state: State, now: int, cost: int, hold: bool) -> int:
        state[1] += cost
        if hold and now + self.margin >= state[0]:
            state[2] += cost
            return state[0] + 1  # a mark just inside the next window says "both"
        return state[0]

    def refund(self, state: State, now: int, amount: int, mark: int, spent_at: int) -> None:
        if mark == state[0] + 1:
            state[2] = max(0, state[2] - amount)
        if mark in (state[0], state[0] + 1, self.bounds(now)[0] + 1):
            state[1] = max(0, state[1] - amount)

    def expires(self, state: State) -> int:
        return self.bounds(state[0])[1] if state[2] else state[0]

    def bounds(self, now: int) -> tuple[int, int]:
        """The start and end of the window that `now` is in."""
        start, end = window = self._window
        if not start <= now < end:
            minute = now - now % (60 * SECOND)
            window = self._window = _calendar_window(minute, self.limit.period, self.zone)
        return window


def _calendar_window(now: int, period: timedelta, zone: tzinfo) -> tuple[int, int]:
    local = (datetime.fromtimestamp(0, UTC) + timedelta(microseconds=now)).astimezone(zone)
    unit = CALENDAR_UNITS[period]
    if unit in ("minute", "hour"):
        start = now - (local.minute * 60 * SECOND if unit == "hour" else 0)
        return start, start + period // timedelta(microseconds=1)
    first = local.date() - timedelta({"day": 0, "week": local.weekday()}.get(unit, local.day - 1))
    after = (first + period).replace(day=1) if unit == "month" else first + period
    start, end = (int(datetime.combine(day, time(), zone).timestamp()) for day in (first, after))
    return start * SECOND, end * SECOND
