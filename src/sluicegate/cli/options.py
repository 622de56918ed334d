"""The options and arguments that commands share, and their shell completion."""

from __future__ import annotations

import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ..limit import parse_duration

if TYPE_CHECKING:
    from ..relay.admin.operations import Operations
    from ..relay.config import Config

DEFAULT_FILE = "sluicegate.toml"


class Seconds(click.ParamType[float]):
    """A number of seconds, or a length of time with its unit."""

    name = "seconds"

    def convert(
        self, value: Any, param: click.Parameter | None, ctx: click.Context | None
    ) -> float:
        text = str(value).strip()
        try:
            return parse_duration(f"{text}s" if text[-1:].isdigit() else text).total_seconds()
        except ValueError:
            self.fail(f'{text!r} is not a length of time. Write "30", "90s" or "2h".', param, ctx)


def _tables(context: click.Context, kind: str) -> dict[str, Any]:
    """Read without checking, so that completion is quick and needs no secret."""
    try:
        text = Path(context.params.get("path") or DEFAULT_FILE).expanduser().read_text("utf-8-sig")
        return {name: dict(table) for name, table in tomllib.loads(text)[kind].items()}
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return {}


def complete_flow(context: click.Context, _: click.Parameter, typed: str) -> list[str]:
    return [name for name in _tables(context, "flows") if name.startswith(typed)]


def complete_budget(context: click.Context, _: click.Parameter, typed: str) -> list[str]:
    names = {str(flow.get("budget", name)) for name, flow in _tables(context, "flows").items()}
    return sorted(n for n in names.union(_tables(context, "budgets")) if n.startswith(typed))


flow_file = click.option(
    "-c",
    "--config",
    "path",
    type=click.Path(path_type=Path, readable=False),
    metavar="FILE",
    default=DEFAULT_FILE,
    envvar="SLUICEGATE_CONFIG",
    help=f"The flow file. Default: $SLUICEGATE_CONFIG, or {DEFAULT_FILE}.",
)
json_flag = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
cause_option = click.option(
    "--cause", metavar="TEXT", help='Only the dead messages with this cause. See "groups".'
)
flow_name = click.argument("flow", shell_complete=complete_flow)


def read_config(path: Path) -> Config:
    """The flow file, for a command that delivers nothing and so needs few of its secrets."""
    from ..relay.config import load_config

    return load_config(path, secrets=False)


@contextmanager
def operations_on(path: Path) -> Iterator[Operations]:
    from ..relay.admin.operations import Operations

    with Operations(read_config(path)) as operations:
        yield operations
