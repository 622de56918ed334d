from tests.support.firefox import ENTER, ESCAPE, firefox
from tests.support.receiver import Reply
from tests.support.relay import LINES, LocalRelay, flow


async def test_an_operator_finds_cancels_replays_and_steers_in_firefox(tmp_path, receiver):
    receiver.script(Reply(422, body="unknown SKU"))
    text = flow("calm", receiver.url) + flow("orders", receiver.url, "1/h", LINES)
    async with LocalRelay(tmp_path, text) as relay, firefox(tmp_path) as page:
        await relay.post("orders", "bad\nfor Ann\nfor Bob")
        await page.goto(relay.url)
        await page.click("#sign-in [name=token]")
        await page.type(relay.admin_token + ENTER)
        await page.wait_for('document.title === "(1) Sluicegate"')
        await page.click("#trouble a", "orders")
        await page.sees("#chart", "1 failed")
        await page.sees("#groups", "422 unknown SKU")

        await page.click("button", "Pause", times=2)
        await page.sees("#why", "orders is paused")
        await page.click("#search input")
        await page.type(f"ann{ENTER}")
        await page.sees("#list-note", "Searched 3 messages")
        await page.click("#messages a")
        await page.click("button", "Cancel message")
        await page.click("button", "Cancel it")
        await page.sees("#message", "cancelled by command")
        await page.wait_for('!document.getElementById("confirm-dialog").open')
        await page.type(ESCAPE)

        await page.click("#groups button", "Replay", times=2)
        await page.click("#confirm-dialog button", "Replay")
        await page.wait_for('!document.querySelector("dialog[open]")')
        await page.click("button", "Change limit")
        await page.sees("#limit-effect", "1/hour")
        await page.type(f"5/s 1,000/hour{ENTER}")
        await page.sees("#limits", "5/s, 1000/hour")
        await page.wait_for('!document.querySelector("dialog[open]")')
        await page.click("button", "Resume")
        await relay.settled("orders", delivered=2, cancelled=1)
        await page.sees("#why", "Nothing is queued.")
        await page.click("button", "Sign out")
        await page.sees("#sign-in")
        assert page.faults == []
    assert sorted(receiver.bodies) == [b"bad", b"bad", b"for Bob"]
