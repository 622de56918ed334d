"""POST /flows/NAME: read, authenticate, and answer once the messages are on the disk."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from functools import partial

from aiohttp import web

from ..insulation.descriptors import Descriptors
from ..intake.accept import Intake, Request
from ..intake.answers import ENTRIES_IN_A_CHUNK, ENTRY_BYTES, answer, chunks
from ..live_flow import Inlet
from ..queue import Receipt
from ..refusal import Refusal
from . import auth
from .bodies import Body, Buffers
from .problems import problem


class IntakeApi:
    def __init__(
        self,
        flows: Mapping[str, Inlet],
        intake: Intake,
        buffers: Buffers,
        descriptors: Descriptors,
    ) -> None:
        self._flows = flows
        self._intake = intake
        self._buffers = buffers
        self._descriptors = descriptors
        self._in_progress = Counter[str]()

    async def post(self, request: web.Request) -> web.StreamResponse:
        inlet = self._flows.get(request.match_info["name"])
        if inlet is None or not inlet.installed:
            raise Refusal(404, "No flow of this name is installed.")
        if inlet.flow.internal:
            raise Refusal(403, "This flow has no token, so only other flows can give it messages.")
        auth.precheck(inlet.flow, request.headers)
        if self._in_progress[inlet.name] > self._descriptors.for_senders * 3 // 4:
            busy = problem(Refusal(503, "This flow has too many requests waiting. Try again.", 1))
            busy.force_close()  # the other connections are for the other flows
            return busy
        self._in_progress[inlet.name] += 1
        try:
            with Body(self._buffers, request, inlet.flow.max_body, inlet.turns) as body:
                receipt = await self._intake.accept(inlet, await _read(inlet, request, body))
            return await _answer(inlet, request, receipt)
        finally:
            self._in_progress[inlet.name] -= 1


async def _read(inlet: Inlet, request: web.Request, reader: Body) -> Request:
    body, headers, key = await reader.read(), request.headers, None
    if inlet.flow.secret:
        verify = partial(auth.verify_signature, inlet.flow, headers, body)
        key = await inlet.turns.now_or_in_thread(verify, len(body))
    query = request.query if inlet.shaper.reads_fields else {}
    content_type = headers.get("Content-Type") or "application/octet-stream"
    return Request(body, content_type, headers, query, key or headers.get("Idempotency-Key"))


async def _answer(inlet: Inlet, request: web.Request, receipt: Receipt) -> web.StreamResponse:
    headers = {"Content-Type": "application/json"}
    if receipt.repeated:
        headers["Idempotent-Replayed"] = "true"
    count = len(receipt.ids) + len(receipt.skipped)
    if count == 1:
        return web.Response(status=202, body=answer(receipt), headers=headers)
    if count <= ENTRIES_IN_A_CHUNK:
        body = await inlet.turns.now_or_in_thread(partial(answer, receipt), count * ENTRY_BYTES)
        return web.Response(status=202, body=body, headers=headers)
    response, rest = web.StreamResponse(status=202, headers=headers), chunks(receipt)
    with suppress(ConnectionError):
        await response.prepare(request)
        while chunk := await inlet.turns.in_thread(partial(next, rest, b"")):
            await response.write(chunk)
    return response
