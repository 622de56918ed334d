"""What every client does alike, each against a real server."""

import asyncio
import gzip
import io
import json
import random
import threading
import time
import tracemalloc
from functools import partial
from itertools import pairwise

import pytest

from sluicegate import StoreUnavailable, Throttle, Throttled
from sluicegate.clients._bodies import ahead
from sluicegate.clients._bodies import aiohttp as aiohttp_bodies
from tests.support.api import HANG_UP, Api

REFUSED = (429, {"Retry-After": "30"}, "slow down")


in_real_time = pytest.mark.parametrize(
    "client_for", ["requests", "httpx", "httpx2-async", "aiohttp"], indirect=True
)


@pytest.fixture
def throttle(clock):
    return Throttle("1/10s", clock=clock)


async def test_requests_arrive_at_the_limit(client_for, api, clock):
    client = client_for(Throttle("2/10s", clock=clock))
    for _ in range(5):
        assert await client.send(api.url) == (200, "ok")
    assert api.times == [0, 0, 10, 10, 20]


async def test_a_redirect_spends_a_permit(client_for, api, throttle):
    api.script = [(302, {"Location": "/b"}, ""), (307, {"Location": "/c"}, "")]
    assert await client_for(throttle).send(f"{api.url}/a") == (200, "ok")
    assert [(each.at, each.path) for each in api.arrivals] == [(0, "/a"), (10, "/b"), (20, "/c")]


async def test_a_429_is_resent_after_its_time_with_the_same_body(client_for, api, throttle):
    api.script = [REFUSED, (429, {"Retry-After": "1"}, "")]
    assert await client_for(throttle).send(api.url, "POST", b"order") == (200, "ok")
    assert api.times == [0, 30, 40]
    assert [each.body for each in api.arrivals] == [b"order"] * 3


async def test_a_spent_resource_holds_up_only_its_own_requests(client_for, api, clock):
    def says(resource, remaining):
        fields = {"Resource": resource, "Remaining": str(remaining), "Reset": "60"}
        return 200, {f"X-RateLimit-{name}": value for name, value in fields.items()}, ""

    api.script = [says("search", 1), says("core", 99), (200, {}, ""), says("core", 98)]
    client = client_for(Throttle("100/s", clock=clock))
    for path in "search/a", "repos/a", "search/b", "repos/b", "search/c?key=other", "search/c":
        await client.send(f"{api.url}/{path}")
    assert api.times == [0, 0, 0, 0, 0, 60]


async def test_a_429_with_no_time_is_resent_ever_later(client_for, api, clock):
    api.script = [(429, {}, "")] * 3
    assert await client_for(Throttle("100/s", clock=clock)).send(api.url) == (200, "ok")
    gaps = [later - sooner for sooner, later in pairwise(api.times)]
    assert all(gap >= least for gap, least in zip(gaps, [0.499, 0.999, 1.999], strict=True))


@pytest.mark.parametrize(("options", "sent"), [({}, 4), ({"resends": 0}, 1)])
async def test_the_last_429_is_returned_and_still_pauses(client_for, api, throttle, options, sent):
    api.answer = lambda _: REFUSED
    assert await client_for(throttle, **options).send(api.url) == (429, "slow down")
    assert len(api.arrivals) == sent
    assert throttle.status().retry_after == pytest.approx(30)


async def test_a_streamed_body_is_not_resent(client_for, api, throttle):
    api.script = [REFUSED]
    client = client_for(throttle)
    assert await client.send(api.url, "POST", client.stream(b"a", b"b")) == (429, "slow down")
    assert [each.body for each in api.arrivals] == [b"ab"]


async def test_an_upload_is_resent_whole(client_for, api, throttle, tmp_path):
    api.script = [REFUSED]
    (path := tmp_path / "report").write_bytes(b"figures" * 30_000)
    with path.open("rb") as file:
        assert await client_for(throttle).send(api.url, "POST", file=file) == (200, "ok")
    first, second = api.arrivals
    assert first.body == second.body
    assert path.read_bytes() in second.body


