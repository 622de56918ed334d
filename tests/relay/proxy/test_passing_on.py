"""What reaches the upstream, what comes back, and what never does."""

import asyncio
import gzip
import json

import pytest

from sluicegate.relay.config import ConfigError, parse_config
from tests.relay.proxy.conftest import figures, head, raw, table
from tests.support.cli import Cli
from tests.support.oauth import TokenServer
from tests.support.receiver import Receiver, Reply

URL = "http://127.0.0.1:9"


@pytest.mark.parametrize(
    "rest",
    [
        "",
        "/",
        "?a=1",
        "/a%2Fb/%7e%C3%A9?q=a+b%20c&q=%26&e=",
        "//x.example/a",
        "/a/./b",
        "/a..b/%0A",
        "/a;v=1,2@:[]",
    ],
)
async def test_the_path_and_query_go_on_as_they_were_written(start, upstream, rest):
    async with start() as relay:
        assert (await raw(relay, head(f"/proxies/p{rest}"))).startswith(b"HTTP/1.1 200")
    assert upstream.received[0].path == f"/v3{rest}"


@pytest.mark.parametrize(
    "target",
    [
        *(f"/proxies/p/{path}" for path in ("..", "../a", "%2e%2E/a", "a/..%2f..%2fb", "..;/a")),
        *(f"/proxies/p/{path}" for path in ("..\\a", "%252e%252e/a", "..%20/a", "..%00")),
        "/proxies/%70/a", "http://127.0.0.1:9/proxies/p/a", "/proxies/p@127.0.0.1:9/a",
    ],
)  # fmt: skip
async def test_no_path_leads_out_of_the_upstream(start, upstream, target):
    async with start() as relay:
        assert (await raw(relay, head(target)))[9:12] in (b"400", b"404")
    assert not upstream.received


async def test_only_end_to_end_headers_pass_and_repeated_ones_stay_apart(start, upstream):
    upstream.answer = Reply(
        200,
        [("Set-Cookie", "a=1"), ("Set-Cookie", "b=2"), ("Connection", "X-Hop"), ("X-Hop", "1"),
         ("Keep-Alive", "timeout=5"), ("Strict-Transport-Security", "max-age=9")],
    )  # fmt: skip
    more = 'token = "s3cret"\nheaders.X-Key = "added"\nheaders.X-For = "$method $path"'
    sent = (
        "Sluicegate-Token: s3cret\r\nAuthorization: Bearer mine\r\nX-A: 1\r\nX-A: 2\r\n"
        "x-key: forged\r\n"
        "Connection: X-Hop, X-Key\r\nX-Hop: 1\r\nTE: trailers\r\nProxy-Authorization: a\r\n"
        "X-Forwarded-Host: a.example\r\nX-Original-URL: /admin\r\n"
        "Accept-Encoding: br, gzip;q=0.5\r\n"
    )
    async with start(more=more) as relay:
        for _ in range(2):
            answer = (await raw(relay, head("/proxies/p/a?b", more=sent))).decode().lower()
    assert sorted(upstream.received[1].headers.items()) == [
        ("Accept-Encoding", "gzip;q=0.5"), ("Authorization", "Bearer mine"),
        ("Host", upstream.url.removeprefix("http://")), ("Via", "1.1 sluicegate"),
        ("X-A", "1"), ("X-A", "2"), ("X-For", "GET /a"), ("X-Key", "added"),
    ]  # fmt: skip
    assert "set-cookie: a=1\r\nset-cookie: b=2\r\n" in answer
    assert "content-security-policy: sandbox" in answer
    assert not any(name in answer for name in ("x-hop", "keep-alive", "strict-transport"))


