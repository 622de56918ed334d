"""Forms, odd encodings, DOCTYPEs and subjects, and the trace that a refusal leaves."""

import asyncio
import json
import zlib

import aiohttp
import pytest

from sluicegate.relay.config import ConfigError, parse_config
from sluicegate.relay.refusal import Refusal
from sluicegate.relay.templates import EscapeContext
from tests.support.cli import Cli
from tests.support.receiver import Receiver
from tests.support.relay import LINES, LocalRelay, flow
from tests.support.smtp import SmtpServer
from tests.support.steps import bodies, render

FORM = "application/x-www-form-urlencoded"
MULTIPART = "multipart/form-data; boundary=b"
URL = "http://127.0.0.1:9"


def upload(name, content):
    head = f'--b\r\nContent-Disposition: form-data; name="{name}"; filename="a.csv"\r\n\r\n'
    return head.encode() + content + b"\r\n--b--\r\n"


@pytest.fixture
def receiver():
    with Receiver() as receiver:
        yield receiver


def test_a_form_has_texts_and_lists():
    body = b"a=1+%26+%C3%A9&tag=x&tag=y&one%5B%5D=z&empty=&json=%7B%22n%22%3A1%7D\r\n"
    assert json.loads(render("$tojson($form)", body, content_type=FORM)) == {
        "a": "1 & é", "tag": ["x", "y"], "one[]": ["z"], "empty": "", "json": '{"n":1}',
    }  # fmt: skip
    loops = (
        "#foreach($t in $form.tag)$t#end #foreach($t in $form.a)($t)#end $fromjson($form.json).n"
    )
    assert render(loops, body, content_type=FORM) == "xy (1 & é) 1"
    assert render("$form.a", b"a=%E9", content_type=f"{FORM}; charset=latin1") == "é"


@pytest.mark.parametrize(
    ("body", "content_type", "why"),
    [
        (b"a=%E9", FORM, "not valid UTF-8"),
        (b"a=1&" * 10_001, FORM, "10,000 fields"),
        (
            b'--b\r\nContent-Disposition: form-data; name="a"\r\n\r\n1',
            MULTIPART,
            "cut short",
        ),
        (b"a=1", "multipart/form-data", "boundary"),
        (upload("a", "é".encode("cp1252")), MULTIPART, "a file that is not UTF-8"),
    ],
    ids=["encoding", "many", "cut", "boundary", "file"],
)
def test_a_form_that_cannot_be_read_says_why(body, content_type, why):
    with pytest.raises(Refusal, match=why):
        render("$form.a", body, content_type=content_type)


@pytest.mark.parametrize(
    "more",
    ["split.lines = true", 'split.csv = true\ncontent_type = "text/csv"', 'split.xpath = "//a"'],
)
def test_a_form_is_not_split_as_if_it_were_the_file_in_it(more):
    with pytest.raises(Refusal, match="Send the file itself"):
        bodies(more, upload("file", b"x\ny\n"), MULTIPART)


@pytest.mark.parametrize("start", [b"PK\x03\x04\x14\x00", b"\xd0\xcf\x11\xe0\xa1\xb1"])
def test_a_workbook_is_told_from_csv_in_a_wrong_encoding(start):
    with pytest.raises(Refusal, match="is a workbook"):
        bodies("split.csv = true", start, "text/csv")


async def test_an_uploaded_spreadsheet_is_split(tmp_path, receiver):
    upload = aiohttp.FormData()
    upload.add_field("logo", b"\x89PNG\xff", filename="a.png")
    upload.add_field("file", 'a;b\r\n"1\r\n--";é\r\n'.encode(), filename="Übersicht.csv")
    more = 'template = "$raw($form.file)"\nsplit = { csv = true }'
    async with LocalRelay(tmp_path, flow("f", receiver.url, more=more)) as relay:
        assert (await relay.post("f", upload)).status == 202
        assert (await receiver.arrivals(1))[0].json == {"a": "1\n--", "b": "é"}


