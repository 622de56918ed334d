"""Text stays text: each result is read back by a parser that is not ours."""

import json
from html.parser import HTMLParser
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.etree import ElementTree

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sluicegate.relay.refusal import Refusal
from sluicegate.relay.templates import EscapeContext, Template, context_for
from tests.support.steps import is_plain, render, scope, texts

# Each way in which a value can travel before it is written.
ROUTES = [
    ("", "${json}"),
    ("#set($v = '' + $json)", "${v}"),
    ('#set($v = "$json")', "${v}"),
    ('#set($v = "$raw($json)")', "${v}"),
    ("#macro(m $a)$a#{end}", "#m($json)"),
    ("#define($v)$json#{end}", "${v}"),
    ("#set($l = [$json])", "${l[0].concat('').toString()}"),
]


def for_any_text(test):
    examples = given(text=texts, route=st.sampled_from(ROUTES))(test)
    return settings(derandomize=True, deadline=None, max_examples=250)(examples)


def landed(source, text, route, into):
    """The result with VALUE standing for the text, or None if it is refused."""
    setup, reference = route
    try:
        return render(setup + source.replace("VALUE", reference), text, into)
    except Refusal as refusal:
        assert refusal.status == 422
        return None


@for_any_text
def test_text_stays_text_in_json(text, route):
    text = json.loads(json.dumps(text))
    source = (
        '{"a": "\\"VALUE\\"", "kVALUE": 1, "b": [$json, $tojson($json)], "c": "$tojson($json)"}'
    )
    result = json.loads(landed(source, text, route, EscapeContext.JSON).encode())
    assert json.loads(result.pop("c")) == text
    assert result == {"a": f'"{text}"', f"k{text}": 1, "b": [text, text]}


@for_any_text
def test_text_stays_text_in_xml(text, route):
    source = """<r a="VALUE" b='>VALUE'><!-- " --><t>VALUE</t><c><![CDATA[]VALUE]]]></c></r>"""
    if (result := landed(source, text, route, EscapeContext.XML)) is None:
        assert not text.isprintable()
        return
    root = ElementTree.fromstring(result)
    assert root.attrib == {"a": text, "b": f">{text}"}
    assert [(node.tag, node.text or "") for node in root] == [("t", text), ("c", f"]{text}]")]


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(source)
        self.close()

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data


@for_any_text
def test_text_stays_text_in_html(text, route):
    source = """<p title="VALUE VALUE" id='VALUE'>VALUE<a href="https://h/?q=VALUE"></a></p>"""
    if (result := landed(source, text, route, EscapeContext.HTML)) is None:
        assert not text.isprintable()
        return
    page = Page(result)
    paragraph, (_, link) = page.tags
    assert paragraph == ("p", {"title": f"{text} {text}", "id": text})
    assert page.text == text
    assert parse_qsl(urlsplit(link["href"]).query, keep_blank_values=True) == [("q", text)]


@for_any_text
def test_text_stays_text_in_a_url(text, route):
    if (
        result := landed("https://h/a/VALUE/b?q=VALUE&z=1", text, route, EscapeContext.URL)
    ) is None:
        assert not is_plain(text)
        return
    url = urlsplit(result)
    assert (url.scheme, url.netloc, url.fragment) == ("https", "h", "")
    assert [unquote(segment) for segment in url.path.split("/")] == ["", "a", text, "b"]
    assert text not in ("", ".", "..")
    assert parse_qsl(url.query) == [("q", text), ("z", "1")]


@for_any_text
def test_text_stays_text_in_a_form(text, route):
    if (result := landed("a=VALUE&z=1", text, route, EscapeContext.FORM)) is None:
        assert not text.isprintable()
    else:
        assert parse_qsl(result, keep_blank_values=True) == [("a", text), ("z", "1")]


def test_a_subject_is_put_on_one_line_and_cut_if_it_is_too_long():
    assert render("$json\n", "a \r\n b\u2028c\0", EscapeContext.SUBJECT) == "a b c"
    assert render("$json", "é" * 5000, EscapeContext.SUBJECT) == "é" * 3998 + "…"