@pytest.mark.parametrize("client_for", ["requests", "aiohttp"], indirect=True)
async def test_a_file_body_is_resent_from_where_it_stood(client_for, api, throttle):
    api.script = [REFUSED]
    file = io.BytesIO(b"skip:keep")
    file.seek(5)
    assert await client_for(throttle).send(api.url, "PUT", file) == (200, "ok")
    assert [each.body for each in api.arrivals] == [b"keep"] * 2


@pytest.mark.parametrize("client_for", ["httpx", "httpx2"], indirect=True)
async def test_a_file_body_that_httpx_cannot_rewind_is_not_resent(client_for, api, throttle):
    api.script = [REFUSED]
    assert await client_for(throttle).send(api.url, "PUT", io.BytesIO(b"a")) == (429, "slow down")


@pytest.mark.parametrize(
    "reply",
    [
        (200, {"RateLimit": '"hour";r=0;t=45'}, ""),
        (500, {"RateLimit": '"hour";r=0;t=45'}, ""),
        (503, {"Retry-After": "45"}, ""),
        (429, {"Retry-After": "45", "x-should-retry": "false"}, ""),
    ],
    ids=lambda reply: reply[0],
)
async def test_other_signals_are_returned_and_hold_the_next_request(
    client_for, api, throttle, reply
):
    api.script = [reply]
    client = client_for(throttle)
    assert await client.send(api.url, "POST", b"order") == (reply[0], "")
    await client.send(api.url)
    assert api.times == [0, 45]


THROTTLED = {
    "errors": [{"message": "Throttled", "extensions": {"code": "THROTTLED"}}],
    "extensions": {
        "cost": {
            "requestedQueryCost": 1000,
            "throttleStatus": {
                "maximumAvailable": 1000,
                "currentlyAvailable": 100,
                "restoreRate": 20,
            },
        }
    },
}
TOO_FAST = {"message": "You have exceeded a secondary rate limit."}
NO_CREDIT = {"error": {"type": "insufficient_quota", "code": "insufficient_quota"}}
GZIP = {"Content-Encoding": "gzip"}


def packed(value):
    return gzip.compress(json.dumps(value).encode())


def in_chunks(body, size=7):
    return (body[at : at + size] for at in range(0, len(body), size))


@pytest.mark.parametrize(
    ("method", "reply", "pause"),
    [
        ("POST", lambda: (200, {}, THROTTLED), 45),
        ("POST", lambda: (200, GZIP, in_chunks(packed(THROTTLED))), 45),
        ("POST", lambda: (403, {}, TOO_FAST), 60),
        ("POST", lambda: (403, GZIP, packed(TOO_FAST)), 60),
        ("POST", lambda: (403, GZIP, in_chunks(packed(TOO_FAST))), 60),
        ("POST", lambda: (403, {"X-RateLimit-Remaining": "0", "X-RateLimit-Reset": "45"}, ""), 45),
        ("PUT", lambda: (503, {"Retry-After": "45"}, ""), 45),
    ],
)
async def test_any_slow_down_is_resent(client_for, api, throttle, method, reply, pause):
    api.script = [reply()]
    assert await client_for(throttle).send(f"{api.url}/graphql.json", method, b"{}") == (200, "ok")
    assert api.times == [0, pause]


@pytest.mark.parametrize(
    "reply",
    [
        (429, {"Retry-After": "3600"}, NO_CREDIT),
        (200, {}, {"ok": False, "error": "invalid_auth"}),
        (200, {}, {"ok": False, "error": "channel_not_found"}),
        (502, {"Retry-After": "3600"}, ""),
    ],
)
async def test_any_other_refusal_is_returned_at_once_with_no_pause(client_for, api, clock, reply):
    api.script = [reply]
    throttle = Throttle("100/s", clock=clock)
    assert await client_for(throttle).send(api.url) == (reply[0], reply[2])
    assert (api.times, throttle.status().retry_after) == ([0], 0)