async def test_deflate_in_both_forms_and_a_charset_as_content_encoding_are_read(tmp_path, receiver):
    text = "é" * 200_000
    wrapped = zlib.compress(text.encode())
    sent = [("deflate", wrapped), ("Deflate", wrapped[2:-4]), ("UTF-8", text.encode())]
    sent += [("iso-8859-1, deflate", zlib.compress(text.encode("latin-1")))]
    wrong = [("deflate", wrapped[:-9]), ("deflate", wrapped + b"x"), ("br", b"x")]
    wrong += [("deflate", zlib.compress(b"0" * 2**21))]
    more = 'template = "$body.trim()"\nmax_body = "1MiB"'
    async with LocalRelay(tmp_path, flow("f", receiver.url, more=more)) as relay:
        answers = [
            await relay.post("f", b, headers={"Content-Encoding": e}) for e, b in sent + wrong
        ]
        assert [each.status for each in answers] == [202] * 4 + [400, 400, 415, 413]
        assert {each.body for each in await receiver.arrivals(4)} == {text.encode()}


@pytest.mark.parametrize("padding", [0, 2**21])
@pytest.mark.parametrize(
    "doctype",
    [
        "<!DOCTYPE r>",
        '<!DOCTYPE r SYSTEM "{url}/a>.dtd">',
        '<!-- é -->\n<!DOCTYPE r PUBLIC "-//A//EN" "{url}" [\n<!ELEMENT r ANY><!--<!ENTITY]--> ]>',
    ],
)
def test_a_doctype_with_no_entity_is_passed_over_and_nothing_is_fetched(doctype, padding, receiver):
    start = f'<?xml version="1.0"?>{doctype.format(url=receiver.url)}<r>{" " * padding}'
    split = "split.xpath = '//p'"
    assert bodies(split, f"{start}<p>&amp;</p></r>".encode()) == [b"<p>&amp;</p>"]
    with pytest.raises(Refusal, match=f"line {start.count(chr(10)) + 1}.*nbsp"):
        bodies(split, f"{start}<p>&nbsp;</p></r>".encode())
    assert not receiver.received


@pytest.mark.parametrize(
    "doctype",
    [
        '<!DOCTYPE r [<!ENTITY a "b">]>',
        '<!DOCTYPE r [<!ENTITY % a "b">]>',
        "<!DOCTYPE r [",
        '<!DOCTYPE r><!DOCTYPE r [<!ENTITY a "b">]>',
    ],
)
def test_a_doctype_that_declares_an_entity_is_refused(doctype):
    with pytest.raises(Refusal, match="DOCTYPE"):
        bodies("split.xpath = '//p'", f"{doctype}<r><p>&a;</p></r>".encode())


def test_a_template_can_write_a_doctype():
    made = render('<!DOCTYPE a SYSTEM "a.dtd"><a>$json.v</a>', {"v": "<"}, EscapeContext.XML)
    assert made.endswith("<a>&lt;</a>")


@pytest.mark.parametrize(
    ("path", "document", "found"),
    [
        ("$..[0:2]", {"a": "xyz", "b": [1]}, [1]),
        ("$[?@.a[0:2]]", [{"a": "xyz"}, {"a": [1]}], [{"a": [1]}]),
        ("$[?@==9007199254740993]", [2**53, 2**53 + 1], [2**53 + 1]),
        ("$[?@ < -9007199254740993]", [-(2**53) - 1, -(2**53) - 2], [-(2**53) - 2]),
        ("$[?@==$[0]]", [{"a": [1]}, {"a": [True]}], [{"a": [1]}]),
    ],
)
def test_jsonpath_keeps_strings_whole_and_compares_exactly(path, document, found):
    parts = bodies(f"split.jsonpath = '{path}'", json.dumps(document).encode())
    assert [json.loads(part) for part in parts] == found


@pytest.mark.parametrize("where", ["email.body", "template"])
async def test_a_mail_has_a_one_line_subject_and_a_sheet_with_no_formula(tmp_path, where):
    kind = where.replace("body", "content_type").replace("template", "content_type")
    with SmtpServer() as server:
        text = f"""
            [flows.f]
            limit = "1/s"
            email.server = "{server.url}"
            email.from = "a@example.com"
            email.to = "b@example.com"
            email.subject = "Alert: $query.title"
            {where} = "name,n\\n$json.name,1\\n"
            {kind} = "text/csv"
        """
        async with LocalRelay(tmp_path, text) as relay:
            await relay.post("f?title=Disk%0D%0ABcc:%20x%0A", json={"name": "=A(), é\nx,9"})
            (mail,) = await server.arrivals(1)
    (sheet,) = mail.message.iter_attachments()
    assert (mail.message["Subject"], mail.message["Bcc"]) == ("Alert: Disk Bcc: x", None)
    assert sheet.get_content() == 'name,n\n"\'=A(), é\nx,9",1\n'


