"""How the flows stand at one moment: what waits, why, and until when."""

from __future__ import annotations

from collections import defaultdict
from functools import cache

from ... import Status
from ...sources import Source
from .. import flows
from ..budgets import Budgets
from ..config import Config
from ..eta import batch_size, eta, learned_eta
from ..queue import AttemptRecord, FlowState, Line, Load, Message, Queue
from . import reasons
from .reports import (
    AttemptReport,
    FlowReport,
    KeyReport,
    MessageReport,
    MessageSummary,
    RefusedReport,
    Waiting,
    learned,
    moment,
)

BUSIEST = 5
PACE_SECONDS = 10


class Forecast:
    def __init__(self, config: Config, queue: Queue, budgets: Budgets) -> None:
        self.now = queue.now()
        self.stored = queue.flows()
        self.flows = self.stored | {
            name: FlowState(flows.spec(flow))
            for name, flow in config.flows.items()
            if name not in self.stored
        }
        self._by_budget = defaultdict[str, list[FlowState]](list)
        for flow in (flow for flow in self.flows.values() if flow.state == "running"):
            self._by_budget[flow.spec.budget].append(flow)
        self._config = config
        self._queue = queue
        self._budgets = budgets
        # These are the limits that the relay applies: the file may be newer.
        budgets.overrides = {f.budget: self.flows[name].limits for name, f in config.flows.items()}
        self._busiest = cache(lambda name: queue.busiest(name, BUSIEST))
        self._status = cache(self._look)
        self._oldest = cache(lambda name: queue.messages(name, "queued", limit=1).messages)

    def flow(self, name: str) -> FlowReport:
        flow, table = self.flows[name], self._config.flows.get(name)
        held = self._queue.stopped(name, BUSIEST) if flow.stopped_keys else []
        lines = {line.key: line for line in (*self._lines(flow), *held)}
        keys = [self._key(flow, line) for line in lines.values()]
        etas = [key.eta for key in keys if key.eta]
        first = self._first(flow)
        scheduled = (
            self._queue.messages(name, "scheduled", limit=1).messages
            if flow.counts["scheduled"]
            else []
        )
        return FlowReport(
            name=name,
            state=flow.state,
            dispatched=flow.dispatched,
            budget=flow.spec.budget,
            limits=list(flow.limits),
            overall=[str(limit) for limit in table.overall] if table else [],
            overridden=flow.override is not None,
            counts=dict(flow.counts),
            bytes=flow.bytes,
            oldest_at=moment(first.arrived_at) if first else None,
            next_expiry=moment(first.expires_at) if first else None,
            eta=max(etas) if keys and len(etas) == len(keys) else None,
            waiting=keys[0].waiting if keys else reasons.damaged(flow) or self._while_probing(flow),
            held_keys=flow.stopped_keys,
            keys=keys,
            learned=[
                one
                for key in lines or self._last_key(flow)
                for one in learned(key, self._status(name, key))
            ],
            next_scheduled=moment(scheduled[0].not_before) if scheduled else None,
            urgent=flow.load.above(0).count,
            batch_size=table.batch.size if table and table.batch else None,
            to=list(table.to) if table else [],
            duplicates=flow.totals.get("duplicate", 0),
            callbacks=flow.callbacks,
            callback_error=flow.callback_error,
            refused=[
                RefusedReport(status=status, requests=requests, last_at=moment(at), detail=detail)
                for status, requests, at, detail in flow.refused
            ],
        )

    def message(self, message: Message) -> MessageReport:
        line = self._queue.line(message.flow, message.key) if message.state == "queued" else None
        waiting, leaves = self._prospects(message, line) if line else (None, None)
        if message.not_before:
            waiting, leaves = reasons.scheduled(message.not_before, self.now), message.not_before
        body = message.body
        return MessageReport(
            **dict(summary(message)),
            eta=moment(leaves),
            waiting=waiting,
            content_type=message.content_type,
            split_index=message.index,
            split_size=message.size,
            body=None if body is None else body.decode(errors="replace"),
            truncated=body is not None and len(body) < message.length,
            attempts=[_attempt(each) for each in message.attempts],
        )

    def _while_probing(self, flow: FlowState) -> Waiting | None:
        """The one message of a flow that is in trouble still waits while it is being tried."""
        if not (flow.trouble and flow.counts["sending"]):
            return None
        lines = self._busiest(flow.spec.name)
        return next(filter(None, (reasons.held(flow, line, self.now) for line in lines)), None)

    def _key(self, flow: FlowState, line: Line) -> KeyReport:
        waiting, clears = self._forecast(flow, line)
        return KeyReport(key=line.key, queued=line.load.count, eta=moment(clears), waiting=waiting)

    def _prospects(self, message: Message, line: Line) -> tuple[Waiting, float | None]:
        if message.behind:
            return reasons.behind(), None
        load = self._queue.ahead(message.id)
        ahead = load.count
        load.add(message.cost)
        waiting, leaves = self._forecast(
            self.flows[message.flow], line._replace(load=load), message.priority
        )
        if leaves is not None and message.attempts and (message.retry_at or 0) > leaves:
            leaves = message.retry_at or leaves
            waiting = reasons.retrying(message.attempts[-1], leaves, self.now)
        text = waiting.text
        if ahead:
            text += f" {ahead:,} {'is' if ahead == 1 else 'are'} ahead of it."
        if leaves is not None and leaves > message.expires_at:
            text += " At this rate it expires before it can leave."
        return waiting.model_copy(update={"text": text}), leaves

    def _forecast(
        self, flow: FlowState, line: Line, priority: int | None = None
    ) -> tuple[Waiting, float | None]:
        """Why the last message of the line waits, and when it leaves."""
        if stopped := reasons.stopped(flow, self.now) or reasons.held(flow, line, self.now):
            return stopped, None
        status = self._status(flow.spec.name, line.key)
        size = self._batch_size(flow, line, status)
        waiting = reasons.slowed(
            flow,
            line._replace(load=line.load.rebatched(size, 1)),
            status,
            lambda: self._last_attempt(flow, line),
            self.now,
        )
        if waiting.reason in ("limit", "quota", "turn") and (
            fault := reasons.failing(flow, line, self.now)
        ):
            return fault, None
        if status is None:
            return waiting, None
        seconds = self._by_limits(flow, line, status, size, priority)
        if waiting.reason == "turn":
            if (paced := self._by_pace(flow, line.load.count, size)) is None:
                return waiting, None
            seconds = max(seconds, paced)
        return waiting, max(self.now + seconds, line.due_at or 0)

    def _look(self, name: str, key: str) -> Status | None:
        if not (table := self._config.flows.get(name)) or table.to:
            return None
        source = self.flows[name].spec.source.split()
        throttle = self._budgets.throttle(self._config, table.budget)
        return throttle.status(key, source=Source(*source) if source else None)

    def _last_key(self, flow: FlowState) -> list[str]:
        if not flow.totals.get("released"):
            return []
        table = self._config.flows.get(flow.spec.name)
        if table and table.key is None:
            return [""]
        return [each.key for each in self._queue.messages(flow.spec.name, None, limit=1).messages]

    def _batch_size(self, flow: FlowState, line: Line, status: Status | None) -> int:
        table, first = self._config.flows.get(flow.spec.name), self._first(flow)
        if not (table and table.batch and status and first):
            return 1
        return batch_size(table.batch, status, line.load, first.length)

    def _by_limits(
        self, flow: FlowState, line: Line, status: Status, size: int, priority: int | None
    ) -> float:
        """The flows of one budget take turns, so each puts at most as many in the way."""
        if priority is None:
            priority = min(line.load.levels, default=0)
            priority = priority if line.load.above(0).count == line.load.count else min(priority, 0)
        own = line.load.rebatched(size, 1)
        contenders, budget, lines = own.copy(), Load(), 0
        for other in self._by_budget[flow.spec.budget]:
            its_size = size if other is flow else other.spec.batch_size
            budget.merge(other.load.down_to(priority).rebatched(its_size, 1))
            lines += other.lines
            for rival in self._lines(other) if other is not flow else ():
                if rival.key == line.key:
                    before = rival.load.above(priority).rebatched(its_size, 1)
                    level = rival.load.down_to(priority).rebatched(its_size, 1)
                    contenders.merge(level.some(min(before.count + own.count, level.count)))
        return max(each(status, contenders, budget, lines) for each in (eta, learned_eta))

    def _by_pace(self, flow: FlowState, place: int, size: int) -> float | None:
        """Where the destination is slower than the limit, the last seconds show how slow."""
        first = self._first(flow)
        span = min(PACE_SECONDS, int(self.now - first.arrived_at)) if first else 0
        if span < 2:
            return 0.0
        traffic = self._queue.traffic(flow.spec.name, span + 1)
        released = sum(each.released for each in traffic if each.second < int(self.now))
        return (
            min(place * flow.lines, flow.load.count) / size * span / released if released else None
        )

    def _last_attempt(self, flow: FlowState, line: Line) -> AttemptRecord | None:
        heads = self._queue.messages(flow.spec.name, "queued", limit=1, key=line.key).messages
        return heads[0].attempts[-1] if heads and heads[0].attempts else None

    def _lines(self, flow: FlowState) -> list[Line]:
        lines = self._busiest(flow.spec.name) if flow.counts["queued"] else []
        return [line for line in lines if line.load.count]

    def _first(self, flow: FlowState) -> Message | None:
        return next(iter(self._oldest(flow.spec.name)), None) if flow.counts["queued"] else None


def summary(message: Message) -> MessageSummary:
    return MessageSummary(
        id=message.id,
        flow=message.flow,
        state=message.state,
        key=message.key,
        arrived_at=moment(message.arrived_at),
        expires_at=moment(message.expires_at),
        finished_at=moment(message.finished_at),
        bytes=message.length,
        failures=message.failures,
        priority=message.priority,
        not_before=moment(message.not_before),
        reason=message.reason,
        last_attempt=_attempt(message.attempts[-1]) if message.attempts else None,
    )


def _attempt(attempt: AttemptRecord) -> AttemptReport:
    return AttemptReport(
        at=moment(attempt.started_at),
        seconds=round(attempt.ended_at - attempt.started_at, 6),
        verdict=attempt.verdict,
        status=attempt.status,
        reply=attempt.reply,
    )
