import json
from datetime import UTC, datetime

from sluicegate.testing import FakeClock
from tests.support.examples import shipped
from tests.support.receiver import Receiver, Reply
from tests.support.relay import LocalRelay, most_within


class Crm(Receiver):
    """Takes up to 100 contacts in a request, all of them or none."""

    def __init__(self, clock):
        super().__init__(self.take, clock=clock)
        self.ids, self.names = {}, {}

    def take(self, request):
        contacts = request.json["inputs"]
        if len(contacts) > 100 or not all("@" in contact["email"] for contact in contacts):
            return Reply(400, body='{"category": "VALIDATION_ERROR"}')
        self.names |= {contact["email"]: contact["name"] for contact in contacts}
        ids = [self.ids.setdefault(each["email"], str(len(self.ids))) for each in contacts]
        return Reply(201, body=json.dumps({"results": [{"id": id} for id in ids]}))


def lines(contacts):
    return "\n".join(json.dumps({"email": email, "name": name}) for email, name in contacts)


async def test_20000_contacts_go_out_100_at_a_time_and_every_id_comes_back(tmp_path, monkeypatch):
    clock = FakeClock(datetime.now(UTC))
    contacts = [(f"c{number}@example.com", "old") for number in range(20_000)]
    contacts[4321] = ("not an address", "old")
    updates = [("c5@example.com", "new"), ("c19999@example.com", "new")]
    monkeypatch.setenv("CRM_TOKEN", "s3cret")
    with Crm(clock.now) as crm, Receiver() as app:
        addresses = {"https://crm.example.com": crm.url, "https://app.example.com": app.url}
        async with LocalRelay(
            tmp_path, shipped("crm_sync/sluicegate.toml", addresses), clock
        ) as relay:
            await relay.post("contacts", lines(contacts))
            await relay.run_for(1)
            await relay.post("contacts", lines(updates))
            await relay.run_for(30)
            assert relay.counts("contacts") == {"delivered": 20_000, "dead": 1, "superseded": 1}
            await relay.run_for(5)
            assert relay.counts("created") == {"delivered": 20_000}

    assert most_within(10, crm.times) == 100
    assert len(crm.received) <= 201 + 14
    assert {email for email, name in crm.names.items() if name == "new"} == set(dict(updates))
    assert {row["email"]: row["crm_id"] for each in app.received for row in each.json} == crm.ids
    assert len(crm.ids) == 19_999
