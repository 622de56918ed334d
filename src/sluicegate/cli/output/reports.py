"""The operations' reports, laid out for people."""

from __future__ import annotations

from datetime import UTC, datetime

from rich.console import Group, RenderableType
from rich.filesize import decimal
from rich.text import Text

from ...relay.admin.reasons import duration, pace
from ...relay.admin.reports import (
    CallsReport,
    FlowReport,
    LearnedReport,
    MessagePage,
    MessageReport,
    MessageSummary,
    StatusReport,
)
from .terminal import block, counted, table, text

_WORTH_A_MENTION = 7 * 86_400
_COLOURS = {
    **dict.fromkeys(("running", "delivered"), "green"),
    **dict.fromkeys(("paused", "halted", "slow_down", "retry"), "yellow"),
    **dict.fromkeys(("uninstalled", "dead", "expired", "hold", "store", "template"), "red"),
}


def status_view(report: StatusReport | FlowReport) -> RenderableType:
    if isinstance(report, FlowReport):
        return _flow_view(report)
    views = [_flows_view(report)] if report.flows else []
    views += [_calls_view("PROXY", report.proxies)] if report.proxies else []
    views += [_calls_view("BUDGET", report.budgets)] if report.budgets else []
    if not views:
        return "There are no flows. Add one to the flow file."
    return Group(*[each for view in views for each in ("", view)][1:])


def _calls_view(heading: str, reports: list[CallsReport]) -> RenderableType:
    rows, notes = [], []
    for one in reports:
        room, mean = one.keys[0], one.waited / max(one.admitted, 1)
        rows.append(
            (one.name, ", ".join(one.limits), room.remaining, one.last_minute, one.waiting,
             f"{mean:.2f} s", one.throttled, one.refusals)
        )  # fmt: skip
        if not one.served:
            notes.append(f"{one.name}: No relay is serving it.")
        notes += [f"{one.name}: {note}" for note in _learned(one.learned)]
        if room.paused:
            notes.append(
                f"{one.name}: The upstream asked for a pause, with {duration(room.paused)} left."
            )
        if one.failed_at and (ago := (datetime.now(UTC) - one.failed_at).total_seconds()) < 3600:
            notes.append(f"{one.name}: A call failed {duration(max(ago, 0))} ago. {one.failure}")
    headings = (
        heading,
        "LIMIT",
        "LEFT",
        "A MINUTE",
        "WAITING",
        "MEAN WAIT",
        "THROTTLED",
        "REFUSED",
    )
    return Group(table(headings, rows), *([""] if notes else []), *map(text, notes))


def _flows_view(report: StatusReport) -> RenderableType:
    rows = [
        (
            flow.name,
            _state(flow.state),
            f"to {', '.join(flow.to)}"
            if flow.to
            else ", ".join(flow.limits) + "*" * flow.overridden,
            flow.counts["queued"] + flow.counts["sending"],
            flow.counts["delivered"],
            flow.counts["dead"],
            flow.counts["expired"],
            _from_now(flow.eta),
        )
        for flow in report.flows
    ]
    headings = ("FLOW", "STATE", "LIMIT", "BACKLOG", "DELIVERED", "DEAD", "EXPIRED", "CLEARS")
    notes = [text(f"{flow.name}: {flow.waiting.text}") for flow in report.flows if flow.waiting]
    notes += [text(f"{flow.name}: {note}") for flow in report.flows for note in _asides(flow)]
    if any(flow.overridden for flow in report.flows):
        notes.append(text("* Set by command, in place of the flow file's."))
    return Group(table(headings, rows), *([""] if notes else []), *notes)


def _asides(flow: FlowReport) -> list[str]:
    """What a flow has besides its backlog."""
    notes = _learned(flow.learned)
    if scheduled := flow.counts["scheduled"]:
        notes.append(f"{scheduled:,} scheduled, the next {_from_now(flow.next_scheduled)}.")
    if flow.callback_error:
        notes.append(f"{counted(flow.callbacks, 'callback')} not taken yet. {flow.callback_error}")
    for each in flow.refused:
        if (ago := (datetime.now(UTC) - each.last_at).total_seconds()) < _WORTH_A_MENTION:
            notes.append(
                f"{counted(each.requests, 'request')} refused with {each.status}, "
                f"the last {duration(max(ago, 0))} ago. {each.detail}"
            )
    return notes