async def test_a_refusal_is_logged_counted_and_shown_with_its_cause(tmp_path, caplog):
    more = LINES + 'key = "$json.tenant"\ntoken = "s3cret"'
    async with LocalRelay(tmp_path, flow("f", URL, more=more)) as relay:
        await relay.post("f", '{"tenant": 1}\n{}', headers={"Authorization": "Bearer s3cret"})
        await relay.restart()
        await asyncio.gather(*(relay.post("f", "x") for _ in range(50)))
        await relay.relay.refresh()
        flood, lost = (await relay.status("f"))["refused"]
        headers = {"Authorization": f"Bearer {relay.admin_token}"}
        metrics = (await relay.request("GET", "/metrics", headers=headers)).body.decode()
        shown = (await asyncio.to_thread(Cli(relay.path), "status")).stdout
    assert [(each["status"], each["requests"]) for each in (flood, lost)] == [(401, 50), (422, 1)]
    for text in (lost["detail"], caplog.text, " ".join(shown.split())):
        assert "Part 2 of 2: $json.tenant has no value" in text
    assert 'sluicegate_refused_total{flow="f",status="422"} 1.0' in metrics
    assert caplog.text.count("needs a token") <= 12


PLACES = {
    "template": "template = '{}'",
    "key": "key = '{}'",
    "cost": "cost = '{}'",
    "cost.n": "cost.n = '{}'",
    "priority": "priority = '{}'",
    "not_before": "not_before = '{}'",
    "supersede": "supersede = '{}'",
    "dedupe.by": "dedupe.by = '{}'",
    "handshake": "handshake = '{}'",
    "http.url": "",
    "http.body": "http.body = '{}'",
    "http.headers.X-A": "http.headers.X-A = '{}'",
    "email.subject": "email.subject = '{}'",
    "email.body": "email.body = '{}'",
}


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(
    "source",
    [
        "$jsn",
        "#if($jsn)$query.a#end",
        "#foreach($a in $query)$velocityCount#end",
        "#{a}()$query.a",
        "#if($query.a)",
        "$parts[0]",
    ],
)
def test_a_template_that_cannot_work_is_refused_wherever_it_stands(place, source):
    def text(source):
        to = f"http.url = '{URL}/a/{source * (place == 'http.url')}'"
        if place.startswith("email"):
            to = 'email.server = "smtp://localhost"\n'
            to += 'email.from = "a@b.example"\nemail.to = "c@d.example"'
        return f'[flows.f]\nlimit = "1/s"\n{to}\n{PLACES[place].format(source)}'

    assert parse_config(text("$query.a"))
    with pytest.raises(ConfigError, match=f"flows.f.{place}: "):
        parse_config(text(source))


@pytest.mark.parametrize(
    ("more", "fault"),
    [
        ('handshake = "$json.challenge"', "handshake: .*no body"),
        ('token_query = "key"', "token: is missing"),
        ('secret = "s"\nverify = "twilio"', "public_url: is missing"),
        ('public_url = "https://a.example"', "public_url: is for"),
        ('secret = "s"\nverify = "strype"', 'verify: must be .*"stripe"'),
        ('secret = "s"\nverify = { prefix = "a" }', "verify.header: is missing"),
        (
            'secret = "s"\nverify = { header = "A", algoritm = "sha1" }',
            'verify.algoritm: .*"algorithm"',
        ),
        ("respond = { status = 500 }", "respond.status: must be at most 299"),
        ('respond = { status = 204, body = "x" }', "respond.body: a 204"),
        ('split.csv = { delimiter = "tab" }', "delimiter: is one character"),
        ('split.csv = { delimeter = ";" }', 'mean "delimiter"'),
        ("split.csv = false", "exactly one"),
    ],
)
def test_a_setting_that_cannot_work_is_refused(more, fault):
    with pytest.raises(ConfigError, match=fault):
        parse_config(flow("f", URL, more=more))
