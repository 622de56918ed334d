"""Taking a request whose parts go to several flows: into all of them, or into none."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from ..queue import Draft, Enqueuer, Fate, Receipt
from ..refusal import Refusal
from .expiry import estimate_or_refuse
from .prepared import Prepared


class _Entry(NamedTuple):
    source: int  # which part of the flow above
    flow: str
    id: str | None
    fate: Fate
    eta: float | None = None
    expires_at: float = 0.0


class _Checked(NamedTuple):
    draft: Draft
    etas: Sequence[float | None]
    layout: Sequence[tuple[int, int | None]]  # each source, and its position in the draft if any
    branches: Sequence[_Checked]


def fan_out(enqueuer: Enqueuer, prepared: Prepared) -> Receipt:
    checked = _check(enqueuer, prepared, None)
    _, flows, ids, fates, etas, expiries = map(list, zip(*_add(enqueuer, checked), strict=True))
    now = checked.draft.arrived_at
    return Receipt(ids, fates, etas, [], now, now, expiries=expiries, flows=flows)


def _check(enqueuer: Enqueuer, prepared: Prepared, passed: Mapping[int, int] | None) -> _Checked:
    """`passed` gives the new position of each part above that was not a duplicate."""
    whole, skipped = prepared.submission, set(prepared.submission.skipped)
    numbers = iter(range(len(whole.parts)))
    kept: list[int] = []
    layout: list[tuple[int, int | None]] = []
    for position, source in enumerate(prepared.sources or range(len(whole.parts) + len(skipped))):
        number = None if position in skipped else next(numbers)
        if passed is None or source in passed:
            layout.append(
                (passed[source] if passed else source, None if number is None else len(kept))
            )
            kept += [] if number is None else [number]
    draft = enqueuer.draft(replace(whole, parts=[whole.parts[number] for number in kept]))
    etas: Sequence[float | None] = ()
    if not prepared.branches:
        try:
            ahead, batch = enqueuer.ahead(draft), prepared.inlet.flow.batch
            etas = estimate_or_refuse(draft, prepared.statuses or {}, ahead, batch)
        except Refusal as refusal:
            raise refusal.about(f'The flow "{whole.flow}"') from None
    enqueuer.check(draft)
    onward = {number: at for at, number in enumerate(kept) if draft.fates[at] == "queued"}
    return _Checked(
        draft, etas, layout, [_check(enqueuer, one, onward) for one in prepared.branches]
    )


def _add(enqueuer: Enqueuer, checked: _Checked) -> Iterator[_Entry]:
    draft, flow = checked.draft, checked.draft.submission.flow
    below: dict[int, list[_Entry]] = {}
    if checked.branches:
        for entry in (entry for branch in checked.branches for entry in _add(enqueuer, branch)):
            below.setdefault(entry.source, []).append(entry)
        for position, fate in enumerate(draft.fates):
            if fate != "duplicate":
                draft.ids[position] = next(
                    filter(None, (entry.id for entry in below.get(position, ()))), ""
                )
            elif position in draft.repeats:
                draft.ids[position] = draft.ids[draft.repeats[position]]
        enqueuer.pass_on(draft)
    else:
        enqueuer.add(draft, checked.etas)
    for source, at in checked.layout:
        if at is None:
            yield _Entry(source, flow, None, "skipped")
        elif at in below:
            yield from (entry._replace(source=source) for entry in below[at])
        else:
            eta, ends = checked.etas[at] if checked.etas else None, draft.joins_at(at) + draft.life
            yield _Entry(source, flow, draft.ids[at] or None, draft.fates[at], eta, ends)