def _learned(reports: list[LearnedReport]) -> list[str]:
    notes = [
        f"The overall limit auto is at {pace(r.overall_rate)}."
        for r in reports[:1]
        if r.overall_rate
    ]
    for one in reports:
        for_key = f' for key "{one.key}"' if one.key else ""
        if one.rate:
            notes.append(f"The limit auto is at {pace(one.rate)}{for_key}.")
        for quota in one.quotas:
            name = f' "{quota.name}"' if quota.name != quota.measure else ""
            of = f" of {quota.limit:,}" if quota.limit else ""
            notes.append(
                f"The quota{name} leaves {quota.remaining:,}{of} {quota.measure}{for_key}, "
                f"and is full again in {duration(quota.reset_after)}."
            )
    return notes


def _flow_view(flow: FlowReport) -> RenderableType:
    counts = [f"{count:,} {state}" for state, count in flow.counts.items() if count]
    facts = _facts(
        Flow=flow.name,
        State=_state(flow.state),
        Limit=", ".join(flow.limits) + " (set by command)" * flow.overridden,
        Overall=", ".join(flow.overall),
        Budget=flow.budget if flow.budget != flow.name else "",
        Messages=", ".join(counts) or "none",
        To=", ".join(flow.to),
        Batches=f"of up to {flow.batch_size:,}" if flow.batch_size else "",
        Urgent=f"{flow.urgent:,}" if flow.urgent else "",
        Duplicates=f"{flow.duplicates:,}" if flow.duplicates else "",
        Held_keys=f"{flow.held_keys:,}" if flow.held_keys else "",
        Also=" ".join(_asides(flow)),
        Stored=decimal(flow.bytes),
        Waiting=flow.waiting.text if flow.waiting else "",
        Oldest=_when(flow.oldest_at),
        Next_expiry=_when(flow.next_expiry),
        Clears=_when(flow.eta),
    )
    if not any(line.key for line in flow.keys):
        return facts
    rows = [(line.key, line.queued, _from_now(line.eta), line.waiting.text) for line in flow.keys]
    return Group(facts, "", table(("KEY", "QUEUED", "CLEARS", "WAITING"), rows))


def page_view(page: MessagePage) -> RenderableType:
    if not page.messages:
        return "There are no such messages."
    columns: dict[str, list[str | Text]] = {
        "ID": [one.id for one in page.messages],
        "STATE": [_state(one.state) for one in page.messages],
        "ARRIVED": [_from_now(one.arrived_at) for one in page.messages],
        "KEY": [one.key for one in page.messages],
        "NOTE": [_note(one) for one in page.messages],
    }
    filled = {heading: cells for heading, cells in columns.items() if any(cells)}
    listed = table(list(filled), zip(*filled.values(), strict=True))
    if page.next is None:
        return listed
    return Group(listed, "", text(f"There are more. Add --after {page.next}"))


def message_view(message: MessageReport) -> RenderableType:
    index = message.split_index
    view: list[RenderableType] = [
        _facts(
            Id=message.id,
            Flow=message.flow,
            State=_state(message.state),
            Reason=message.reason or "",
            Waiting=message.waiting.text if message.waiting else "",
            Leaves=_when(message.eta),
            Key=message.key,
            Priority=str(message.priority or ""),
            Part="" if index is None else f"{index + 1:,} of {message.split_size:,}",
            Arrived=_when(message.arrived_at),
            Expires="" if message.finished_at else _when(message.expires_at),
            Finished=_when(message.finished_at),
            Content=f"{message.content_type}, {decimal(message.bytes)}",
        )
    ]
    for attempt in message.attempts:
        ending = f"{attempt.status or 'no reply'} after {attempt.seconds:.2f} s"
        title = Text.assemble(f"Attempt at {_clock(attempt.at)}: ", _state(attempt.verdict))
        view += "", title + text(f", {ending}"), *([block(attempt.reply)] if attempt.reply else [])
    if message.body is not None:
        view += "", text("Body (its start)" if message.truncated else "Body", "bold")
        view.append(block(message.body))
    return Group(*view)


def _note(message: MessageSummary) -> str:
    return message.reason or (counted(message.failures, "failure") if message.failures else "")


def _facts(**facts: str | Text) -> RenderableType:
    rows = [(text(name.replace("_", " "), "bold"), fact) for name, fact in facts.items() if fact]
    return table(("", ""), rows)


def _state(word: str) -> Text:
    return text(word, _COLOURS.get(word, ""))


def _when(moment: datetime | None) -> str:
    return f"{_clock(moment)} ({_from_now(moment)})" if moment else ""


def _clock(moment: datetime) -> str:
    return f"{moment.astimezone():%Y-%m-%d %H:%M:%S %Z}"


def _from_now(moment: datetime | None) -> str:
    if moment is None:
        return ""
    seconds = (moment - datetime.now(UTC)).total_seconds()
    if abs(seconds) < 1:
        return "now"
    return f"in {duration(seconds)}" if seconds > 0 else f"{duration(-seconds)} ago"
