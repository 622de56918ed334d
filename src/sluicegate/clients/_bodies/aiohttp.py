"""The body of a reply from aiohttp, which has no public way to do either job."""

from __future__ import annotations

import asyncio
import weakref
from functools import partial
from typing import Any

from aiohttp import ClientResponse, StreamReader

from ...replies import LARGEST_BODY, PATIENCE
from .ending import Ending


async def peek(reply: ClientResponse) -> bytes:
    content: Any = reply.content
    if not content.is_eof():
        await _fill(content)
    return b"" if content.at_eof() else b"".join(content._buffer)


async def _fill(content: Any) -> None:
    """Wait until a body has ended, or until as much has come as is read or as aiohttp will hold."""
    most = min(LARGEST_BODY, content.get_read_buffer_limits()[1])
    patience = asyncio.timeout(PATIENCE)
    try:
        async with patience:
            while not (content.is_eof() or content.exception()) and content.total_bytes <= most:
                await content._wait("peek")
    except Exception:
        if not (patience.expired() or content.exception()):  # the caller's read raises the latter
            raise


def follow(reply: ClientResponse, ending: Ending) -> bool:
    """End `ending` when the reply lets go of its connection. False if the body has ended."""
    content: Any = reply.content
    if content.is_eof() or content.exception() or not reply.connection:
        return False
    reply.connection.add_callback(ending.end)
    # The connection refers to the reply through these, so a dropped one would never be collected.
    content._eof_callbacks = [
        partial(_call_if_alive, weakref.WeakMethod(callback))
        if getattr(callback, "__self__", None) is reply
        else callback
        for callback in content._eof_callbacks
    ]
    reply.content = _Content(content, reply, ending)
    return True


def _call_if_alive(method: weakref.WeakMethod[Any]) -> None:
    if alive := method():
        alive()


class _Content(StreamReader):
    """The caller's handle on a body. It keeps the reply alive, for one who keeps only this."""

    __slots__ = ("_ending", "_real", "_reply")
    _ending: Ending
    _real: Any

    def __init__(self, real: StreamReader, reply: ClientResponse, ending: Ending) -> None:
        for name, value in (("_real", real), ("_reply", reply), ("_ending", ending)):
            object.__setattr__(self, name, value)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._real, name, value)

    def _read_nowait_chunk(self, n: int) -> bytes:
        self._ending.reading()
        return self._real._read_nowait_chunk(n)  # type: ignore[no-any-return]

    async def _wait(self, func_name: str) -> None:
        self._ending.reading()
        try:
            await self._real._wait(func_name)
        finally:
            if self._real.exception():
                self._ending.end()
