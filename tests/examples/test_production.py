from tests.support.examples import EXAMPLES
from tests.support.receiver import Receiver
from tests.support.relay import LocalRelay
from tests.support.tls import Authority


async def test_the_production_flow_file_relays_and_is_scraped_over_tls(tmp_path):
    trust = Authority(tmp_path).client_context()
    for name in ("admin", "read", "orders", "shop"):
        (tmp_path / f"{name}.token").write_text(f"{name}-secret\n")
    text = (EXAMPLES / "production/sluicegate.toml").read_text()
    with Receiver() as shop:
        for theirs, ours in {
            "0.0.0.0:8443": "127.0.0.1:0",
            "127.0.0.1:8081": "127.0.0.1:0",
            "/var/lib/sluicegate": str(tmp_path),
            "https://shop.example.com": shop.url,
        }.items():
            assert theirs in text
            text = text.replace(theirs, ours)

        def signed_in(name):
            return {"headers": {"Authorization": f"Bearer {name}-secret"}, "ssl": trust}

        async with LocalRelay(tmp_path, text) as relay:
            assert relay.url.startswith("https://")
            assert (await relay.post("orders", b"one", **signed_in("orders"))).status == 202
            await relay.settled("orders", delivered=1)
            scraped = await relay.request("GET", f"{relay.admin_url}/metrics", **signed_in("read"))
    assert shop.received[0].headers["X-Access-Token"] == "shop-secret"
    assert b'sluicegate_arrived_total{flow="orders"} 1.0' in scraped.body
