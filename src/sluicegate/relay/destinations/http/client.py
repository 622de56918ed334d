"""HTTP to one origin, in two steps, so that the caller chooses the instant of the first byte.

These are aiohttp's pool, writer and parser without its session, which would resend of its own
accord, start writing a turn of the event loop late, and take as long as all the rest together.
"""

from __future__ import annotations

import asyncio
import ssl
from collections.abc import AsyncIterator
from typing import NamedTuple

import aiohttp
from aiohttp.connector import Connection
from aiohttp.http import StreamWriter
from multidict import CIMultiDict, CIMultiDictProxy
from yarl import URL

from ..base import LARGE
from ..session import Connector, OpenSocket, open_socket

FAULTS = (aiohttp.ClientError, OSError, aiohttp.http.HttpProcessingError)
_WITHOUT_BODY = ("GET", "HEAD", "OPTIONS")


class Request(NamedTuple):
    method: str
    url: URL
    headers: CIMultiDict[str]
    body: bytes | None
    stream: AsyncIterator[bytes] | None = None  # in place of a body


class Reply(NamedTuple):
    status: int
    reason: str
    headers: CIMultiDictProxy[str]
    content: aiohttp.StreamReader


class Client:
    """Make it on the event loop."""

    def __init__(
        self,
        origin: URL,
        tls: ssl.SSLContext | None,
        connect_timeout: float,
        proxy: str | None,
        sockets: OpenSocket = open_socket,
    ) -> None:
        self._connector = Connector(tls, sockets)
        self._timeout = aiohttp.ClientTimeout(connect=connect_timeout)
        self._route = aiohttp.ClientRequest(
            "GET", origin, loop=asyncio.get_running_loop(), proxy=URL(proxy) if proxy else None
        )

    async def connect(self) -> Wire:
        return Wire(await self._connector.connect(self._route, [], self._timeout), self._route)

    async def close(self) -> None:
        await self._connector.close()


class Wire:
    """An open connection, for one request. Always `release` it."""

    def __init__(self, connection: Connection, route: aiohttp.ClientRequest) -> None:
        assert connection.protocol is not None
        self._connection = connection
        self._protocol = connection.protocol
        self._route = route
        self._uploading: asyncio.Task[None] | None = None
        self._answered = False

    @property
    def closed(self) -> bool:
        return self._connection.closed

    async def send(self, request: Request) -> Reply:
        """The first byte leaves before anything else can run."""
        (method, url, given, body, stream), route, protocol = request, self._route, self._protocol
        protocol.set_response_params(
            skip_payload=method == "HEAD", read_until_eof=True, auto_decompress=False
        )
        writer = StreamWriter(protocol, route.loop)
        headers, target = CIMultiDict(Host=route.headers["Host"]), url.raw_path_qs
        headers.update(given)
        if route.proxy and not route.is_ssl():
            target = str(url)
            if login := route.headers.get("Proxy-Authorization"):
                headers["Proxy-Authorization"] = login
        if stream and "Content-Length" not in headers:
            headers["Transfer-Encoding"] = "chunked"
            writer.enable_chunking()
        elif not stream and (body or method not in _WITHOUT_BODY):
            headers["Content-Length"] = str(len(body or b""))
        await writer.write_headers(f"{method} {target} HTTP/1.1", headers)
        if body and len(body) > LARGE:
            stream = _in_pieces(body)
        if stream:  # the answer may come before all of it has been read
            writer.send_headers()
            self._uploading = asyncio.create_task(_upload(writer, stream))
        else:
            await writer.write(body or b"", drain=False)
        head, content = await protocol.read()
        while 100 <= head.code < 200 and head.code != 101:
            head, content = await protocol.read()
        self._answered = True
        return Reply(head.code, head.reason, head.headers, content)

    def release(self) -> None:
        """The connection is kept only if both the request and the reply have ended."""
        cut = self._uploading is not None and self._uploading.cancel()
        transport = self._connection.transport
        if self._answered and not cut and transport and not transport.get_write_buffer_size():
            self._connection.release()
        else:
            self._connection.close()


async def _in_pieces(body: bytes) -> AsyncIterator[bytes]:
    for start in range(0, len(body), LARGE):
        yield body[start : start + LARGE]
        await asyncio.sleep(0)


async def _upload(writer: StreamWriter, chunks: AsyncIterator[bytes]) -> None:
    try:
        async for chunk in chunks:
            await writer.write(chunk)
        await writer.write_eof()
    except Exception:  # at either end, and what was sent must not pass for the whole
        if writer.transport:
            writer.transport.abort()
