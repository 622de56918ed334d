import json
from datetime import UTC, datetime, timedelta

from sluicegate.testing import FakeClock
from tests.support.examples import shipped
from tests.support.receiver import Receiver
from tests.support.relay import LocalRelay

MONTH = 30 * 86_400
COUNT = 300


async def test_a_month_of_reminders_each_leave_on_time_across_a_restart(tmp_path):
    start = datetime.now(UTC).replace(microsecond=0)
    clock = FakeClock(start)
    due = {id: (id * 7 % COUNT + 1) * MONTH // COUNT for id in range(COUNT)}

    def lines(ids):
        times = ((id, (start + timedelta(seconds=due[id])).isoformat()) for id in ids)
        return "\n".join(json.dumps({"id": id, "send_at": at}) for id, at in times)

    with Receiver(clock=clock.now) as push:
        text = shipped("reminders/sluicegate.toml", {"https://push.example.com": push.url})
        async with LocalRelay(tmp_path, text, clock) as relay:
            await relay.post("reminders", lines(due))
            due[200] = 60
            await relay.post("reminders", lines([200]))
            await relay.run_for(MONTH / 2)
            await relay.restart()
            await relay.run_for(MONTH / 2 + 1)

    assert len(push.received) == COUNT
    assert {each.json["id"]: round(each.at - start.timestamp()) for each in push.received} == due
