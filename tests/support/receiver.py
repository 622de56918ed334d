"""An HTTP destination that records what arrives and answers as it is told.

with Receiver() as receiver:
    receiver.script(Reply(429, {"Retry-After": "1"}), 500, HANG, RESET)   # then 200s
    ...
    first, second = receiver.wait_for(2)          # or: await receiver.arrivals(2)
"""

import asyncio
import inspect
import json
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field

from aiohttp import web

from tests.support.loopback import LoopbackServer


@dataclass(frozen=True)
class Reply:
    status: int | None = 200  # None drops the connection
    headers: dict = field(default_factory=dict)
    body: bytes | str = b""
    delay: float = 0


RESET = Reply(None)
HANG = Reply(delay=3600)


@dataclass
class Request:
    at: float
    method: str
    path: str  # as sent, with its query
    headers: Mapping
    body: bytes
    peer: tuple
    status: int | None = None  # what it was answered

    @property
    def json(self):
        return json.loads(self.body)


class Receiver(LoopbackServer):
    """Scripted replies come first, then `answer`.

    Each is a status, a Reply, or a plain or async function of the Request that gives one.
    `tls` is an Authority.
    """

    def __init__(self, answer=200, tls=None, **options):
        super().__init__(**options)
        self.answer = answer
        self._tls = tls
        self._script = deque()

    @property
    def url(self):
        return f"{'https' if self._tls else 'http'}://127.0.0.1:{self.port}"

    @property
    def bodies(self):
        return [request.body for request in self.received]

    def script(self, *replies):
        self._script.extend(replies)

    def drop_connections(self):
        async def drop():
            for connection in self._runner.server.connections:
                if connection.transport:
                    connection.transport.abort()

        self.call(drop())

    async def _start(self):
        server = web.Server(
            self._handle, access_log=None, handler_cancellation=True, auto_decompress=False
        )
        self._runner = web.ServerRunner(server, shutdown_timeout=0.01)
        await self._runner.setup()
        context = self._tls and self._tls.server_context()
        await web.TCPSite(self._runner, "127.0.0.1", self.port, ssl_context=context).start()
        return self._runner.addresses[0][1]

    async def _stop(self):
        await self._runner.cleanup()

    async def _handle(self, raw):
        at, transport = self.clock(), raw.transport
        body = await raw.content.read()
        peer = transport.get_extra_info("peername")
        request = Request(at, raw.method, raw.raw_path, raw.headers, body, peer)
        reply = self._script.popleft() if self._script else self.answer
        self.received.append(request)
        if callable(reply):
            reply = reply(request)
        if inspect.isawaitable(reply):
            reply = await reply
        if isinstance(reply, int):
            reply = Reply(reply)
        request.status = reply.status
        if reply.delay:
            await asyncio.sleep(reply.delay)
        if reply.status is None:
            transport.abort()
        return web.Response(status=reply.status or 500, headers=reply.headers, body=reply.body)
