"""The bucket: GCRA in whole numbers, with holds."""

from __future__ import annotations

from collections.abc import Iterator

from ..limit import Limit
from .rule import LONG_AGO, SECOND, Rule, State

EXACT_HOLDS = 32
_LEAST_MARGIN = SECOND // 20
_MILLISECOND = 1000
_HOLDS = 4  # where they start in a state
_CROWDED = _HOLDS + 3 * EXACT_HOLDS


class Bucket(Rule):
    """State: [last empty, since, spent, cleared], then (first, until, cost) for each hold.

    The bucket held `spent - cleared` at `since`, and has drained at the limit's rate from then,
    but never below the cost of its holds. Levels are multiplied by the period, so that nothing is
    ever rounded.

    A mark is what will have been cleared once the call has drained. That of a held call is
    negated, and its hold is the last one whose `first` mark is no higher. Holds lapse in order.
    """

    def __init__(self, limit: Limit, margin: int | None) -> None:
        super().__init__(limit, margin)
        self.slack = (self.capacity - 1) * self.period // self.count
        if margin is None:
            self.margin = min(self.margin, max(self.slack, _LEAST_MARGIN))
        self.hold = self.margin
        # nginx counts in whole milliseconds, so it can take 333.4 ms for 333.
        self._rounding = _MILLISECOND if self.period % (self.count * _MILLISECOND) else 0

    def blank(self) -> State:
        return [LONG_AGO, LONG_AGO, 0, 0]

    def roll(self, state: State, now: int, origin: int) -> None:
        if len(state) > _HOLDS:
            self._lapse(state, now)
        if len(state) == _HOLDS and self._level(state, now, state[2]) <= 0:
            state[:] = now, now, 0, 0

    def fits(self, state: State, now: int, origin: int, cost: int) -> bool:
        if len(state) > _HOLDS:
            self._lapse(state, now)
        level = (state[2] - state[3]) * self.period  # as `_level` does
        if now > state[1]:
            level -= (now - state[1]) * self.count
        if level <= 0 and len(state) == _HOLDS:
            state[0] = state[1] = now
            state[2] = state[3] = 0
            return cost <= self.capacity
        return level <= (self.capacity - cost) * self.period

    def admit(self, state: State, now: int, origin: int, cost: int, hold: bool) -> int | None:
        if len(state) > _HOLDS:
            return super().admit(state, now, origin, cost, hold)
        # As `fits` and `spend` do, with no call in flight.
        _, since, spent, cleared = state
        level = (spent - cleared) * self.period
        if now > since:
            level -= (now - since) * self.count
        if level <= 0:
            state[0] = state[1] = now
            state[2] = state[3] = spent = level = 0
        if level > (self.capacity - cost) * self.period:
            return None
        state[2] = spent = spent + cost
        if hold and self.hold:
            state += spent, now + self.hold, cost
            return -spent
        return spent

    def used(self, state: State, now: int) -> int:
        return -(-self._level(state, now, state[2]) // self.period)

    def delay(self, state: State, now: int, cost: int) -> int:
        level = self.capacity - cost
        return 0 if self.used(state, now) <= level else self._falls_to(state, level) - now

    def earliest(self, state: State, now: int, cost: int, delay: int) -> int:
        if not delay:
            return 0
        level = self.capacity - cost
        soonest = state[1] + self._time_for(state[2] - state[3] - level) - now
        if (excess := _held(state) - level) > 0:
            soonest = max(soonest, self._rounding + self._time_for(excess))
        return min(soonest, delay)

    def spend(self, state: State, now: int, cost: int, hold: bool) -> int:
        state[2] = spent = state[2] + cost
        if not (hold and self.hold):
            return spent if len(state) == _HOLDS else spent - _held(state)
        until, crowded = now + self.hold, len(state) >= _CROWDED
        if crowded:
            until += -until % max(1, self.hold // EXACT_HOLDS)
        if crowded and until <= state[-2]:
            state[-1] += cost
        else:
            state += spent, until if len(state) == _HOLDS else max(until, state[-2]), cost
        return -spent

    def finish(self, state: State, now: int, cost: int, mark: int, spent_at: int) -> int:
        if mark >= 0:
            return mark
        if len(state) == _HOLDS + 3:
            empty, since, spent, cleared, first, until, held = state
            if empty <= spent_at and first == -mark == spent and cost >= held and now < until:
                # As below, for the only call in flight.
                rest = spent - held - cleared
                if rest <= 0 or rest * self.period <= (now - since) * self.count:
                    if since < (drains := now + self._rounding):
                        state[1] = drains
                    state[3] = spent - held
                del state[_HOLDS:]
                return spent
        held = self._lapse(state, now)
        if not (index := _hold_of(state, mark, spent_at)):
            return -mark
        if state[2] - state[3] <= held:  # nothing else is draining
            state[1] = max(state[1], now + self._rounding)
        return state[2] - held + _take_off(state, index, cost)

    def refund(self, state: State, now: int, amount: int, mark: int, spent_at: int) -> None:
        if index := _hold_of(state, mark, spent_at):
            state[3] += _take_off(state, index, amount)
            return
        # What has drained made room that others may have used, so only the rest comes back.
        mark = abs(mark)
        undrained = (
            self._level(state, now, mark) if state[0] <= spent_at and mark <= state[2] else 0
        )
        if undrained >= amount * self.period:
            state[3] += amount
        elif undrained > 0:
            state[1], state[3] = max(state[1], now), mark

    def in_flight(self, state: State, after: int) -> int:
        return max((held for until, held in _floors(state) if until > after), default=0)

    def rewind(self, state: State, now: int, by: int) -> None:
        state[1] -= by
        for index in range(_HOLDS + 1, len(state), 3):
            state[index] -= by

    def resume(self, state: State, now: int) -> None:
        # Other windows forget an excess within a period. A bucket would take as long as it lasted.
        if self.used(state, now) > self.capacity:
            state[1], state[3] = now, state[2] - max(self.capacity, _held(state))

    def expires(self, state: State) -> int:
        return self._falls_to(state, 0)

    def _level(self, state: State, now: int, spent: int) -> int:
        drained = (now - state[1]) * self.count if now > state[1] else 0
        return (spent - state[3]) * self.period - drained

    def _time_for(self, amount: int) -> int:
        return -(-amount * self.period // self.count)

    def _falls_to(self, state: State, level: int) -> int:
        """When, if no held call returns."""
        latest = state[1] + self._time_for(state[2] - state[3] - level)
        for until, held in _floors(state) if len(state) > _HOLDS else ():
            if held > level:
                latest = max(latest, until + self._time_for(held - level))
        return latest

    def _lapse(self, state: State, now: int) -> int:
        """Undo the draining of what was held, and drop the holds that are over. The rest's cost."""
        held = _held(state)
        while held:
            until = state[_HOLDS + 1]
            if self._level(state, at := until if until < now else now, state[2] - held) <= 0:
                state[1], state[3] = at if at > state[1] else state[1], state[2] - held
            if until > now:
                break
            held -= state[_HOLDS + 2]
            del state[_HOLDS : _HOLDS + 3]
        return held


def _held(state: State) -> int:
    return sum(state[_HOLDS + 2 :: 3])


def _floors(state: State) -> Iterator[tuple[int, int]]:
    """When each hold lapses, and what is held until then."""
    held = 0
    for index in range(len(state) - 1, _HOLDS, -3):
        held += state[index]
        yield state[index - 1], held


def _hold_of(state: State, mark: int, spent_at: int) -> int:
    """The index of the cost of the call's hold, or 0 if it has none."""
    if state[0] <= spent_at and -mark <= state[2]:
        for index in range(len(state) - 1, _HOLDS, -3):
            if state[index - 2] <= -mark:
                return index
    return 0


def _take_off(state: State, index: int, amount: int) -> int:
    if amount < state[index]:
        state[index] -= amount
    else:
        amount = state[index]
        del state[index - 2 : index + 1]
    return amount
