"""What a relay does in one commit: take messages in, claim them, and end claims."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from ...part import Part
from .. import life_cycle
from ..engines.base import Row
from ..records import callbacks
from ..records.codec import (
    SECOND,
    decode_cost,
    decode_notes,
    encode_notes,
    make_id,
    micros,
    storable,
)
from ..records.flows import FlowRow
from ..records.messages import MessageRow, find_messages
from ..records.unit_of_work import EXPIRED, PURGED, UnitOfWork
from ..retention import TROUBLE_LASTS
from ..values import Claim, ClaimEnd, Cut, Due, Head, State, Submission, Troubles
from .enqueue import Enqueuer
from .heads import Heads

ATTEMPTS_KEPT = 20
REPLY_BYTES = 4096
ATTEMPT_BYTES = 48  # charged for an attempt, on top of its reply
_ATTEMPT_COLUMNS = "seq, number, started, ended, verdict, status, reply"


class Transaction:
    """Act on what it returns only after the `with` block has ended."""

    def __init__(
        self, work: UnitOfWork, relay: str, led: Collection[str], budget: str | None = None
    ) -> None:
        self._work = work
        self._db = work.db
        self._relay = relay
        self._led = led if budget is None else {budget}.intersection(led)
        self._budget = budget
        self._sending: dict[tuple[int, int], MessageRow] = {}
        self.now = work.now / SECOND
        self.opened: list[Claim] = []
        self.ended: list[Claim] = []

    def enqueuer(self, submissions: Sequence[Submission]) -> Enqueuer:
        """Reads all that is needed to take or refuse each of these."""
        self._work.save_messages()
        return Enqueuer(self._work, self._relay, submissions)

    def heads(
        self, flow: str, limit: int, per_line: int | None = None, cut: Cut | None = None
    ) -> Due:
        """Up to `limit` that may go now: by priority, then one from each due line in turn.

        Within a line, due retries alternate with the rest, so neither starves. A line stays due
        until it is claimed or deferred. A paused or uninstalled flow has no heads.
        """
        row = self._work.flows[flow]
        if self._budget not in (None, row.budget):
            return Due([], None)
        return Heads(self._work, row, cut).due(limit, per_line)

    def claim(self, heads: Sequence[Head]) -> list[list[Claim]]:
        """Move each head's messages to `sending`, and its line to the back of the rotation.

        With no claims, it must not be sent, so give its permit back: it has expired, been purged
        or been claimed, or the flow is paused, uninstalled or no longer led by this queue.
        """
        messages = self._read((head.flow, seq) for head in heads for seq in head.seqs)
        taken = [
            self._take(head, [messages.pop(seq) for seq in head.seqs if seq in messages])
            for head in heads
        ]
        self._work.save_messages()
        sql = "SELECT seq, context, part_index, part_size, body FROM queue_parts WHERE seq = ANY(?)"
        seqs = [message.seq for members in taken for message in members]
        parts = {row[0]: row for row in self._db.run(sql, seqs)} if seqs else {}
        contexts = {text: json.loads(text) for text in {row[1] for row in parts.values()}}

        def claim(flow: str, it: MessageRow) -> Claim:
            _, context, index, size, body = parts[it.seq]
            content_type, headers, query = contexts[context]
            part = Part(
                body, content_type, headers, query, index, size, it.key, decode_cost(it.cost)
            )
            id, notes = make_id(it.seq, it.token), decode_notes(it.notes)
            known = self._work.flows[flow].tally.failures
            self.opened.append(
                Claim(id, flow, part, it.failures, self.now, it.seq, it.claims + 1, notes, known)
            )
            return self.opened[-1]

        return [
            [claim(h.flow, m) for m in members] for h, members in zip(heads, taken, strict=True)
        ]

    def reopen(self, claims: Sequence[Claim]) -> None:
        """Read what it takes to `end` these. They are over, whether or not that is called."""
        self.ended += claims
        found = self._read((claim.flow, claim.seq) for claim in claims).values()
        self._sending = {(m.seq, m.claims): m for m in found if m.state == "sending"}

    def is_open(self, claim: Claim) -> bool:
        """False if it was taken back, or ended by a commit that seemed to fail."""
        return (claim.seq, claim.number) in self._sending

    def end(self, end: ClaimEnd) -> None:
        """One that is not open is ignored, so repeating after a fault is safe."""
        if not (message := self._sending.pop((end.claim.seq, end.claim.number), None)):
            return
        flow, now = self._work.flows[end.claim.flow], self._work.now
        state: State
        reason, due, grown = None, 0, 0
        if end.outcome == "delivered" or end.outcome == "dead":
            state, reason = end.outcome, end.reason and storable(end.reason)
        elif message.place < flow.tally.purged:
            state, reason = "cancelled", PURGED
        elif end.outcome == "retry" and not flow.settings.ordered:
            state, due = "queued", max(now + micros(end.delay), 1)
        else:
            state, line = "queued", flow.lines[message.key]
            line.blocked_until = max(line.blocked_until, now + micros(end.delay))
            line.fresh_next = 1
        columns: dict[str, Any] = {"failures": 1} if end.failed else {}
        if end.notes is not None:
            columns["notes"] = encode_notes(end.notes)
        if end.batch is not None:
            columns["batch"] = end.batch
        if end.verdict is not None:
            columns["attempts"], grown = 1, self._note_attempt(flow, message, end)
        self._work.move(flow, message, state, reason, due=due, grown=grown, end=end, **columns)

    def troubles(self, claim: Claim) -> Troubles:
        flow = self._work.flows[claim.flow]
        line, tally = flow.lines[claim.part.key], flow.tally
        queued = flow.load.count, line.load.count
        return Troubles(flow.trouble, line.trouble, tally.failures, tally.stopped_keys, *queued)

    def set_troubles(self, claim: Claim, troubles: Troubles) -> None:
        flow, key, now = self._work.flows[claim.flow], troubles.key, self._work.now
        line = flow.lines[claim.part.key]
        if key and key.stopped:
            line.blocked_until = micros(key.probe_at)
        elif key or line.stopped:
            line.blocked_until = now if line.stopped else max(line.blocked_until, now)
        flow.trouble, flow.tally.failures = troubles.flow, troubles.failures
        flow.set_trouble(line.key, key)
        flow.sweep_by(now + TROUBLE_LASTS)

    def defer(self, flow: str, delays: Mapping[str, float]) -> None:
        """Offer no head of these keys for so many seconds."""
        row = self._work.flows[flow]
        row.read_lines(self._db, delays)
        for key, delay in delays.items():
            row.touch(key).limit_until = self._work.now + micros(delay)

    def wake(self, flow: str) -> None:
        """Undo every `defer`, as when the limit has changed. The delays of claims' ends stand.

        `sync`, `install` and `set_limits` do so too, for lines deferred before their commit.
        """
        self._work.wake(self._work.flows[flow])

    def probe_now(self, flow: str) -> None:
        """For the flow, and each of its keys, that the breaker has stopped."""
        life_cycle.probe_now(self._work, self._work.flows[flow])

    def callbacks_remain(self, numbers: Sequence[int]) -> bool:
        """False if another relay has passed one of them on."""
        return callbacks.all_stored(self._db, numbers)

    def end_callbacks(self, flow: str, numbers: Sequence[int]) -> None:
        callbacks.erase(self._db, self._work.flows[flow], numbers)

    def put_off_callbacks(
        self, flow: str, numbers: Sequence[int], seconds: float, error: str
    ) -> None:
        until = self._work.now + micros(seconds)
        callbacks.put_off(self._db, self._work.flows[flow], numbers, until, storable(error))

    def _read(self, wanted: Iterable[tuple[str, int]]) -> dict[int, MessageRow]:
        """These messages, each named by its flow and `seq`, and their lines."""
        if not (flow_of := {seq: flow for flow, seq in wanted}):
            return {}
        self._work.save_messages()
        found = find_messages(self._db, "seq = ANY(?)", list(flow_of))
        for name in set(flow_of.values()):
            keys = (message.key for message in found if flow_of[message.seq] == name)
            self._work.flows[name].read_lines(self._db, keys)
        return {message.seq: message for message in found}

    def _take(self, head: Head, messages: Sequence[MessageRow]) -> list[MessageRow]:
        work, flow = self._work, self._work.flows[head.flow]
        if not messages or flow.holder != self._relay:
            return []
        line, taken = flow.lines[head.key], list[MessageRow]()
        may_go = flow.running and flow.budget in self._led and line.blocked_until <= work.now
        may_go &= not (flow.settings.ordered and line.sending)
        for message in (message for message in messages if message.state == "queued"):
            if message.place < flow.tally.purged:
                work.move(flow, message, "cancelled", PURGED)
            elif message.until <= work.now:
                work.move(flow, message, "expired", EXPIRED)
            elif may_go and message.due <= work.now:
                taken.append(message)
        if taken:
            flow.touched.pop(line.key, None)  # lines rejoin the rotation in the order touched
            line.due_at, line.fresh_next = None, int(taken[0].due > 0)
            flow.released += 1
            # Not its first message alone, which may be replayed and lead another.
            batch = hash((taken[0].seq, taken[0].claims)) if head.batch else None
            for message in taken:
                work.move(flow, message, "sending", claims=1, batch=batch)
        return taken

    def _note_attempt(self, flow: FlowRow, message: MessageRow, end: ClaimEnd) -> int:
        """Returns by how many bytes the message has grown."""
        number, started = message.attempts + 1, micros(end.claim.claimed_at)
        reply = end.reply.encode(errors="replace")[:REPLY_BYTES]
        attempt: Row = message.seq, number, started, self._work.now, end.verdict, end.status, reply
        self._work.new_rows("queue_attempts", _ATTEMPT_COLUMNS).append(attempt)
        if not (end.member and end.member[0]):  # a batch is one request
            flow.count(f"attempt:{end.verdict}")
            flow.delivered += end.verdict == "delivered"
            flow.failed += end.verdict != "delivered"
        grown = ATTEMPT_BYTES + len(reply)
        if number > ATTEMPTS_KEPT:
            sql = "DELETE FROM queue_attempts WHERE seq = ? AND number = ? RETURNING length(reply)"
            for (length,) in self._db.run(sql, message.seq, number - ATTEMPTS_KEPT):
                grown -= ATTEMPT_BYTES + length
        return grown
