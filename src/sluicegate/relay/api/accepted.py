"""The usual 202, written as it stands. Building a web.Response takes as long as sending it."""

from __future__ import annotations

import time
from email.utils import formatdate
from functools import lru_cache

from aiohttp import HttpVersion11, web
from aiohttp.http import SERVER_SOFTWARE

_HEAD = (
    "HTTP/1.1 202 Accepted\r\nContent-Type: application/json\r\nContent-Length: %d\r\n"
    "Date: {date}\r\nServer: {server}\r\n\r\n%b"
)


def accepted(request: web.Request, body: bytes, repeated: bool) -> web.StreamResponse:
    if repeated or not request.keep_alive or request.version != HttpVersion11:
        return web.Response(status=202, body=body, headers=headers_of(repeated))
    return _Written(_layout(int(time.time())) % (len(body), body))


def headers_of(repeated: bool) -> dict[str, str]:
    replayed = {"Idempotent-Replayed": "true"} if repeated else {}
    return {"Content-Type": "application/json", **replayed}


class _Written(web.StreamResponse):
    """All that the server asks of a response, when it keeps no access log."""

    keep_alive = True

    def __init__(self, whole: bytes) -> None:
        self._whole = whole

    async def prepare(self, request: web.BaseRequest) -> None:
        await request.writer.write_eof(self._whole)

    async def write_eof(self, data: bytes = b"") -> None:
        """`prepare` has written it all."""


@lru_cache(maxsize=1)
def _layout(second: int) -> bytes:
    return _HEAD.format(date=formatdate(second, usegmt=True), server=SERVER_SOFTWARE).encode()