async def test_a_success_that_echoes_a_refusal_is_not_resent(client_for, api, throttle):
    api.answer = lambda arrival: (200, {}, json.loads(arrival.body))
    body = json.dumps(THROTTLED, indent=1).encode()
    assert await client_for(throttle).send(api.url, "POST", body) == (200, THROTTLED)
    assert api.times == [0]


async def test_read_bodies_false_goes_by_status_and_headers(client_for, api, throttle):
    api.script = [(403, {}, TOO_FAST), (429, {}, NO_CREDIT)]
    client = client_for(throttle, read_bodies=False)
    assert await client.send(api.url) == (403, TOO_FAST)
    assert await client.send(api.url) == (200, "ok")


@pytest.mark.parametrize("status", [200, 400])
@pytest.mark.parametrize("numbers", [10, 30_000])
@pytest.mark.slow
async def test_a_body_that_was_looked_into_reaches_the_caller_whole(
    client_for, api, throttle, status, numbers
):
    value = random.Random(1).sample(range(10**9), numbers)
    plain = json.dumps(value).encode()
    api.script = [
        (status, {}, plain),
        (status, {}, in_chunks(plain, 999)),
        (status, GZIP, packed(value)),
        (status, GZIP, in_chunks(packed(value), 999)),
    ]
    connections = []
    api.on_connect = lambda: connections.append(1)
    client = client_for(throttle)
    for _ in range(4):
        assert await client.send(f"{api.url}/graphql") == (status, value)
    assert len(connections) == 1


@pytest.mark.parametrize("status", [200, 400])
@pytest.mark.slow
async def test_a_body_that_unpacks_to_far_more_is_not_unpacked_to_be_read(
    client_for, api, throttle, status
):
    api.script = [(status, GZIP, gzip.compress(b" " * 40_000_000))]
    client = client_for(throttle)
    tracemalloc.start()
    try:
        async with client.opened(api.url) as (seen, _):
            assert seen == status
            assert tracemalloc.get_traced_memory()[1] < 8_000_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("status", "content_type"),
    [
        (200, "application/json"),
        (200, "text/plain"),
        (200, "text/event-stream"),
        (500, "text/event-stream"),
        (500, "application/x-ndjson"),
    ],
)
async def test_a_stream_is_not_waited_for(
    client_for, api, throttle, status, content_type, monkeypatch
):
    set_patience(monkeypatch, 60)
    returned, in_time = threading.Event(), []

    def late():
        in_time.append(returned.wait(20))
        yield b"first"

    api.script = [(status, {"Content-Type": content_type}, late())]
    async with client_for(throttle).opened(api.url) as (seen, read):
        returned.set()
        assert (seen, await read(), in_time) == (status, b"first", [True])


@in_real_time
@pytest.mark.slow
async def test_a_refusal_that_trickles_without_end_is_handed_over(client_for, api, throttle):
    returned = threading.Event()
    api.script = [(500, {}, (b" " for _ in iter(partial(returned.wait, 0.05), True)))]
    async with client_for(throttle).opened(api.url) as (status, read):
        returned.set()
        assert (status, (await read()).strip()) == (500, b"")


@pytest.mark.parametrize("status", [200, 400])
@pytest.mark.parametrize("then", ["read", "close"])
@pytest.mark.slow
async def test_a_small_body_that_goes_silent_is_handed_over_with_no_timeout_set(
    client_for, api, throttle, status, then, monkeypatch
):
    set_patience(monkeypatch, 0.05)
    returned, in_time = threading.Event(), []

    def stalling():
        yield b"fir"
        in_time.append(returned.wait(20))
        yield b"st"

    api.script = [(status, {"Content-Length": 5}, stalling())]
    client = client_for(throttle)
    reply = await client.open(api.url)
    if then == "close":
        await client.close(reply)
    assert in_time == []
    returned.set()
    if then == "read":
        assert await client.read(reply) == b"first"


async def test_a_refusal_whose_body_stalls_is_read_by_its_status(
    client_for, api, throttle, monkeypatch
):
    set_patience(monkeypatch, 0.05)
    resent = threading.Event()
    api.script = [(429, {"Retry-After": "30"}, (b" " for _ in iter(resent.wait, True)))]
    assert await client_for(throttle).send(api.url) == (200, "ok")
    resent.set()
    assert api.times == [0, 30]


