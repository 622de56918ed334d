"""margin="auto": how much of the default margin this process's calls turn out to need."""

from __future__ import annotations

from ..stores.contract import Rules, Terms
from ..windows import FOREVER, SECOND, Rule, rule_for

_NARROWER = 0.7
_STEPS = 10  # enough to take a second down to the least
_LEAST = 30_000
_LEAST_SHARE = 0.03
_WARIER = 4
_MOST_PATIENCE = 256
_SPREAD_SHARE = 8
_RECENT = 10  # periods
_FORGIVE_AFTER = 100  # steps


class AutoMargin:
    """It takes a step for each `patience` periods with no refusal. Races here are harmless."""

    def __init__(self) -> None:
        self.level = 0
        self._steps = 0
        self._patience = 1
        self._stepped: int | None = None
        self._first_return = FOREVER
        self._recent = self._before = FOREVER, 0  # the quickest call's time, and the slowest's
        self._recent_since = 0

    def narrowed(self, rules: Rules) -> Rules:
        return Rules(rules.limits, lambda limit: self._narrowed(rule_for(limit, None)))

    def returned(self, terms: Terms, began: int, now: int) -> int:
        """Take note of a call. Returns how much of its time every call takes."""
        period = max(min(rule.period for rule in terms.rules if rule.hold), SECOND)
        if now - self._recent_since >= _RECENT * period:
            self._before, self._recent, self._recent_since = self._recent, (FOREVER, 0), now
        self._recent = min(self._recent[0], now - began), max(self._recent[1], now - began)
        if self._stepped is None:
            self._stepped = self._first_return = now
        elif now - self._stepped >= self._patience * period:
            self._stepped, self._steps = now, self._steps + 1
            self.level = min(self._steps, _STEPS)
            if self._steps % _FORGIVE_AFTER == 0:
                self._patience = max(self._patience // _WARIER, 1)
        if began <= self._first_return:
            return 0  # the first calls may all have been slow alike, since they had to connect
        quickest = min(self._recent[0], self._before[0])
        # The more calls differ, the likelier it is that one could be quicker still.
        spread = max(self._recent[1], self._before[1]) - quickest
        return max(0, quickest - min(spread // _SPREAD_SHARE, _LEAST))

    def refused(self, now: int) -> None:
        if self.level:
            self._patience = min(self._patience * _WARIER, _MOST_PATIENCE)
        self.level, self._steps, self._stepped = 0, 0, now
        self._first_return = min(self._first_return, now)

    def _narrowed(self, rule: Rule) -> Rule:
        if not rule.hold:
            return rule
        least = min(round(rule.period * _LEAST_SHARE), _LEAST, rule.margin)
        return rule_for(rule.limit, max(round(rule.margin * _NARROWER**self.level), least))