@for_any_text
def test_text_stays_on_one_line_in_a_header(text, route):
    if (result := landed("VALUE", text, route, EscapeContext.HEADER)) is None:
        assert not is_plain(text)
    else:
        assert result.encode().decode() == text
        assert f"<{result}>".splitlines() == [f"<{text}>"]


def test_a_title_with_quotes_and_a_sku_with_a_slash():
    assert (
        render('{"t": "$json"}', 'Revert "fix"', EscapeContext.JSON) == r'{"t": "Revert \"fix\""}'
    )
    assert render("http://h/$json", "AB/12 #3", EscapeContext.URL) == "http://h/AB%2F12%20%233"


def test_outside_quotes_a_value_is_one_json_scalar():
    body = b'{"s": "1, 2", "n": 1.10, "t": true, "z": null, "o": {"a": [1]}, "d": "007"}'
    source = "[$json.s,$json.n,$json.t,$json.z,$!json.no,$tojson($json.o),$number($json.d)]"
    assert render(source, body, EscapeContext.JSON) == '["1, 2",1.10,true,null,null,{"a":[1]},7]'


def test_only_raw_opts_out():
    assert render("<a>$raw($json)$json</a>", "<b/>", EscapeContext.XML) == "<a><b/>&lt;b/&gt;</a>"
    assert render("http://h/$raw($json)", "a/b", EscapeContext.URL) == "http://h/a/b"


def test_a_value_may_follow_the_start_of_a_relative_link():
    assert (
        render('<a href="items/$json">', "a:/b", EscapeContext.HTML) == '<a href="items/a%3A%2Fb">'
    )


def test_a_whole_link_must_be_a_web_or_mail_address():
    link = render('<a href="$json">', "https://h/?a=1&b=2", EscapeContext.HTML)
    assert link == '<a href="https://h/?a=1&amp;b=2">'


