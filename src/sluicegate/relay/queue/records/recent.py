"""What a relay has just written, kept so that its next write need not read it back.

Every change to a flow's lines or messages raises the `edition` in the flow's row. So while that row
is as this relay left it, so is the rest, whoever else uses the store.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from ...part import Part
from ..engines.base import Db
from .flows import FlowRow, Flows, flow_rows
from .messages import MessageRow

MOST_BYTES = 16 * 2**20
_FOR_ONE_FLOW = MOST_BYTES // 2  # of new messages
_MOST_LINES = 2000  # of one flow
_FLOW_BYTES, _ROW_BYTES = 4096, 512  # about what each takes in memory


class AtHand:
    """Some of a flow's messages as they are stored, by `seq`, and the parts of some of those."""

    def __init__(self) -> None:
        self.rows: dict[int, MessageRow] = {}
        self.parts: dict[int, Part] = {}
        self._part_bytes = 0

    @property
    def bytes(self) -> int:
        return self._part_bytes + _ROW_BYTES * (len(self.rows) + len(self.parts))

    def add_new(self, messages: Iterable[MessageRow], parts: Iterable[Part]) -> None:
        """When there is no more room the oldest stay, since they are the next to go."""
        room = _FOR_ONE_FLOW - self.bytes
        for message, part in zip(messages, parts, strict=True):
            if (room := room - message.bytes - 2 * _ROW_BYTES) < 0:
                return
            self.rows[message.seq], self.parts[message.seq] = message, part
            self._part_bytes += message.bytes

    def forget(self, messages: Iterable[MessageRow]) -> None:
        for message in messages:
            if self.rows.pop(message.seq, None) and self.parts.pop(message.seq, None):
                self._part_bytes -= message.bytes


class Recent:
    """The flows that were written last. Use it only while it is the turn to write."""

    def __init__(self) -> None:
        self._kept: dict[str, tuple[FlowRow, AtHand, int]] = {}  # the latest at the end
        self._bytes = 0

    def lock(self, db: Db, names: Iterable[str]) -> tuple[Flows, dict[str, AtHand]]:
        """They are taken out, so that nothing is kept of a write that fails."""
        flows, at_hand = Flows(), {}
        for row in flow_rows(db, names, lock=True):
            kept = self._take(name := row[1])
            if not kept or kept[0].stored != row:
                kept = FlowRow(row), AtHand()
            flows[name], at_hand[name] = kept
        return flows, at_hand

    def keep(self, flows: Flows, at_hand: Mapping[str, AtHand]) -> None:
        """Call it once their write has been committed."""
        for name, flow in flows.items():
            flow.committed()
            if len(flow.lines) > _MOST_LINES:
                flow.lines.clear()
            size = _FLOW_BYTES + _ROW_BYTES * len(flow.lines) + at_hand[name].bytes
            self._kept[name] = flow, at_hand[name], size
            self._bytes += size
        while self._bytes > MOST_BYTES:
            self._take(next(iter(self._kept)))

    def forget_changed(self, db: Db) -> None:
        """A flow may not be written here again for long, and its parts may have been erased."""
        names = [name for name, (_, at_hand, _) in self._kept.items() if at_hand.parts]
        for row in flow_rows(db, names, lock=False) if names else ():
            if self._kept[row[1]][0].stored != row:
                self._take(row[1])

    def _take(self, name: str) -> tuple[FlowRow, AtHand] | None:
        if not (kept := self._kept.pop(name, None)):
            return None
        self._bytes -= kept[2]
        return kept[:2]