@pytest.mark.parametrize(
    ("path", "sent", "headers"),
    [
        ("/v2", b'{"variables": {}, "query": "\\n mutation { add }"}', {}),
        ("/v2", b'{"extensions": {"persistedQuery": {"version": 1}}}', {}),
        ("/v2?query=%7Bme%7D", b"", {}),
        ("/v2", b"", {"Content-Type": "application/graphql-response+json"}),
        ("/chat.postMessage", b"", {"X-Slack-Req-Id": "1"}),
    ],
)
async def test_a_slow_down_in_a_chunked_success_is_seen_at_any_address(
    client_for, api, throttle, path, sent, headers
):
    refusal = {"ok": False, "error": "ratelimited"} if "chat" in path else THROTTLED
    api.script = [(200, headers, in_chunks(json.dumps(refusal).encode()))]
    assert await client_for(throttle).send(api.url + path, "POST", sent) == (200, "ok")


async def test_a_small_refusal_is_read_for_a_caller_who_streams_and_left_for_them(
    client_for, api, throttle
):
    api.script = [(429, {}, NO_CREDIT)]
    async with client_for(throttle).opened(api.url) as (status, read):
        assert (status, json.loads(await read())) == (429, NO_CREDIT)


async def test_a_broken_body_is_the_callers_to_find_and_its_status_still_counts(
    client_for, api, throttle
):
    api.script = [(429, {"Retry-After": "30"}, iter([b'{"a', HANG_UP])) for _ in range(2)]
    client = client_for(throttle, resends=1)
    with pytest.raises(client.body_error):
        await client.send(api.url)
    assert api.times == [0, 30]
    assert throttle.status().retry_after == pytest.approx(30)


async def test_a_body_that_does_not_unpack_is_read_by_its_status(client_for, api, throttle):
    api.script = [(429, {"Retry-After": "30", **GZIP}, b"not gzip")]
    assert await client_for(throttle).send(api.url) == (200, "ok")


async def test_key_and_cost_may_be_functions_of_the_request(client_for, api, clock):
    throttle = Throttle("100 tokens/minute", clock=clock)
    client = client_for(
        throttle,
        key=lambda request: str(request.url)[-1],
        cost=lambda request: {"tokens": int(request.headers["Content-Length"])},
    )
    await client.send(f"{api.url}/a", "POST", b"x" * 70)
    await client.send(f"{api.url}/b", "POST", b"x" * 70)
    await client.send(f"{api.url}/a", "POST", b"x" * 30)
    await client.send(f"{api.url}/a", "POST", b"x")
    assert api.times == [0, 0, 0, 60]


async def test_a_request_of_higher_priority_goes_first(client_for, api):
    throttle = Throttle("100/s", concurrency=1)
    client = client_for(throttle, priority=lambda request: int(str(request.url)[-1]))
    sends = []
    async with throttle.permit():
        for path in ("a0", "b5", "c0", "d9"):
            sends.append(asyncio.create_task(client.send(f"{api.url}/{path}")))
            while throttle.status().waiting < len(sends):
                await asyncio.sleep(0.001)
    await asyncio.gather(*sends)
    assert [each.path for each in api.arrivals] == ["/d9", "/b5", "/a0", "/c0"]


async def test_a_429_pauses_its_own_key_alone(client_for, api, throttle):
    api.script = [REFUSED]
    await client_for(throttle, key="a", resends=0).send(api.url)
    assert throttle.status("a").retry_after == pytest.approx(30)
    assert throttle.allow("b")


async def test_throttled_reaches_the_caller(client_for, api, throttle):
    client = client_for(throttle, wait=5)
    await client.send(api.url)
    with pytest.raises(Throttled) as caught:
        await client.send(api.url)
    assert caught.value.retry_after == pytest.approx(10)
    assert len(api.arrivals) == 1


