"""What the core keeps on a permit, and whose permit it is."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Hashable
from typing import Any
from weakref import ref

from ..sources import Source
from ..stores.contract import Lease, Terms, Ticket
from .arguments import Cost, Estimate

NEW, ASKING, TAKEN, HELD, ENDED = range(5)
"""The stages of a call. One that is TAKEN has been admitted, but not yet entered by its maker."""

Owner = Hashable
"""A task, or else a thread. None is nobody in particular."""


class Holder(ref[Any]):
    """A share in a place. It refers weakly to something that lives as long as its caller does.

    The first holder stands for the place itself, and lists those who came to share it. In a
    shared store the place has a `lease`, of the process `pid`, which is due a renewal at `renew_at`
    once it has been granted.
    """

    __slots__ = ("first", "key", "lease", "others", "over", "owner", "pid", "renew_at", "request")
    __eq__, __hash__ = object.__eq__, object.__hash__

    key: str
    owner: Owner
    request: bool
    over: bool
    first: Holder | None
    others: list[Holder]
    lease: Lease | None
    pid: int
    renew_at: float

    def sharers(self) -> list[Holder]:
        """All who hold its place now."""
        first = self.first or self
        return [each for each in (first, *first.others) if not each.over]


class Call:
    """`asked_at` is on the caller's own monotonic clock.

    An interrupt can skip the end of a call, and its traceback then keeps the permit alive. So the
    call's place lasts only while its `block` does, if `with` entered it, or else its `token`.
    """

    key: str
    cost: Cost
    wait: int | None
    priority: int
    stage: int
    terms: Terms
    ticket: Ticket | None
    asked_at: int
    source: Source | None
    owner: Owner
    holder: Holder | None
    block: Callable[[], object] | None
    token: object

    posted: Ticket | None = None  # its ticket, once that has gone to the store in the background
    turn = 0  # in its line, if it asked the store before it joined that
    time_waited = 0
    estimate: Estimate | None = None  # where `cost` comes from, if it is a guess
    asked_for: Owner = None  # who waits for it, if it will be handed to another to make
    request = False


class _Thread(threading.local):
    """A thread's number is used again after it ends, so an object stands for it."""

    def __init__(self) -> None:
        self.me = threading.get_ident(), object()


_thread = _Thread()
_modules = sys.modules


def current_task() -> Any:
    # Importing asyncio would double the time that importing Sluicegate takes.
    try:
        asyncio = _modules.get("asyncio")
        return asyncio and (loop := asyncio._get_running_loop()) and asyncio.current_task(loop)
    except AttributeError:
        return None  # another thread is still importing it


def running_loop() -> Any:
    asyncio = sys.modules.get("asyncio")
    if not (loop := asyncio and asyncio._get_running_loop()):
        raise RuntimeError(
            "Sluicegate's async calls need asyncio, and cannot run under trio. Use asyncio, or "
            "make the plain call in a thread, as with trio.to_thread.run_sync."
        )
    return loop


def current_owner(awaited: bool) -> Owner:
    try:  # as `current_task` does
        asyncio = _modules.get("asyncio")
        if (
            asyncio
            and (loop := asyncio._get_running_loop())
            and (task := asyncio.current_task(loop))
        ):
            hash(owner := ref(task))  # it remembers that, and could not work it out later
            return owner
    except AttributeError:
        pass
    if awaited:
        return None
    # Greenlets share the local if gevent patched the standard library after it was made.
    number, me = _thread.me
    return me if (now := threading.get_ident()) == number else now


def loop_of(owner: Owner) -> object:
    return task.get_loop() if isinstance(owner, ref) and (task := owner()) else None
