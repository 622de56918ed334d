"""Checks of a flow file whose every value is of the right kind."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from functools import partial

from ..handling import read_not_before, read_priority
from ..refusal import Refusal
from ..splitting import splitter
from ..templates import Condition, EscapeContext, Template, context_for
from .compiled import reply_condition
from .links import faults_in_links
from .model import Config, Flow, LimitedTable
from .secrets import reveal
from .urls import READS_PART


def faults_across(config: Config) -> Iterator[str]:
    tables: dict[str, LimitedTable] = {
        f"budgets.{name}": one for name, one in config.budgets.items()
    }
    tables |= {f"flows.{name}": one for name, one in config.flows.items()}
    yield from _disagreements(tables)
    yield from faults_in_links(config.flows)
    for where, table in tables.items():
        if isinstance(table, Flow):
            yield from (f"{where}.{fault}" for fault in _steps_that_fail(table))
        internal = isinstance(table, Flow) and table.internal
        if not (table.guarded or table.public or internal or config.listen.loopback):
            fix = "token or secret" if isinstance(table, Flow) else "token"
            yield (
                f"{where}: anyone who reaches {config.listen} could use it. "
                f"Add {fix}, or public = true."
            )
        if (token := reveal(table.token)) and token == reveal(config.admin_token):
            yield f"{where}.token: is also admin_token, which opens everything. Give it its own."


def _steps_that_fail(flow: Flow) -> Iterator[str]:
    costs = flow.cost if isinstance(flow.cost, dict) else {"": flow.cost}
    sources = {"template": flow.template, "key": flow.key, "handshake": flow.handshake}
    sources |= flow.destination_sources()
    sources |= {f"cost.{name}".rstrip("."): one for name, one in costs.items() if type(one) is str}
    steps: dict[str, Callable[[], object]] = {
        key: partial(_try_template, flow, key, source)
        for key, source in sources.items()
        if source is not None
    }
    if split := flow.split:
        steps["split"] = partial(splitter, **split.model_dump())
    if flow.where is not None:
        steps["where"] = partial(Condition, flow.where, flow.namespaces)
    for key, source in flow.handling_sources.items():
        steps[key] = partial(_try_handling, flow, key, source)
    for number, rule in enumerate(flow.http.replies if flow.http else ()):
        steps[f"http.replies.{number}.when"] = partial(reply_condition, rule.when)
    for key, compile_step in steps.items():
        try:
            compile_step()
        except ValueError as error:
            yield f"{key}: {error}"


def _try_handling(flow: Flow, key: str, source: str) -> None:
    constant = Template(source, flow.namespaces).constant
    if constant is None:
        return
    if key in ("supersede", "dedupe.by"):
        raise ValueError('is the same for every message. Read the message, as in "$json.id".')
    try:
        (read_priority if key == "priority" else read_not_before)(constant.strip())
    except Refusal as refusal:
        raise ValueError(refusal.detail.removeprefix(f"{key} ")) from None


def _try_template(flow: Flow, key: str, source: str) -> None:
    roots = ["parts"] if flow.batch and key.startswith(("http.", "email.")) else []
    if key.startswith(("http.url", "http.headers.")):
        template = _compile_secret(source, flow, roots)
        if roots and template.reads_part and flow.key is None:
            raise ValueError(
                "differs from one message to the next, and a batch has only one. Read $parts "
                "in its place, or set key to the value that it reads."
            )
        return template.check(EscapeContext.URL if key == "http.url" else EscapeContext.HEADER)
    template = Template(source, flow.namespaces, *roots)
    if roots and template.reads_part and key != "email.subject":
        raise ValueError(
            "reads one message, and a batch has many. Read $parts, as in $tojson($parts) or "
            "#foreach($part in $parts)$part.json.id#end."
        )
    if key == "handshake" and template.reads_body:
        raise ValueError("answers a GET, which has no body. Read $query or $headers.")
    if key == "email.subject":
        template.check(EscapeContext.SUBJECT)
    elif key == "template" and flow.content_type:
        template.check(context_for(flow.content_type))
    elif key.endswith(".body") and (to := flow.http or flow.email) and to.content_type:
        template.check(context_for(to.content_type))
    return None


def _compile_secret(source: str, flow: Flow, roots: list[str]) -> Template:
    """A credential's own "$" or "#" must not be run as Velocity, or quoted in an error."""
    hint = (
        "A template reads $body, $json, $form, $xpath, $headers or $query. For a plain $ "
        """write \\$ in 'single quotes', or give the value as { env = "NAME" }."""
    )
    try:
        template = Template(source, flow.namespaces, *roots)
    except ValueError as error:
        place = re.match(r"line [0-9]+, column [0-9]+: ", str(error))
        raise ValueError(f"{place[0] if place else ''}is not a valid template. {hint}") from None
    if template.constant is None and not READS_PART.search(source):
        raise ValueError(f'has a "$" or "#" that Velocity would act on. {hint}')
    return template


def _disagreements(tables: dict[str, LimitedTable]) -> Iterator[str]:
    first: dict[str, str] = {}
    for where, table in tables.items():
        if isinstance(table, Flow) and table.to:
            continue
        budget = table.budget if isinstance(table, Flow) else table.name
        other = first.setdefault(budget, where)
        theirs = _terms(tables[other])
        for key, value in _terms(table).items():
            if value != theirs[key]:
                yield (
                    f"{where}.{key}: differs from {other}.{key}, and both spend the budget "
                    f'"{budget}". State the same, or name another budget.'
                )


def _terms(table: LimitedTable) -> dict[str, object]:
    return {
        "limit": set(table.limit),
        "overall": set(table.overall),
        "margin": table.margin,
        "keys": {key: set(limits) for key, limits in table.keys.items()},
    }
