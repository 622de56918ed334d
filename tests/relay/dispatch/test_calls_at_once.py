"""The limit "N at once" in a flow, and for permits over HTTP."""

import asyncio
from contextlib import closing

from sluicegate import Throttle
from tests.support.receiver import HANG, Receiver
from tests.support.relay import LINES, LocalRelay, flow, until

BUDGET = '[budgets.b]\nlimit = "1 at once"'


async def ask(relay, **fields):
    return await relay.request("POST", "/budgets/b/permits", json=fields)


async def test_a_flow_fills_the_places_of_each_key_and_of_all_and_never_more(tmp_path):
    inside, seen = [], []

    async def slowly(request):
        inside.append(request.body)
        seen.append((inside.count(request.body), len(inside)))
        await asyncio.sleep(0.03)
        inside.remove(request.body)
        return 200

    more = LINES + 'key = "$body"\noverall = "3 at once"\ncost = 5\nkeys.b = "1 at once"'
    with Receiver(slowly) as receiver:
        async with LocalRelay(tmp_path, flow("f", receiver.url, "2 at once", more)) as relay:
            await relay.request("POST", "/flows/f", data="a\n" * 15 + "b\nc\n" * 5)
            await until(lambda: relay.counts("f") == {"delivered": 25})
    assert [*map(max, zip(*seen, strict=True))] == [2, 3]


async def test_a_flow_waits_for_the_place_of_another_program_and_says_why(tmp_path):
    with Receiver(HANG) as receiver:
        text = 'shutdown_timeout = "10ms"\n' + flow("f", receiver.url, "1 at once")
        async with LocalRelay(tmp_path, text) as relay:
            with closing(Throttle("1 at once", store=relay.store, name="f")) as other:
                async with other.permit():
                    await relay.request("POST", "/flows/f", data="x")
                    await asyncio.sleep(0.3)
                    (report,) = (await relay.api("GET", "/flows")).json["flows"]
                    assert "The limit 1 at once is reached." in report["waiting"]["text"]
                    assert (await relay.api("GET", "/flows/f/activity")).json["limit"] is None
                    assert not receiver.received
                await receiver.arrivals(1)
                assert not other.status().remaining
                await relay.stop()
                assert other.status().remaining
                await relay.start()


async def test_a_permit_keeps_its_place_until_its_reply_is_reported(tmp_path):
    async with LocalRelay(tmp_path, BUDGET) as relay:
        id = (await ask(relay)).json["id"]
        assert (await ask(relay, wait=0.05)).status == 429
        assert (await ask(relay, key="other")).status == 200
        await relay.request("POST", f"/budgets/b/permits/{id}", json={"status": 200})
        assert (await ask(relay)).status == 200


async def test_a_permit_that_is_never_reported_loses_its_place_after_its_lease(tmp_path):
    async with LocalRelay(tmp_path, BUDGET) as relay:
        began = asyncio.get_running_loop().time()
        assert (await ask(relay, lease=0.3)).status == (await ask(relay, wait=20)).status == 200
        assert asyncio.get_running_loop().time() - began >= 0.3
        for wrong in 0, 3601, "5s", True:
            assert (await ask(relay, lease=wrong)).status == 422