@pytest.mark.parametrize(
    ("into", "source", "value", "cause"),
    [
        ("JSON", '{"a": $json}', {"b": 1}, "use $tojson"),
        ("JSON", r'{"a": "\\$json"}', "n", "follows a backslash"),
        ("JSON", r'{"a": "\u00$json"}', "22", "follows a backslash"),
        ("JSON", '{"a": 1, "$json": 2}', "a", "twice"),
        ("JSON", '{"a": "$json",}', "a", "result is not valid JSON at line 1, column"),
        ("JSON_LINES", '{"a": 1}\n{$json}', "a", "line 2"),
        ("XML", "<a><$json/></a>", "b", "is not in an element's text"),
        ("XML", "<a $json='1'/>", "b", "is not in an element's text"),
        ("XML", "<a><!-- $json --></a>", "b", "is not in an element's text"),
        ("XML", "<a><?pi $json?></a>", "b", "is not in an element's text"),
        ("XML", "<a>&$json;</a>", "lt", "is not in an element's text"),
        ("XML", "<a>$json</a>", "\x1b", "U+001B"),
        ("XML", "<a>$json</b>", "b", "result is not well-formed XML at line 1"),
        ("HTML", "<script>let a = '$json'</script>", "a", "is not in"),
        ("HTML", "<STYLE>p > b { color: $json }</STYLE>", "a", "is not in"),
        ("HTML", "<!-- > $json -->", "a", "is not in"),
        ("HTML", "<p class=$json>", "a", "is not in"),
        ("HTML", "<$json>", "a", "is not in"),
        ("HTML", "<p>R&$json", "lt;", 'Write "&amp;"'),
        ("HTML", '<a href="java$json/">', "script:f()", "scheme or host"),
        ("HTML", "<p title='>' onclick=\"f('$json')\">", "a", "onclick"),
        ("HTML", '<p style="$json">', "a", "style"),
        ("HTML", '<script src="$json"></script>', "https://h/", "src of <script>"),
        ("HTML", '<a href="$json">', "javascript:f()", "must start with"),
        ("HTML", '<a href="javascript:f($json)">', "a", "scheme or host"),
        ("HTML", '<a href="https://h$json">', ".example", "scheme or host"),
        ("URL", "$json", "http://h/", "scheme or host"),
        ("URL", "http://h$json/", ".example", "scheme or host"),
        ("URL", "http://h$raw($json)", "@example", "scheme or host"),
        ("URL", "http://h:$json/", 81, "scheme or host"),
        ("URL", "http://h/a/$json/b", "..", "segment"),
        ("URL", "http://h/a/$json$json?b", ".", "segment"),
        ("URL", "http://h/a/%2E$json", ".", "segment"),
        ("URL", "http://h/a/$json", "", "segment"),
        ("URL", "http://h/$json", "é" * 2000, "longer than 8,000"),
        ("HEADER", "$json", "a\r\nb: c", "U+000D"),
        ("HEADER", "$raw($json)", "a\nb: c", "line break"),
        ("HEADER", "$json", "a ", "blank"),
        ("HEADER", "$json", "a\u2028b", "U+2028"),
        ("TEXT", "$json", "\ud800", "surrogate"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_what_cannot_be_kept_as_text_is_refused(into, source, value, cause):
    with pytest.raises(Refusal) as refused:
        render(source, value, EscapeContext[into])
    assert refused.value.status == 422
    assert cause in refused.value.detail


@pytest.mark.parametrize(
    ("source", "into"), [("https://$json.host/a", "URL"), ("{", "JSON"), ("a\nb", "HEADER")]
)
def test_a_fault_that_no_message_could_avoid_is_found_beforehand(source, into):
    with pytest.raises(ValueError):
        Template(source).check(EscapeContext[into])


def test_a_body_is_encoded_as_its_type_or_its_declaration_says():
    declared = '<?xml version="1.0" encoding="ISO-8859-1"?><a>$json</a>'
    assert Template(declared).render_body(scope("é€"), "text/xml").endswith(b"<a>\xe9&#8364;</a>")
    with pytest.raises(Refusal, match="U\\+20AC"):
        Template("$json").render_body(scope("€"), "text/plain; charset=latin-1")


@pytest.mark.parametrize(
    ("source", "received", "made"),
    [
        ('{"a": "$body"}', "text/plain", "application/json"),
        ('#set($a = 1)\n[#foreach($i in $json)"$i"#end]', "", "application/json"),
        ('{"a": "$body"}', "application/vnd.api+json; charset=utf-16", "application/vnd.api+json"),
        ("<a>$body</a>", "application/json", "application/xml"),
        ("<html>$body", "text/plain", "text/html; charset=utf-8"),
        ("a=$body&b=1", "text/plain", "application/x-www-form-urlencoded"),
        ("[$json.level] hello", "application/json", "text/plain; charset=utf-8"),
        ("Hello $body", "application/x-www-form-urlencoded", "text/plain; charset=utf-8"),
        ("$tojson($json.a)", "application/json", "application/json"),
        ("$tojson($json.a)", "application/x-www-form-urlencoded", "application/json"),
        ("$json.a", "text/html", "text/plain; charset=utf-8"),
        ("<b>$body</b>", "text/html", "text/html; charset=utf-8"),
        ("$body", "image/png", "image/png"),
    ],
)
def test_a_sender_cannot_turn_escaping_off_by_its_content_type(source, received, made):
    assert Template(source).content_type(received) == made


@pytest.mark.parametrize(
    ("content_type", "context"),
    [
        ("Application/JSON; charset=utf-8", "JSON"),
        ("application/soap+xml", "XML"),
        ("application/jsonl", "JSON_LINES"),
        ("text/html", "HTML"),
        ("text/csv", "CSV"),
    ],
)
def test_a_content_type_picks_the_context(content_type, context):
    assert context_for(content_type) is EscapeContext[context]
