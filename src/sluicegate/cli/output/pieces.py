"""Facts, states and times, as every report shows them."""

from __future__ import annotations

from datetime import UTC, datetime

from rich.console import RenderableType
from rich.text import Text

from ...relay.admin.reasons import duration
from .terminal import table, text

_COLOURS = {
    **dict.fromkeys(("running", "delivered"), "green"),
    **dict.fromkeys(("paused", "halted", "slow_down", "retry", "warning"), "yellow"),
    **dict.fromkeys(("uninstalled", "dead", "expired", "hold", "error"), "red"),
}


def fact_list(**facts: str | Text) -> RenderableType:
    rows = [(text(name.replace("_", " "), "bold"), fact) for name, fact in facts.items() if fact]
    return table(("", ""), rows)


def word(name: str) -> Text:
    return text(name, _COLOURS.get(name, ""))


def when(moment: datetime | None) -> str:
    return f"{clock(moment)} ({from_now(moment)})" if moment else ""


def clock(moment: datetime) -> str:
    return f"{moment.astimezone():%Y-%m-%d %H:%M:%S %Z}"


def from_now(moment: datetime | None) -> str:
    if moment is None:
        return ""
    seconds = (moment - datetime.now(UTC)).total_seconds()
    if abs(seconds) < 1:
        return "now"
    return f"in {duration(seconds)}" if seconds > 0 else f"{duration(-seconds)} ago"
