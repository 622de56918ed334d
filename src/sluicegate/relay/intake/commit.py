"""Writing shaped requests to the queue, each accepted or refused on its own."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby

from ... import StoreUnavailable
from ..part import PLAIN
from ..queue import Enqueuer, Full, NotInstalled, Queue, Receipt, Submission, Transaction
from ..refusal import Refusal
from .expiry import estimate_or_refuse
from .fan_out import fan_out
from .prepared import Prepared, read_limits

_RETRY_WHEN_FULL = 5.0

Answer = Receipt | Exception


def flows_of(group: Sequence[Prepared]) -> set[str]:
    return {each.submission.flow for prepared in group for each in prepared.tree()}


def commit(queue: Queue, group: Sequence[Prepared]) -> Sequence[Answer]:
    """Commit these together. Each answer is a receipt, or the error for that one alone."""
    try:
        read_limits(group)
        with queue.write(flows_of(group)) as transaction:
            return enqueue(transaction, group)
    except StoreUnavailable:
        raise
    except Exception as error:
        return [error] if len(group) == 1 else [commit(queue, [one])[0] for one in group]


def commit_large(queue: Queue, prepared: Prepared) -> Answer:
    read_limits([prepared])
    return queue.rehearse(flows_of([prepared]), lambda write: enqueue(write, [prepared])[0])


def enqueue(transaction: Transaction, group: Sequence[Prepared]) -> list[Answer]:
    enqueuer = transaction.enqueuer([each.submission for one in group for each in one.tree()])
    answers: dict[int, Answer] = {}
    by_flow = sorted(group, key=lambda each: each.submission.flow)
    for likeness, alike in groupby(by_flow, _likeness):
        some = list(alike)
        together = _take_together(enqueuer, some) if likeness and len(some) > 1 else []
        each_alone = (_answer(enqueuer, prepared) for prepared in some)
        answers.update(zip(map(id, some), together or each_alone, strict=True))
    return [answers[id(prepared)] for prepared in group]


def _likeness(prepared: Prepared) -> object:
    """None for a request whose answer may depend on whether it is taken alone."""
    if prepared.branches or prepared.submission.idempotency_key is not None:
        return None
    for part in prepared.submission.parts:
        if part.handling is not PLAIN:
            return None
    return prepared.inlet, id(prepared.statuses)


def _take_together(enqueuer: Enqueuer, some: Sequence[Prepared]) -> list[Answer]:
    """As one request, which is quicker. If that is refused, nothing is taken or answered."""
    first, parts = some[0], [part for each in some for part in each.submission.parts]
    whole = Prepared(first.inlet, Submission(first.inlet.name, parts), statuses=first.statuses)
    try:
        taken = _take(enqueuer, whole)
    except (NotInstalled, Full, Refusal):
        return []
    receipts, end, times = list[Answer](), 0, (taken.arrived_at, taken.expires_at)
    for each in some:
        own = slice(end, end := end + len(each.submission.parts))
        skipped = each.submission.skipped
        receipts.append(
            Receipt(taken.ids[own], taken.states[own], taken.etas[own], skipped, *times)
        )
    return receipts


def _answer(enqueuer: Enqueuer, prepared: Prepared) -> Answer:
    try:
        if not (receipt := enqueuer.repeat(prepared.submission)):
            receipt = (fan_out if prepared.branches else _take)(enqueuer, prepared)
            enqueuer.remember(prepared.submission, receipt)
    except NotInstalled as error:
        return Refusal(404, str(error))
    except Full as error:
        return Refusal(429, str(error), _RETRY_WHEN_FULL)
    except Refusal as refusal:
        return refusal
    return receipt


def _take(enqueuer: Enqueuer, prepared: Prepared) -> Receipt:
    draft, batch = enqueuer.draft(prepared.submission), prepared.inlet.flow.batch
    etas = estimate_or_refuse(draft, prepared.statuses or {}, enqueuer.ahead(draft), batch)
    enqueuer.check(draft)
    return enqueuer.add(draft, etas)