async def test_a_resend_that_would_outlast_wait_raises_throttled(client_for, api, throttle):
    api.script = [REFUSED]
    with pytest.raises(Throttled) as caught:
        await client_for(throttle, wait=20).send(api.url)
    assert caught.value.retry_after == pytest.approx(30)


async def test_a_dropped_connection_keeps_its_margin(client_for, api, throttle):
    api.script = [HANG_UP]
    client = client_for(throttle)
    with pytest.raises(client.connection_error):
        await client.send(api.url, "POST", b"order")
    await client.send(api.url)
    assert api.times == [0, 11]


async def test_a_slow_connection_does_not_bring_arrivals_closer(
    client_for, tls_api, throttle, clock
):
    delays = [5]
    tls_api.on_connect = lambda: delays and clock.advance(delays.pop())
    client = client_for(throttle)
    await client.send(tls_api.url)
    await client.send(tls_api.url)
    assert tls_api.times == [5, 15]


async def test_throttled_after_connecting_is_not_a_connection_error(
    client_for, tls_api, throttle, clock
):
    def connect_into_a_pause():
        clock.advance(5)
        throttle.pause(100)

    tls_api.on_connect = connect_into_a_pause
    with pytest.raises(Throttled):
        await client_for(throttle, wait=20).send(tls_api.url)
    assert tls_api.arrivals == []


@in_real_time
@pytest.mark.slow
async def test_a_connection_that_closes_while_confirm_waits_is_opened_again(client_for, ca):
    throttle = Throttle("1/h", margin=0.1)

    def connect_into_a_pause():
        api.on_connect = lambda: None
        time.sleep(0.1)
        throttle.pause(2)
        return HANG_UP

    with Api(ca=ca) as api:
        api.on_connect = connect_into_a_pause
        client, start = client_for(throttle, wait=60), time.monotonic()
        assert await client.send(api.url, "POST", client.stream(b"a", b"b")) == (200, "ok")
    (arrival,) = api.arrivals
    assert arrival.body == b"ab"
    assert arrival.at >= start + 2


@in_real_time
@pytest.mark.slow
async def test_many_at_once_over_slow_connections_never_pass_the_limit(client_for, ca):
    delays = [1.3] * 3
    with Api(ca=ca) as api:
        api.on_connect = lambda: delays and time.sleep(delays.pop())
        client = client_for(Throttle("3/500ms", margin=1))
        replies = await asyncio.gather(*(client.send(api.url) for _ in range(6)))
    assert replies == [(200, "ok")] * 6
    assert api.most_within(0.5) <= 3


async def test_a_reply_is_returned_when_the_store_fails_after_it(client_for, api, clock):
    class Failing(Throttle):
        def obey(self, *_, **__):
            raise StoreUnavailable("The store is down.")

        async def aobey(self, *_, **__):
            self.obey()

    api.script = [(201, {}, "made"), REFUSED]
    client = client_for(Failing("1/10s", clock=clock))
    assert await client.send(api.url, "POST", b"order") == (201, "made")
    assert await client.send(api.url) == (429, "slow down")


@pytest.mark.parametrize(
    "options",
    [
        {"resends": -1},
        {"resends": 1.5},
        {"cost": 0},
        {"cost": 2},
        {"wait": -1},
        {"key": []},
        {"read_bodies": "no"},
        {"priority": "high"},
    ],
)
async def test_a_wrong_argument_is_named_at_once(client_for, throttle, options):
    with pytest.raises((TypeError, ValueError), match=f"(?i){next(iter(options))}"):
        client_for(throttle, **options)


async def test_a_wrong_cost_from_a_function_sends_and_spends_nothing(client_for, api, throttle):
    with pytest.raises(ValueError, match="cost"):
        await client_for(throttle, cost=lambda request: 0).send(api.url)
    assert api.arrivals == []
    assert throttle.allow()


async def test_a_limit_in_place_of_a_throttle_is_refused(client_for):
    with pytest.raises(TypeError, match='Throttle\\("5/s"\\)'):
        client_for("5/s")


def set_patience(monkeypatch, seconds):
    for module in (ahead, aiohttp_bodies):
        monkeypatch.setattr(module, "PATIENCE", seconds)
