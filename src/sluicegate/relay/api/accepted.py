"""The usual 202, written as it stands. Building a web.Response takes as long as sending it."""

from __future__ import annotations

import time
from email.utils import formatdate
from functools import lru_cache

from aiohttp import HttpVersion11, web
from aiohttp.http import SERVER_SOFTWARE


def accepted(request: web.Request, body: bytes, repeated: bool) -> web.StreamResponse:
    if repeated or not request.keep_alive or request.version != HttpVersion11:
        return web.Response(status=202, body=body, headers=headers_of(repeated))
    return _Written(b"%b%d\r\n\r\n%b" % (_head(int(time.time())), len(body), body))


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
def _head(second: int) -> bytes:
    return (
        f"HTTP/1.1 202 Accepted\r\nDate: {formatdate(second, usegmt=True)}\r\n"
        f"Server: {SERVER_SOFTWARE}\r\nContent-Type: application/json\r\nContent-Length: "
    ).encode()
