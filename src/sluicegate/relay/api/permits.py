"""Permits over HTTP, for programs that make their own calls."""

from __future__ import annotations

import asyncio
import base64
import hashlib
import json
import math
import secrets
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from aiohttp import web

from ... import Permit
from ..callers import LiveBudget
from ..config import Budget
from ..part import valid_key
from ..refusal import Refusal
from . import auth
from .bodies import Body, Buffers
from .hang_ups import HangUps

LONGEST_WAIT = 300
_LARGEST_REQUEST = 64 * 2**10
_LARGEST_REPORT = 2**20
_NONCE, _CHECK = 12, 6


class Permits:
    def __init__(
        self, budgets: Mapping[str, LiveBudget], buffers: Buffers, hang_ups: HangUps
    ) -> None:
        self._budgets = budgets
        self._buffers = buffers
        self._hang_ups = hang_ups
        self._held: dict[str, Permit] = {}  # until a report, or the end of the margin

    async def take(self, request: web.Request) -> web.Response:
        """POST /budgets/NAME/permits"""
        (budget, throttle, callers), fields = await self._read(
            request, _LARGEST_REQUEST, "key", "cost", "wait"
        )
        key, cost, wait = fields.get("key", ""), fields.get("cost", 1), fields.get("wait", 0)
        valid_key(key)
        if type(wait) not in (int, float) or not 0 <= wait <= LONGEST_WAIT:
            raise Refusal(422, f"wait: must be a number of seconds from 0 to {LONGEST_WAIT}.")
        with self._hang_ups.cancelling(request):
            permit = await callers.admit(throttle, key, cost, wait)

        id = _new_id(budget, key)
        self._held[id] = permit
        asyncio.get_running_loop().call_later(permit.margin, self._release, id, False)
        return web.json_response({"id": id, "margin": _margin_left(permit)})

    async def report(self, request: web.Request) -> web.Response:
        """POST /budgets/NAME/permits/ID"""
        (budget, throttle, callers), fields = await self._read(
            request, _LARGEST_REPORT, "status", "headers", "body"
        )
        id, status, headers = request.match_info["id"], fields.get("status"), fields.get("headers")
        key = _key_in(budget, id)
        if type(status) is not int or not 100 <= status <= 599:
            raise Refusal(422, "status: must be the HTTP status of the reply, such as 200.")
        if not isinstance(headers, dict | None):
            raise Refusal(422, 'headers: must be an object, such as {"Retry-After": "30"}.')
        pairs = [
            (name, str(value))
            for name, values in (headers or {}).items()
            for value in (values if isinstance(values, list) else [values])
        ]
        body = fields.get("body", "")
        text = body if isinstance(body, str) else json.dumps(body)
        if paused := await throttle.aobserve(status, pairs, key, text):
            callers.count("refusals")
        self._release(id, True)
        return web.json_response({"paused": paused})

    async def _read(
        self, request: web.Request, largest: int, *known: str
    ) -> tuple[LiveBudget, dict[str, Any]]:
        if (served := self._budgets.get(request.match_info["name"])) is None:
            raise Refusal(404, "There is no budget of this name. Declare it as [budgets.NAME].")
        auth.precheck(served.budget, request.headers)
        with Body(self._buffers, request, largest) as reader:
            body = await reader.read()
        try:
            fields = json.loads(body) if body.strip() else {}
        except (ValueError, RecursionError) as error:
            raise Refusal(400, f"The body is not valid JSON: {error}.") from None
        if not isinstance(fields, dict) or not set(fields) <= set(known):
            raise Refusal(422, f"The body must be a JSON object with only {', '.join(known)}.")
        return served, {name: value for name, value in fields.items() if value is not None}

    def _release(self, id: str, returned: bool) -> None:
        if permit := self._held.pop(id, None):
            permit.release(returned=returned, wait=False)


def _margin_left(permit: Permit) -> float:
    """The limit holds only within the shortest margin. 0 stands for a budget with none."""
    left = permit.good_for()
    return 0.0 if left == math.inf else max(round(left, 3), 0.0)


def _new_id(budget: Budget, key: str) -> str:
    """An id carries its key, so a reply can be reported late, or to another relay."""
    content = secrets.token_bytes(_NONCE) + key.encode()
    return base64.urlsafe_b64encode(_check(budget, content) + content).decode().rstrip("=")


def _key_in(budget: Budget, id: str) -> str:
    with suppress(ValueError):
        whole = base64.urlsafe_b64decode(id + "==")
        if whole[:_CHECK] == _check(budget, whole[_CHECK:]):
            return whole[_CHECK + _NONCE :].decode()
    raise Refusal(404, "This budget gave no permit with this id.")


def _check(budget: Budget, content: bytes) -> bytes:
    return hashlib.blake2s(budget.name.encode() + content, digest_size=_CHECK).digest()
