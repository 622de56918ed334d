"""The commands that change a flow or its messages, and backup."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from ...limit import AUTO
from ..exits import WRONG_USE, Failure
from ..options import flow_file, flow_name, json_flag, operations_on
from ..output.terminal import counted, progress, report

if TYPE_CHECKING:
    from ...relay.admin.reports import FlowReport
    from ...relay.queue import State


def _report_state(flow: FlowReport, as_json: bool) -> None:
    queued = counted(flow.counts["queued"])
    report(flow, as_json, lambda: f"{flow.name} is {flow.state}, with {queued} queued.")


def _life_cycle(name: str, help: str) -> click.Command:
    @click.command(name, help=help)
    @flow_name
    @flow_file
    @json_flag
    def command(flow: str, path: Path, as_json: bool) -> None:
        with operations_on(path) as operations:
            _report_state(getattr(operations, name)(flow), as_json)

    return command


pause = _life_cycle("pause", "Go on taking messages in, and release none.")
install = _life_cycle("install", "Take messages in again, and release those that were kept.")
uninstall = _life_cycle("uninstall", "Answer 404 and release nothing. Messages stay until expiry.")


@click.command()
@flow_name
@flow_file
@json_flag
def resume(flow: str, path: Path, as_json: bool) -> None:
    """End a pause, or tell a held flow to carry on.

    If the flow was not paused by command, this lifts the pauses that its destination asked for.
    The name of a proxy or a budget does the same for that.
    """
    with operations_on(path) as operations:
        config = operations.config
        if flow not in config.flows and (
            table := config.proxies.get(flow) or config.budgets.get(flow)
        ):
            report(operations.resume_budget(table.budget), as_json, lambda: f"{flow} is resumed.")
        else:
            _report_state(operations.resume(flow), as_json)


@click.command()
@flow_name
@click.argument("limits", metavar="LIMIT...", nargs=-1)
@click.option("--reset", is_flag=True, help="Go back to the flow file's limits.")
@flow_file
@json_flag
def limit(flow: str, limits: tuple[str, ...], reset: bool, path: Path, as_json: bool) -> None:
    """Override a flow's limits until the flow file's value changes.

    Put a limit that has spaces in quotes: sluicegate limit shop "2/s bucket 40" 5000/day
    """
    if reset == bool(limits):
        raise click.UsageError('Give either limits, such as "5/10s", or --reset.')
    if any(text[:1].isalpha() and text.lower() != AUTO for text in limits[1:]):
        raise click.UsageError(f'Put a limit that has spaces in quotes: "{" ".join(limits)}".')
    with operations_on(path) as operations:
        result = operations.reset_limit(flow) if reset else operations.limit(flow, limits)
    report(result, as_json, lambda: f"{flow} is limited to {' and '.join(result.limits)}.")


@click.command()
@flow_name
@click.argument("ids", metavar="[ID]...", nargs=-1)
@click.option("--state", type=click.Choice(["dead", "expired"], False), help="Only these.")
@flow_file
@json_flag
def replay(flow: str, ids: tuple[str, ...], state: State | None, path: Path, as_json: bool) -> None:
    """Queue dead and expired messages again, with a new expiry."""
    if state and ids:
        raise click.UsageError("Give either --state or ids.")
    with operations_on(path) as operations, progress("Replaying") as advance:
        result = operations.replay(flow, state, ids or None, advance)
    report(result, as_json, lambda: f"Queued {counted(result.count)} again in {flow}.")


@click.command()
@flow_name
@click.option(
    "--state",
    type=click.Choice(["queued", "scheduled", "dead", "expired"], False),
    default="queued",
    show_default=True,
    help="Which messages to cancel. Queued includes scheduled.",
)
@click.option("-y", "--yes", is_flag=True, help="Do not ask first.")
@flow_file
@json_flag
def purge(flow: str, state: State, yes: bool, path: Path, as_json: bool) -> None:
    """Cancel a flow's queued messages, so that they are never sent."""
    with operations_on(path) as operations:
        if not yes:
            counts = operations.flow(flow).counts
            doomed = counted(counts[state], f"{state} message")
            if state == "queued" and counts["scheduled"]:
                doomed += f" and {counts['scheduled']:,} scheduled"
            if not sys.stdin.isatty():
                raise Failure(f"This would cancel {doomed}. Add --yes to do it.", code=WRONG_USE)
            click.confirm(f"Cancel {doomed} in {flow}? It cannot be undone.", abort=True, err=True)
        with progress("Purging") as advance:
            result = operations.purge(flow, state, advance)
    report(result, as_json, lambda: f"Cancelled {counted(result.count)} in {flow}.")


@click.command()
@click.argument("file", type=click.Path(path_type=Path))
@flow_file
@json_flag
def backup(file: Path, path: Path, as_json: bool) -> None:
    """Copy the store to a new file, while relays go on running."""
    with operations_on(path) as operations, progress("Copying") as advance:
        result = operations.backup(file, advance)
    report(result, as_json, lambda: f"Copied {counted(result.bytes, 'byte')} to {result.path}.")
