"""The admin API as a table, from which both the server and the OpenAPI file are made."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field

from ..admin.activity import LONGEST_SPAN
from ..admin.operations import LARGEST_PAGE, Operations
from ..admin.reports import (
    ActivityReport,
    Changed,
    FlowReport,
    MessagePage,
    MessageReport,
    StatusReport,
)
from ..queue import State


class Arguments(BaseModel):
    """An operation's arguments: the query of a GET, or else a JSON body."""

    model_config = ConfigDict(extra="forbid")


class Span(Arguments):
    span: int = Field(300, ge=10, le=LONGEST_SPAN, description="Seconds to look back.")


class Listing(Arguments):
    state: State | None = None
    key: str | None = Field(None, description="List only what is queued in this key's line.")
    after: str | None = Field(None, description="The `next` of the page before.")
    limit: int = Field(50, ge=1, le=LARGEST_PAGE)


class NewLimits(Arguments):
    limits: list[str] = Field(min_length=1, max_length=16, examples=[["5/10s"]])


class Replay(Arguments):
    """Give `state` or `ids`. With neither, all that is dead or expired is replayed."""

    state: Literal["dead", "expired"] | None = None
    ids: list[str] | None = Field(None, min_length=1, max_length=10_000)


class Purge(Arguments):
    state: Literal["queued", "scheduled", "dead", "expired"] = "queued"


class Route(NamedTuple):
    """`answer` is the type of the JSON answer, or the media type of any other."""

    method: str
    path: str
    operation: Callable[..., object]
    answer: type[BaseModel] | str
    arguments: type[Arguments] = Arguments
    slow: bool = False


FLOW = "/api/flows/{flow}"
ROUTES = (
    Route("GET", "/api/flows", Operations.status, StatusReport),
    Route("GET", FLOW, Operations.flow, FlowReport),
    Route("GET", f"{FLOW}/activity", Operations.activity, ActivityReport, Span),
    Route("GET", f"{FLOW}/messages", Operations.messages, MessagePage, Listing),
    Route("GET", "/api/messages/{id}", Operations.show, MessageReport),
    Route("POST", f"{FLOW}/pause", Operations.pause, FlowReport),
    Route("POST", f"{FLOW}/resume", Operations.resume, FlowReport),
    Route("POST", f"{FLOW}/install", Operations.install, FlowReport),
    Route("POST", f"{FLOW}/uninstall", Operations.uninstall, FlowReport),
    Route("PUT", f"{FLOW}/limit", Operations.limit, FlowReport, NewLimits),
    Route("DELETE", f"{FLOW}/limit", Operations.reset_limit, FlowReport),
    Route("POST", f"{FLOW}/replay", Operations.replay, Changed, Replay, slow=True),
    Route("POST", f"{FLOW}/purge", Operations.purge, Changed, Purge, slow=True),
    Route("POST", "/api/budgets/{budget}/resume", Operations.resume_budget, StatusReport),
    Route("GET", "/api/backup", Operations.open_backup, "application/octet-stream", slow=True),
    Route("GET", "/metrics", Operations.metrics, "text/plain; version=0.0.4; charset=utf-8"),
)
