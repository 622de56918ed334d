"""Ending a request's handler when its caller hangs up.

aiohttp can do so for all of a server's requests, but a message that is being stored must go on.
"""

from __future__ import annotations

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from aiohttp import web


class HangUps:
    def __init__(self) -> None:
        self._tasks: dict[object, asyncio.Task[Any]] = {}

    def follow(self, server: Any) -> None:
        connection_lost = server.connection_lost

        def cancel_and_tell(connection: object, *error: object) -> None:
            if task := self._tasks.pop(connection, None):
                task.cancel()
            connection_lost(connection, *error)

        server.connection_lost = cancel_and_tell

    @contextmanager
    def cancelling(self, request: web.Request) -> Iterator[None]:
        task = asyncio.current_task()
        if not (task and request.transport):
            raise ConnectionResetError
        self._tasks[request.protocol] = task
        try:
            yield
        finally:
            self._tasks.pop(request.protocol, None)
