"""What a sender is told about each part of its request."""

from __future__ import annotations

import json
from collections.abc import Iterator
from datetime import UTC, datetime
from functools import lru_cache
from itertools import islice
from typing import Any

from ..queue import WAITING, Receipt

ENTRY_BYTES = 200  # about
ENTRIES_IN_A_CHUNK = 500


def entries(receipt: Receipt) -> Iterator[dict[str, Any]]:
    """One for each part, in document order."""
    arrived_at, expires_at = _time(receipt.arrived_at), _time(receipt.expires_at)
    numbers, skipped = iter(range(len(receipt.ids))), set(receipt.skipped)
    for position in range(len(receipt.ids) + len(skipped)):
        entry: dict[str, Any] = {"id": None, "state": "skipped", "arrived_at": arrived_at}
        entry["expires_at"] = entry["eta"] = None
        if position not in skipped:
            at = next(numbers)
            entry["id"], entry["state"] = receipt.ids[at], receipt.states[at]
            if entry["state"] in WAITING:
                entry["expires_at"] = (
                    _time(receipt.expiries[at]) if receipt.expiries else expires_at
                )
                entry["eta"] = None if (eta := receipt.etas[at]) is None else _time(eta)
            if receipt.flows:
                entry["flow"] = receipt.flows[at]
        yield entry


def answer(receipt: Receipt) -> bytes:
    return json.dumps({"messages": list(entries(receipt))}).encode()


def chunks(receipt: Receipt) -> Iterator[bytes]:
    """The same as `answer`, a little at a time."""
    rest, before = entries(receipt), '{"messages": ['
    while some := list(islice(rest, ENTRIES_IN_A_CHUNK)):
        yield f"{before}{json.dumps(some)[1:-1]}".encode()
        before = ", "
    yield b"]}"


@lru_cache(maxsize=64)
def _time(seconds: float) -> str:
    moment = datetime.fromtimestamp(seconds, UTC)
    return moment.isoformat(timespec="microseconds").replace("+00:00", "Z")
