"""When each part is expected to leave, and the refusal of what would only expire."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from ... import Status
from ..config import Batch
from ..eta import batch_size, best_eta, eta, has_learned, learned_eta
from ..part import Part
from ..queue import Ahead, Draft, Load
from ..refusal import Refusal


def estimate_or_refuse(
    draft: Draft, statuses: Mapping[str, Status], ahead: Ahead, batch: Batch | None
) -> list[float | None]:
    """Epoch seconds for each part, or None where there is no telling."""
    parts = draft.submission.parts
    if not batch and _all_may_go_now(draft, statuses, ahead):
        return [draft.arrived_at] * len(parts)
    sizes = _batch_sizes(parts, statuses, batch) if batch else {}
    etas: list[float | None] = [None] * len(parts)
    joining = [position for position, fate in enumerate(draft.fates) if fate == "queued"]
    if len(joining) > 1:
        joining.sort(key=lambda position: -parts[position].handling.priority)
    lines, longest, seconds, last = ahead.lines, 0.0, 0.0, None
    expected = 0.0
    unfilled: dict[str, list[int]] = {}
    for position in joining:
        part, replacing = parts[position], position in draft.replacing
        key, priority = part.key, part.handling.priority
        if not replacing:
            lines += not ahead.keys[key].count
            ahead.keys[key].add(part.cost, 1, priority)
            ahead.budget.add(part.cost, 1, priority)
        line, budget = ahead.keys[key].down_to(priority), ahead.budget.down_to(priority)
        if not batch:
            expected = seconds = eta(statuses[key], line, budget, lines)
            if has_learned(statuses[key]):
                expected = max(seconds, learned_eta(statuses[key], line, budget, lines))
        else:
            size = sizes[key]
            if last != (last := (key, priority, (line.count - 1) // size)) or line.measures:
                batches = statuses[key], line.rebatched(size, 1), budget.rebatched(size, 1), lines
                expected = max(seconds := eta(*batches), learned_eta(*batches))
            unfilled.setdefault(key, []).append(position)
            if line.count % size == 0 or priority > 0:
                del unfilled[key]
        if seconds > longest and not replacing:
            longest = seconds
        if key not in ahead.stopped:
            etas[position] = draft.arrived_at + expected
    for position in (position for waiting in unfilled.values() for position in waiting):
        if batch and (at := etas[position]) is not None:
            etas[position] = max(at, draft.arrived_at + batch.wait.total_seconds())
    if longest >= draft.life:
        _refuse_if_too_many((parts[position] for position in joining), statuses, sizes, draft.life)
        raise Refusal(
            429,
            f"The limit would let this out in {longest:,g} s, but it would expire after "
            f"{draft.life:,g} s. Send it again later.",
            retry_after=longest - draft.life + 0.001,
        )
    together = defaultdict[float, list[Part]](list)
    for position in draft.joins:
        etas[position] = at = draft.joins_at(position)
        together[at].append(parts[position])
    for scheduled in (some for some in together.values() if len(some) > 1):
        _refuse_if_too_many(scheduled, statuses, sizes, draft.life)
    return etas


def _all_may_go_now(draft: Draft, statuses: Mapping[str, Status], ahead: Ahead) -> bool:
    """If the last of each key may, so may the others. False also where that would save nothing."""
    count = len(draft.fates)
    if ahead.stopped or count < 2 * len(ahead.keys) or draft.fates.count("queued") < count:
        return False
    loads, budget = _loads(draft.submission.parts), ahead.budget.copy()
    for key, load in loads.items():
        budget.merge(load)
        load.merge(ahead.keys[key])
    lasts = ((statuses[key], load, budget, budget.count) for key, load in loads.items())
    return not any(eta(*last) or learned_eta(*last) for last in lasts)


def _batch_sizes(
    parts: Sequence[Part], statuses: Mapping[str, Status], batch: Batch
) -> dict[str, int]:
    length = sum(len(part.body or b"") for part in parts) / max(len(parts), 1)
    lines = _loads(part for part in parts if part.body is not None)
    return {key: batch_size(batch, statuses[key], line, length) for key, line in lines.items()}


def _loads(parts: Iterable[Part]) -> Mapping[str, Load]:
    lines = defaultdict[str, Load](Load)
    for part in parts:
        lines[part.key].add(part.cost)
    return lines


def _refuse_if_too_many(
    parts: Iterable[Part], statuses: Mapping[str, Status], sizes: Mapping[str, int], life: float
) -> None:
    """Refuse for good what could not leave in time even from an empty queue."""
    loads, whole = _loads(parts), Load()
    lines = {key: load.rebatched(sizes.get(key, 1), 1) for key, load in loads.items()}
    for line in lines.values():
        whole.merge(line)
    best = max(best_eta(statuses[key], line, whole, len(lines)) for key, line in lines.items())
    if best >= life:
        count = sum(load.count for load in loads.values())
        raise Refusal(
            422,
            f"The limit needs {best:,g} s to let these {count:,} parts out, and they "
            f"expire after {life:,g} s. Send fewer at a time, or raise expire_after.",
        )