@pytest.mark.parametrize(
    ("method", "reply", "length"),
    [
        ("HEAD", Reply(200, body=b"12345"), "5"),
        ("DELETE", Reply(204), None),
        ("GET", Reply(304, {"ETag": '"a"'}), None),
        ("PROPFIND", Reply(200), "0"),
    ],
)
async def test_a_reply_with_no_body_leaves_the_connection_usable(
    start, upstream, method, reply, length
):
    upstream.script(reply, Reply(200, body="next"))
    async with start() as relay:
        first, second = (
            await relay.request(method, "/proxies/p/a"),
            await relay.request("GET", "/proxies/p/a"),
        )
    assert (first.status, first.body, first.headers.get("Content-Length")) == (
        reply.status,
        b"",
        length,
    )
    assert (second.body, upstream.received[0].peer) == (b"next", upstream.received[1].peer)


@pytest.mark.parametrize("size", [10, 3_000_000])
@pytest.mark.parametrize("chunked", [None, True])
async def test_compressed_bodies_pass_untouched(start, upstream, size, chunked):
    packed = gzip.compress(b"x" * size, 0)
    kind = {"Content-Encoding": "gzip", "Content-Type": "application/json"}
    upstream.answer = lambda request: Reply(200, kind, packed)
    async with start() as relay:
        options = {"data": packed, "chunked": chunked, "auto_decompress": False}
        answer = await relay.request("PUT", "/proxies/p/a", headers=kind, **options)
    assert (answer.body, answer.headers["Content-Encoding"]) == (packed, "gzip")
    assert upstream.bodies == [packed]


@pytest.mark.parametrize(
    ("link", "seen"),
    [
        ("{up}/v3/a?page=2#x", "{own}/a?page=2#x"),
        ("{up}/v3", "{own}"),
        ("/v3/a%2Fb", "{own}/a%2Fb"),
        ("?page=2", "{own}/list?page=2"),
        ("/v30/a", "{up}/v30/a"),
        ("{up}.example/v3/a", "{up}.example/v3/a"),
        ("https://cdn.example/v3/a", "https://cdn.example/v3/a"),
        ("mailto:a@b.example", "mailto:a@b.example"),
    ],
)
async def test_links_to_the_upstream_lead_back_through_the_proxy(start, upstream, link, seen):
    links = '<{0}>; rel="next"; title="<{1}/v3>", <{0}>; rel="last"'
    link = link.format(up=upstream.url)
    upstream.answer = Reply(302, {"Location": link, "Link": links.format(link, upstream.url)})
    async with start() as relay:
        answer = await relay.request("GET", "/proxies/p/list", allow_redirects=False)
        assert answer.status == 302, answer.body
        seen = seen.format(up=upstream.url, own=f"{relay.url}/proxies/p")
    assert (answer.headers["Location"], answer.headers["Link"]) == (
        seen,
        links.format(seen, upstream.url),
    )
    assert len(upstream.received) == 1


@pytest.mark.parametrize(
    ("method", "more", "status"),
    [
        ("TRACE", "", 501),
        ("POST", "X-HTTP-Method-Override: trace\r\n", 501),
        ("GET", "Upgrade: WebSocket\r\n", 501),
        ("GET", "Sec-Fetch-Site: cross-site\r\n", 403),
        ("GET", "Origin: https://a.example\r\n", 403),
        ("GET", "Via: 1.1 sluicegate\r\n" * 5, 508),
    ],
)
async def test_what_must_not_go_on_gets_a_clear_refusal(start, upstream, method, more, status):
    async with start() as relay:
        fields, _, body = (await raw(relay, head("/proxies/p/a", method, more))).partition(
            b"\r\n\r\n"
        )
        assert (json.loads(body)["status"], b"problem+json" in fields) == (status, True)
        assert (upstream.received, (await figures(relay))["admitted"]) == ([], 0)


async def test_an_offer_of_http2_is_passed_over(start, upstream):
    more = "Connection: Upgrade\r\nUpgrade: h2c\r\nContent-Length: 2\r\n"
    async with start() as relay:
        assert (await raw(relay, head("/proxies/p/a", "POST", more) + "{}"))[9:12] == b"200"
    assert (upstream.bodies, "Upgrade" in upstream.received[0].headers) == ([b"{}"], False)


