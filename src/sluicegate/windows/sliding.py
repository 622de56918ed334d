"""The sliding window: a log of calls."""

from __future__ import annotations

from ..limit import Limit
from .rule import LONG_AGO, Rule, State

EXACT_STAMPS = 1024
_LONG_LOG = 2 * EXACT_STAMPS


class Sliding(Rule):
    """State: [total, stamp, cost, stamp, cost, ...], oldest first. A stamp counts for a period.

    No call and no loop comes between the parts of a change, so no interrupt can land there.
    """

    def __init__(self, limit: Limit, margin: int | None) -> None:
        super().__init__(limit, margin)
        self.hold = self.margin
        self.grid = max(1, self.period // EXACT_STAMPS)
        # The steps of the grid that the last admission and the last return were rounded in.
        self._cell = self._return_cell = 0, 0

    def blank(self) -> State:
        return [0]

    def roll(self, state: State, now: int, origin: int) -> None:
        total, index, gone = state[0], 1, now - self.period
        while total and state[index] <= gone:
            total -= state[index + 1]
            index += 2
        del state[1:index]
        state[0] = total

    def fits(self, state: State, now: int, origin: int, cost: int) -> bool:
        if state[0] and now - state[1] >= self.period:
            self.roll(state, now, origin)
        return state[0] + cost <= self.count

    def admit(self, state: State, now: int, origin: int, cost: int, hold: bool) -> int | None:
        if (total := state[0]) and now - state[1] >= self.period:
            self.roll(state, now, origin)
            total = state[0]
        if (total := total + cost) > self.count:
            return None
        # What `spend` does for nearly every call, which belongs at the end of the log.
        stamp = now + self.hold if hold else now
        if (last := len(state) - 1) >= _LONG_LOG:
            start, end = self._cell
            if not start < stamp <= end:
                return self.spend(state, now, cost, hold)
            stamp = end
        if last and stamp == state[last - 1]:
            state[last] += cost
        elif not last or stamp > state[last - 1]:
            state += stamp, cost
        else:
            return self.spend(state, now, cost, hold)
        state[0] = total
        return stamp

    def used(self, state: State, now: int) -> int:
        return state[0]

    def delay(self, state: State, now: int, cost: int) -> int:
        excess = state[0] + cost - self.count
        if excess <= 0:
            return 0
        index = 1
        while (excess := excess - state[index + 1]) > 0:
            index += 2
        return state[index] + self.period - now

    def earliest(self, state: State, now: int, cost: int, delay: int) -> int:
        return min(delay, self.period)

    def spend(self, state: State, now: int, cost: int, hold: bool) -> int:
        stamp = now + self.hold if hold else now
        if (index := len(state) - 2) >= _LONG_LOG - 1:
            start, end = self._cell
            if not start < stamp <= end:
                end = stamp + -stamp % self.grid
                self._cell = end - self.grid, end
            stamp = end
        while index > 0 and state[index] > stamp:
            index -= 2
        if index > 0 and state[index] == stamp:
            state[index + 1] += cost
        elif index + 2 == len(state):
            state[0] += cost
            state.extend((stamp, cost))
            return stamp
        else:
            state[index + 2 : index + 2] = state[:2]  # room for two, in a list or an array
            state[index + 2], state[index + 3] = stamp, cost
        state[0] += cost
        return stamp

    def refund(self, state: State, now: int, amount: int, mark: int, spent_at: int) -> None:
        index = len(state) - 2
        while index > 0 and state[index] > mark:
            index -= 2
        if index < 0 or state[index] != mark:
            return
        if amount < state[index + 1]:
            state[index + 1] -= amount
        else:
            amount = state[index + 1]
            del state[index : index + 2]
        state[0] -= amount

    def finish(self, state: State, now: int, cost: int, mark: int, spent_at: int) -> int:
        # Stamps never move later, not even by rounding.
        stamp, source = now, len(state) - 2
        if source >= _LONG_LOG - 1:
            start, stamp = self._return_cell
            if not start < now <= stamp:
                stamp = now + -now % self.grid
                self._return_cell = stamp - self.grid, stamp
        if stamp >= mark or not cost:
            return mark
        latest = source > _LONG_LOG and state[source] == mark and state[source + 1] == cost
        if latest and state[source - 2] == stamp:  # as below, for nearly every call of a long log
            state[source - 1] += cost
            del state[source:]
            return stamp
        size = source + 2
        while source > 0 and state[source] > mark:
            source -= 2
        if source < 0 or state[source] != mark:
            return mark
        if whole := cost >= state[source + 1]:
            cost, stamp = state[source + 1], stamp if size - 2 > _LONG_LOG else now
        target = source - 2
        while target > 0 and state[target] > stamp:
            target -= 2
        merges = target > 0 and state[target] == stamp
        if whole and target == source - 2 and not merges:
            state[source] = stamp
            return stamp
        if whole:
            del state[source : source + 2]
        else:
            state[source + 1] -= cost
        if merges:
            state[target + 1] += cost
        else:
            state[target + 2 : target + 2] = state[:2]
            state[target + 2], state[target + 3] = stamp, cost
        return stamp

    def shortens(self, mark: int, held_until: int, now: int) -> bool:
        rounded = mark != held_until and not mark % self.grid
        return (now + -now % self.grid if rounded else now) < mark

    def in_flight(self, state: State, after: int) -> int:
        return sum(state[index + 1] for index in range(1, len(state), 2) if state[index] > after)

    def rewind(self, state: State, now: int, by: int) -> None:
        late = 0
        while len(state) > 1 and state[-2] > now + self.hold:
            late += state[-1]
            del state[-2:]
        if late:
            state[0] -= late
            self.spend(state, now, late, True)

    def expires(self, state: State) -> int:
        return state[-2] + self.period if state[0] else LONG_AGO
