"""Writing shaped requests to the queue, each accepted or refused on its own."""

from __future__ import annotations

from collections.abc import Sequence

from ... import StoreUnavailable
from ..queue import Enqueuer, Full, NotInstalled, Queue, Receipt, Transaction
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
    answers: list[Answer] = []
    for prepared in group:
        try:
            if not (receipt := enqueuer.repeat(prepared.submission)):
                receipt = (fan_out if prepared.branches else _take)(enqueuer, prepared)
                enqueuer.remember(prepared.submission, receipt)
            answers.append(receipt)
        except NotInstalled as error:
            answers.append(Refusal(404, str(error)))
        except Full as error:
            answers.append(Refusal(429, str(error), _RETRY_WHEN_FULL))
        except Refusal as refusal:
            answers.append(refusal)
    return answers


def _take(enqueuer: Enqueuer, prepared: Prepared) -> Receipt:
    draft, batch = enqueuer.draft(prepared.submission), prepared.inlet.flow.batch
    etas = estimate_or_refuse(draft, prepared.statuses or {}, enqueuer.ahead(draft), batch)
    enqueuer.check(draft)
    return enqueuer.add(draft, etas)
