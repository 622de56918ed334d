"""The limit "N at once" in a shared store: a list of leases, of which the first N are places.

A caller who has waited long joins the list before it has a place. Otherwise a busy process would
hand each place on to its own next call, and no other process would ever find one free.
"""

from __future__ import annotations

from ..windows import SECOND

Leases = dict[int, int]
"""By id and in order, when each lapses."""

TURN = SECOND
"""How long a caller who has no place yet keeps its turn without asking again."""


def live(leases: Leases | None, now: int) -> Leases:
    return {id: until for id, until in leases.items() if until > now} if leases else {}


def ahead(leases: Leases, id: int) -> int:
    return list(leases).index(id) if id in leases else len(leases)


def keep_turn(leases: Leases, id: int, now: int) -> None:
    # Most asks then change nothing, and need no write.
    if leases.get(id, now) <= now + TURN // 2:
        leases[id] = now + TURN


def renewed(leases: Leases, id: int, until: int) -> Leases:
    """One that had lapsed goes first, since its call is in flight whether there is room or not."""
    return {**leases, id: until} if id in leases else {id: until, **leases}
