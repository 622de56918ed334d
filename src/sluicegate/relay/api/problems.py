"""Errors as application/problem+json (RFC 9457)."""

from __future__ import annotations

import logging
import math
from http import HTTPStatus

from aiohttp import web

from ..refusal import Refusal
from .auth import NoToken

log = logging.getLogger("sluicegate.relay")

NO_STORE = Refusal(503, "The relay's store is unavailable. Try again.", 1)


def problem(refusal: Refusal) -> web.Response:
    status, headers, members = refusal.status, {}, dict(refusal.members)
    if refusal.retry_after is not None:
        headers["Retry-After"] = str(max(math.ceil(refusal.retry_after), 1))
        members["retry_after"] = round(refusal.retry_after, 6)
    title = HTTPStatus(status).phrase
    response = web.json_response(
        {"title": title, "status": status, "detail": refusal.detail, **members},
        status=status,
        headers=headers,
        content_type="application/problem+json",
    )
    if status == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    if isinstance(refusal, NoToken):
        response.headers.add("WWW-Authenticate", 'Basic realm="Sluicegate"')
    return response


def problem_for(error: Exception) -> web.Response:
    """The same form for the router's errors and for a fault. Raises what needs no answer."""
    if isinstance(error, web.HTTPMethodNotAllowed):
        allowed = error.headers["Allow"]
        response = problem(Refusal(405, f"This path takes only {allowed}."))
        response.headers["Allow"] = allowed
        return response
    if isinstance(error, web.HTTPNotFound):
        return problem(Refusal(404, "There is no such path. Messages go to POST /flows/NAME."))
    if isinstance(error, web.HTTPException | ConnectionError):
        raise error
    log.error("A request failed.", exc_info=error)
    return problem(Refusal(500, "The relay failed. Its log says why."))
