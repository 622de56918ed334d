"""HTTP to one origin, in two steps, so that the caller chooses the instant of the first byte.

These are aiohttp's pool, writer and parser without its session, which would resend of its own
accord, start writing a turn of the event loop late, and take as long as all the rest together.
"""

from __future__ import annotations

import asyncio
import ssl
from collections.abc import AsyncIterator
from typing import NamedTuple
from weakref import WeakSet

import aiohttp
from aiohttp.connector import Connection
from aiohttp.http import StreamWriter
from multidict import CIMultiDict, CIMultiDictProxy
from yarl import URL

from ..base import LARGE
from ..session import Connector, OpenSocket, open_socket

FAULTS = (aiohttp.ClientError, OSError, aiohttp.http.HttpProcessingError)
_GLANCE = 0.01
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
        self._used = WeakSet[object]()
        self._timeout = aiohttp.ClientTimeout(connect=connect_timeout)
        self._route = aiohttp.ClientRequest(
            "GET", origin, loop=asyncio.get_running_loop(), proxy=URL(proxy) if proxy else None
        )

    async def connect(self) -> Wire:
        """A kept connection that has spoiled is passed over. A new one gets no second try."""
        while True:
            connection = await self._connector.connect(self._route, [], self._timeout)
            wire = Wire(connection, self._route)
            if not wire.closed or connection.protocol not in self._used:
                self._used.add(connection.protocol)
                return wire
            wire.release()

    async def close(self) -> None:
        await self._connector.close()


class Wire:
    """An open connection, for one request. Always `release` it."""

    def __init__(self, connection: Connection, route: aiohttp.ClientRequest) -> None:
        assert connection.protocol is not None
        self._connection = connection
        self._protocol = connection.protocol
        self._route = route
        self._uploading: asyncio.Task[bool] | None = None
        self._answered = self._accepted = False

    @property
    def closed(self) -> bool:
        """Or as good as closed: what the server said unasked would pass for its next reply."""
        return self._connection.closed or self._protocol.should_close

    @property
    def cut_short(self) -> bool:
        """Whether some of the request is known not to have left. Ask before `release`."""
        if (upload := self._uploading) is None:
            return False
        written = upload.done() and not upload.cancelled() and upload.result()
        return not written or self._unsent() > 0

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
        self._answered, self._accepted = True, 200 <= head.code < 300
        return Reply(head.code, head.reason, head.headers, content)

    async def finish(self) -> None:
        """Send the rest of a request that was accepted early: the server may still read it."""
        if self._accepted:
            if self._uploading:
                await asyncio.shield(self._uploading)  # for `release` to see that it was cut
            while self._unsent() and not self._connection.closed:
                await asyncio.sleep(_GLANCE)

    def release(self) -> None:
        """The connection is kept only if both the request and the reply have ended."""
        cut = self._uploading is not None and self._uploading.cancel()
        if self._answered and not cut and not self._unsent():
            return self._connection.release()
        if self._unsent():  # a close would wait for ever on a server that does not read
            self._protocol.abort()
        return self._connection.close()

    def _unsent(self) -> int:
        transport = self._connection.transport
        return transport.get_write_buffer_size() if transport else 0


async def _in_pieces(body: bytes) -> AsyncIterator[bytes]:
    for start in range(0, len(body), LARGE):
        yield body[start : start + LARGE]
        await asyncio.sleep(0)


async def _upload(writer: StreamWriter, chunks: AsyncIterator[bytes]) -> bool:
    try:
        async for chunk in chunks:
            await writer.write(chunk)
        await writer.write_eof()
    except Exception:  # at either end, and what was sent must not pass for the whole
        if writer.transport:
            writer.transport.abort()
        return False
    return True
