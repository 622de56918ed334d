"""A flow's traffic in each second. The latest second is in its row, and the rest in a ring."""

from __future__ import annotations

from operator import add

from ..engines.base import Db
from ..values import Traffic
from .codec import SECOND, TRAFFIC_SECONDS
from .flows import FlowRow

_SAVE = (
    "INSERT INTO queue_traffic AS t VALUES (?, ?, ?, ?, ?, ?, ?, ?)"
    " ON CONFLICT (flow, slot) DO UPDATE SET second = excluded.second, "
) + ", ".join(
    f"{name} = excluded.{name} + CASE WHEN t.second = excluded.second THEN t.{name} ELSE 0 END"
    for name in Traffic._fields[1:]
)


def note(db: Db, flow: FlowRow, now: int) -> None:
    """Add what has passed in this write."""
    counts = [flow.arrived, flow.released, flow.delivered, flow.failed, flow.refused]
    if not any(counts):
        return
    flow.count("arrived", flow.arrived)
    flow.count("released", flow.released)
    second, latest = now // SECOND, flow.tally.traffic
    if latest and latest[0] == second:
        counts = [*map(add, counts, latest[1:])]
    elif latest:
        db.run(_SAVE, flow.id, latest[0] % TRAFFIC_SECONDS, *latest)
    flow.tally.traffic = [second, *counts]


def lately(db: Db, flow: FlowRow, now: int, seconds: int) -> list[Traffic]:
    span = range(now // SECOND - min(seconds, TRAFFIC_SECONDS) + 1, now // SECOND + 1)
    columns = ", ".join(Traffic._fields)
    sql = f"SELECT {columns} FROM queue_traffic WHERE flow = ? AND slot >= ? AND slot < ?"
    first = span.start % TRAFFIC_SECONDS
    laps = [(flow.id, start, start + len(span)) for start in (first, first - TRAFFIC_SECONDS)]
    busy = {row[0]: Traffic(*row) for rows in db.each(sql, laps) for row in rows}
    if flow.tally.traffic:
        second, *counts = flow.tally.traffic
        before = busy.get(second) or Traffic(second, 0, 0)  # if the clock was set back
        busy[second] = Traffic(second, *map(add, counts, before[1:]))
    return [busy.get(second) or Traffic(second, 0, 0) for second in span]
