"""Errors as application/problem+json (RFC 9457)."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable
from http import HTTPStatus

from aiohttp import web
from aiohttp.typedefs import Handler

from ... import StoreUnavailable
from ..._db.faults import StoreDamaged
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


async def problems(
    request: web.Request, handler: Handler, on_damage: Callable[[StoreDamaged], object]
) -> web.StreamResponse:
    """Answer every error in the one form."""
    try:
        return await handler(request)
    except (Refusal, StoreUnavailable) as error:
        # Its frames hold the body in a cycle, which would keep it in memory until a collection.
        error.__traceback__ = None
        if isinstance(error, Refusal):
            return problem(error)
        if isinstance(error, StoreDamaged):
            on_damage(error)
        return problem(NO_STORE)
    except web.HTTPMethodNotAllowed as error:
        allowed = error.headers["Allow"]
        response = problem(Refusal(405, f"This path takes only {allowed}."))
        response.headers["Allow"] = allowed
        return response
    except web.HTTPNotFound:
        return problem(Refusal(404, "There is no such path. Messages go to POST /flows/NAME."))
    except (web.HTTPException, ConnectionError):
        raise
    except Exception:
        log.exception("A request failed.")
        return problem(Refusal(500, "The relay failed. Its log says why."))
