"""The throttle of each budget, opened once and kept in step with the limits in force."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from contextlib import closing
from typing import NamedTuple

from .. import Limit, Throttle
from ..clock import Clock
from ..stores import open_store
from ..stores.sql.carry import SqlStore
from .config import Config
from .queue import FlowState, Queue

Overrides = Mapping[str, Sequence[str]]
"""By budget, the limits that stand in place of the flow file's."""


class _Terms(NamedTuple):
    limits: Sequence[Limit]
    overall: Sequence[Limit]
    keys: Mapping[str, Sequence[Limit]]


def overrides(states: Mapping[str, FlowState]) -> Overrides:
    """The limits that were set by command."""
    return {s.spec.budget: s.override for s in states.values() if s.override and not s.dropped}


class Budgets:
    """Safe from any thread. Only `carry`, and the first use of a throttle, touch the store."""

    def __init__(self, clock: Clock | None = None) -> None:
        self.overrides: Overrides = {}
        self._clock = clock
        self._lock = threading.Lock()
        self._throttles: dict[tuple[object, ...], tuple[Throttle, _Terms]] = {}

    def throttle(
        self, config: Config, budget: str, *, waiters: bool = False, margin: float | None = None
    ) -> Throttle:
        """Callers who wait in line get a throttle apart, so that they hold up no flow."""
        table, override = config.tables[budget], self.overrides.get(budget)
        limits = [*map(Limit.parse, override)] if override else table.limit
        terms = _Terms(limits, table.overall, table.keys)
        stated = table.margin if margin is None else margin
        name = budget, stated, table.follow_quota, waiters
        if name not in self._throttles:
            store = config.store.get_secret_value()
            opened = Throttle(
                *limits,
                margin=stated,
                follow_quota=table.follow_quota,
                store=store,
                name=budget,
                clock=self._clock,
            )
            self._throttles.setdefault(name, (opened, _Terms(limits, (), {})))
        with self._lock:
            throttle, before = self._throttles[name]
            if terms != before:
                throttle.set_limits(*limits, overall=terms.overall)
                for key in {*before.keys, *terms.keys}:
                    throttle.set_limits(*terms.keys.get(key, ()), key=key)
                self._throttles[name] = throttle, terms
        return throttle

    def carry(self, config: Config, queue: Queue, moved: FlowState) -> None:
        """Count in a flow's budget what its earlier ones have spent. Then it may release again."""
        url, budget = config.store.get_secret_value(), moved.spec.budget
        with closing(open_store(url, budget, self._clock or Clock())) as store:
            assert isinstance(store, SqlStore)
            for source in moved.moved_from:
                store.carry_from(source)
        queue.carried(moved)

    def close(self) -> None:
        for throttle, _ in list(self._throttles.values()):
            throttle.close()
