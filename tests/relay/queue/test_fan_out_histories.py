"""Random requests to a flow with `to`, whose branches fill up, are uninstalled and drain."""

import json
import random

import pytest

from sluicegate import StoreUnavailable
from sluicegate.relay.queue.records.unit_of_work import UnitOfWork
from tests.support.relay import LINES, LocalRelay, flow

URL = "http://127.0.0.1:9"
FLOWS = f"""
[flows.top]
{LINES}
dedupe = {{ by = "$json.n", within = "1h" }}
to = ["all", "middle"]

[flows.middle]
where = "$json.n % 2 == 0"
to = ["even", "latest"]

{flow("all", URL, more="max_queue = 12")}
{flow("even", URL, more="max_queue = 7")}
{flow("latest", URL, more='supersede = "$json.of"')}
"""
BRANCHES = {"all": lambda n: True, "even": lambda n: n % 2 == 0, "latest": lambda n: n % 2 == 0}


def stored(queue, name):
    ids = [each.id for each in queue.messages(name, limit=10_000).messages]
    return sorted(json.loads(queue.message(id, body=99).body)["n"] for id in ids)


def cut_short(work):
    """All is written but the commit."""
    work.save_messages()
    raise StoreUnavailable("The store has gone.")


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.slow
async def test_each_part_is_in_every_branch_once_or_in_none(url, clock, tmp_path, seed):
    chance, taken, statuses = random.Random(seed), set(), set()
    async with LocalRelay(tmp_path, f'store = "{url}"\n{FLOWS}', clock) as relay:
        queue = relay.queue
        for name in BRANCHES:
            queue.pause(name)
        for step in range(40):
            numbers = [chance.randrange(step + 9) for _ in range(chance.randint(1, 4))]
            body = "\n".join(json.dumps({"n": n, "of": n % 3}) for n in numbers)
            mishap, name = step % 8, chance.choice(list(BRANCHES))
            with pytest.MonkeyPatch.context() as patch:
                if mishap == 3:
                    patch.setattr(UnitOfWork, "save", cut_short)
                elif mishap == 5:
                    queue.uninstall(name)
                status = (await relay.post("top", body)).status
            if mishap == 5:
                await relay.api("POST", f"/flows/{name}/install")
                queue.pause(name)
            statuses.add(status)
            if status == 202:
                taken.update(numbers)
            elif status == 429:
                queue.purge(chance.choice(["all", "even"]))
            for name, wants in BRANCHES.items():
                assert stored(queue, name) == sorted(filter(wants, taken))
    assert statuses == {202, 404, 429, 503}
