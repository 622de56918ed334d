"""Text stays text, from a sender's request to what a real server reads."""

import json
from urllib.parse import parse_qsl, unquote

import pytest
from hypothesis import example, given, settings

from tests.support.receiver import Receiver
from tests.support.relay import RelayProcess
from tests.support.smtp import SmtpServer
from tests.support.steps import is_plain, texts

FLOWS = """
[flows.url]
limit = "1000/s"
http.url = "{http}/a/$json/b?q=$json&z=1"

[flows.header]
limit = "1000/s"
http.url = "{http}/"
http.headers.X-Text = "$json"

[flows.subject]
limit = "1000/s"
email = {{ server = "{smtp}", from = "a@example.com", to = "b@example.com", subject = "$json" }}
"""


@pytest.fixture(scope="module")
def deliver(tmp_path_factory):
    """Sends a text through a flow. Gives what arrived, or None if intake refused it."""
    with Receiver() as http, SmtpServer() as smtp:
        flows = FLOWS.format(http=http.url, smtp=smtp.url)
        with RelayProcess(tmp_path_factory.mktemp("relay"), flows) as relay:

            def through(flow, text):
                server = smtp if flow == "subject" else http
                before = len(server.received)
                answer = relay.post(flow, json.dumps(text).encode())
                if answer.status == 422:
                    assert not is_plain(text)
                    return None
                assert answer.status == 202
                return server.wait_for(before + 1)[before]

            yield through


def for_any_text(test):
    test = given(text=texts)(test)
    for text in ("=?utf-8?q?hidden?=", "a =?utf-8?b?eA==?= b", "a\r\nBcc: c@example.com", "%2F"):
        test = example(text=text)(test)
    test = example(text="Störung: 磁盘已满 " * 20 + "!")(example(text="x" * 2000)(test))
    return settings(derandomize=True, deadline=None, max_examples=100)(test)


@for_any_text
@pytest.mark.slow
def test_text_stays_text_in_a_url(deliver, text):
    if request := deliver("url", text):
        path, query = request.path.split("?")
        assert [unquote(segment) for segment in path.split("/")] == ["", "a", text, "b"]
        assert parse_qsl(query) == [("q", text), ("z", "1")]


@for_any_text
@pytest.mark.slow
def test_text_stays_text_in_a_header(deliver, text):
    if request := deliver("header", text):
        assert request.headers.getall("X-Text") == [text]
        assert sorted(request.headers) == sorted(deliver("header", "plain").headers)


@for_any_text
@pytest.mark.slow
def test_text_stays_text_in_a_subject(deliver, text):
    if mail := deliver("subject", text):
        (subject,) = mail.message.get_all("Subject")
        assert subject == text or not text.isprintable()
        assert len(f"<{subject}>".splitlines()) == 1
        assert mail.message.keys() == deliver("subject", "plain").message.keys()
        assert mail.recipients == ["b@example.com"]
        assert mail.raw.isascii() and max(map(len, mail.raw.splitlines())) <= 998