async def test_a_proxy_with_its_own_port_is_served_only_there_and_needs_its_token(start, upstream):
    async with start(more='listen = "127.0.0.1:0"\ntoken = "s3cret"') as relay:
        own, token = relay.relay.proxy_urls["p"], {"Sluicegate-Token": "s3cret"}
        calls = [
            (f"{own}/healthz", token),
            (own, {"Authorization": "Bearer s3cret"}),
            ("/proxies/p/a", token),
        ]
        assert [(await relay.request("GET", u, headers=h)).status for u, h in calls] == [
            200,
            401,
            404,
        ]
        assert not await relay.reload(relay.text.replace('listen = "127.0.0.1:0"\ntoken', "token"))
    assert [each.path for each in upstream.received] == ["/v3/healthz"]


async def test_an_oauth_token_is_added_and_renewed_once_it_is_refused(start):
    with TokenServer() as tokens, Receiver(tokens.protect) as api:
        async with start(url=api.url, more=f"public = true\n{tokens.toml}") as relay:
            first = await relay.request("GET", "/proxies/p/a")
            tokens.revoke()
            later = [await relay.request("GET", "/proxies/p/a") for _ in range(2)]
    assert [each.status for each in (first, *later)] == [200, 401, 200]


@pytest.mark.parametrize("key", ["$headers.Authorization", "$query.key", "$headers", "$path"])
async def test_a_key_made_from_a_credential_shows_nowhere(start, upstream, tmp_path, caplog, key):
    caplog.set_level("DEBUG", "sluicegate")
    secret = "s3cretS3cretS3cretS3cret"
    upstream.script(Reply(None), Reply(None))
    async with start("3/hour", f'key = "{key}"\nwait = "0s"') as relay:

        async def call(secret):
            path, headers = f"/proxies/p/{secret}?key={secret}", {"Authorization": secret}
            return await relay.request("GET", path, headers=headers)

        answers = [await call(each) for each in (secret, secret, secret + "2", secret)]
        assert [each.status for each in answers] == [502, 200, 200, 429]
        await figures(relay)
        metrics = await relay.request(
            "GET", "/metrics", headers={"Authorization": f"Bearer {relay.admin_token}"}
        )
        shown = await asyncio.to_thread(Cli(relay.path), "status", "--json")
        stored = b"".join(file.read_bytes() for file in tmp_path.glob("*.db*"))
    assert "sha256:" in shown.stdout
    assert secret not in f"{caplog.text}{shown.stdout}{metrics.body}{stored}{answers}"


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        (table(URL, more='headers.Authorization = "a"'), "p.token: is missing"),
        (table(URL, more='headers.X-Id = { env = "PATH" }'), "p.token: is missing"),
        (table("http://me:word@127.0.0.1"), "p.token: is missing"),
        (table(URL, more='listen = "0.0.0.0:81"'), "anyone who reaches 0.0.0.0:81"),
        (table(URL + "/a?b=1"), "upstream: takes a host and a path only"),
        (table(URL, more='key = "$methd"'), r"key: .*\$method"),
        (table(URL, more='priority = "high"'), "priority: must be a whole number"),
        (table(URL, more='meter = "llm"'), "meter: no limit counts tokens"),
        (table(URL, "9 tokens/s"), "cost: .*counts tokens"),
        (table(URL, more='key = "$query.token"\nkeys.a = "1/s"'), "key: is made from a credential"),
        (table(URL, more='budget = "b"') + '[budgets.b]\nlimit = "1/s"', "limit: differs"),
        (table(URL, more='replies = [{ when = "$jsn", then = "dead" }]'), "replies.0.when"),
        (table(URL, more='wiat = "1s"'), 'mean "wait"'),
    ],
)
def test_a_proxy_that_is_open_or_cannot_work_is_refused_with_the_file(text, fault):
    assert parse_config(table(URL, more='headers.Accept = "application/json"')).proxies
    with pytest.raises(ConfigError, match=fault):
        parse_config(text)
