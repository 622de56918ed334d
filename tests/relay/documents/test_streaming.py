"""A large body is never built whole, and is split exactly as if it were."""

import json
import random
import tracemalloc

import pytest

from sluicegate.relay.documents import large_json, large_xml
from sluicegate.relay.documents.xpath_reach import needed_whole
from sluicegate.relay.part import Part
from sluicegate.relay.refusal import Refusal
from sluicegate.relay.splitting import Bounds, by_xpath, splitter

ROUNDS = 40


def outcome(split, body):
    try:
        return list(split(Part(body, "")))
    except Refusal as refusal:
        return refusal.status, refusal.detail


def both_ways(split, body, chance):
    plain = outcome(split, body)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(by_xpath, "LARGE", 0)
        patch.setattr(large_xml, "SHORTEST_STRETCH", chance.choice([1, 7, 40, 300]))
        patch.setattr(large_xml, "_MOST_PAUSES", 10_000)
        patch.setattr(large_json, "LARGE", 0)
        patch.setattr(large_json, "LONGEST_RUN", chance.choice([1, 7, 40, 300]))
        patch.setattr(large_json, "SHORTEST_RUN", 1)
        return plain, outcome(split, body)


def damaged(text, chance, signs):
    at = chance.randrange(len(text))
    rest = chance.choice(["", text[at:], text[at + 1 :], text[at + 1 :]])
    return (text[:at] + chance.choice(signs) + rest).encode()


BETWEEN = ["", "", "x", "1", " é😀\r\n", "&amp;&#10;", "<![CDATA[<a>]]>", "<!-- <b> -->", "<?p i?>"]
ATTRIBUTES = ["", "", ' n="1"', " n='2' g:k='>'", ' xmlns="urn:d"', ' xmlns:g="urn:other" n="3"']


def element(chance, depth=0):
    name = chance.choice(["a", "a", "b", "b", "c", "g:a"])
    inside = "".join(
        element(chance, depth + 1) + chance.choice(BETWEEN)
        for _ in range(chance.randrange(5 - depth))
    )
    return f"<{name}{chance.choice(ATTRIBUTES)}>{chance.choice(BETWEEN)}{inside}</{name}>"


def document(chance):
    before = chance.choice(["", "<?xml version='1.0'?>\n", "<!-- <c> --><?p <c>?>"])
    inside = "".join(element(chance) + chance.choice(BETWEEN) for _ in range(3))
    return f'{before}<a xmlns:g="urn:g" n="0">{inside}</a>{chance.choice(["", " <!-- -->"])}'


STREAMED = {
    "//a": [],
    "/a": [],
    ".": [],
    "b": [],
    "./*/b": [],
    "//a//b": [],
    "/a/*/g:a | //bound:*": [],
    "//a[@n > 1 or not(@n)]/b": [],
    "//*[name() = 'c']": [],
    "//@n": [],
    "//b/@* | //c": [],
    "//b[a]": ["//b"],
    "//b[@n][. = 'x' or count(node()) > 2]/a[last()]/@n": ["//b[@n]"],
    "//b[string-length() > 3]": ["//b"],
    "//b/text()": ["//b"],
    "c//text()[2]": ["c"],
    "//b/a[2]": ["//b"],
    "//b/*[b][position() < 2]": ["//b"],
    "//b//a[count(@n)]": ["//b"],
    "//b/@n[. = 1]": ["//b"],
    "//a | //c[.//b] | //b/text()": [" //c", " //b"],
    "/a[b]/c": ["/a"],
}


@pytest.mark.parametrize("path", STREAMED)
@pytest.mark.slow
def test_xml_gives_the_same_parts_streamed(path):
    namespaces, chance, found = {"bound": "urn:g"}, random.Random(path), 0
    assert needed_whole(path, namespaces) == STREAMED[path]
    split = splitter(xpath=path, namespaces=namespaces)
    for _ in range(ROUNDS):
        plain, streamed = both_ways(split, document(chance).encode(), chance)
        assert streamed == plain
        found += isinstance(plain, list) and len(plain)
    assert found


@pytest.mark.parametrize(
    "path",
    [
        *("//a[1]", "a[last()]", "//text()", "//a/..", "//a[../b]", "//a[//b]", "(//a)[2]"),
        *("//a/following::b", "//a/node()", "//a[id('x')]", "id('x')", "//a | //b[2]", "/"),
    ],
)
def test_a_path_that_may_need_the_whole_document_is_not_streamed(path):
    assert needed_whole(path, {}) is None


def test_malformed_xml_is_refused_in_the_same_words_streamed():
    split, chance, causes = splitter(xpath="//b"), random.Random(1), set()
    signs = ["", "<", ">", "&", "&nbsp;", '"', "<x:y/>", "</a>", "]]>", "\1", "<a>" * 101]
    for _ in range(10 * ROUNDS):
        plain, streamed = both_ways(split, damaged(document(chance), chance, signs), chance)
        assert streamed == plain
        causes.add(isinstance(plain, tuple) and plain[1].partition(": ")[2][:12])
    assert len(causes) > 10


@pytest.mark.parametrize("depth", [100, 101, 3000])
def test_xml_may_nest_as_deep_streamed(depth):
    body = b"<r>" + b"<a>" * (depth - 1) + b"</a>" * (depth - 1) + b"<b/>" * 99 + b"</r>"
    plain, streamed = both_ways(splitter(xpath="//b"), body, random.Random(1))
    assert streamed == plain
    assert isinstance(plain, list) == (depth == 100)


@pytest.mark.parametrize("bounds", [Bounds(parts=50), Bounds(size=5000)])
def test_parts_that_wait_for_the_one_around_them_count_against_the_bounds(bounds, monkeypatch):
    monkeypatch.setattr(by_xpath, "LARGE", 0)
    pieces = splitter(xpath="//a", bounds=bounds)(Part(b"<a>" + b"<a>x</a>" * 30_000 + b"</a>", ""))
    with pytest.raises(Refusal, match="more than 5"):
        next(pieces)


SCALARS = [
    "1",
    "1.10",
    "-0",
    "2e400",
    "true",
    "null",
    '""',
    '"a"',
    r'"],\\\"{\u00e9\ud800"',
    '"😀"',
]


def value(chance, depth=0):
    kind, blank = chance.random(), chance.choice(["", "", " ", "\r\n\t"])
    if kind < depth / 4:
        return blank + chance.choice(SCALARS)
    names = chance.sample(["a", "b", "c", ",", r"\u0064"], chance.randrange(6))
    if chance.random() < 0.5:
        return "[" + ",".join(value(chance, depth + 1) for _ in names) + f"{blank}]"
    members = (f'{blank}"{name}"{blank}:{value(chance, depth + 1)}' for name in names)
    return "{" + ",".join(members) + f"}}{blank}"


@pytest.mark.parametrize(
    "path",
    [
        *("$", "$[*]", "$.a[*]", "$..d", "$..*", "$[*][1:]", "$..[::-2]", "$..[-1, 0, 9]"),
        *("$[?@.a]", "$..[?@.a == @.b]", "$..[?@ == $[0]]", "$[?length(@) > 2]"),
        *("$..[?count(@..a) > 1]", "$..[?@[0] != 1].c", "$..[?match(@, 'a')]"),
    ],
)
def test_json_gives_the_same_parts_streamed(path):
    split, chance, found = splitter(jsonpath=path), random.Random(path), 0
    for _ in range(ROUNDS):
        plain, streamed = both_ways(split, value(chance).encode(), chance)
        assert streamed == plain
        found += isinstance(plain, list) and len(plain)
    assert found


def test_malformed_json_is_refused_in_the_same_words_streamed():
    split, chance, causes = splitter(jsonpath="$[*]"), random.Random(1), set()
    signs = ["", *'[]{},:"\\x\n', "NaN", ",,", "[" * 101]
    for _ in range(20 * ROUNDS):
        plain, streamed = both_ways(split, damaged(value(chance), chance, signs), chance)
        assert streamed == plain
        causes.add(isinstance(plain, tuple) and plain[1].partition(": ")[2])
    assert len(causes) > 8


def test_a_name_is_found_twice_however_far_apart():
    members = ",".join(f'"{number}":1' for number in (*range(50_000), 7))
    assert "'7' twice" in outcome(splitter(jsonpath="$.a"), f"{{{members}}}".encode())[1]


@pytest.mark.parametrize("split", [{"jsonpath": "$[*]"}, {"lines": True}])
@pytest.mark.slow
def test_dense_json_is_not_built_whole(split):
    body = json.dumps([[[]] * 150_000] * 2, separators=(",", ":")).encode()
    cut = splitter(**split)
    tracemalloc.start()
    try:
        assert sum(len(piece) for piece, _ in cut(Part(body, "application/json"))) > 900_000
        assert tracemalloc.get_traced_memory()[1] < 12 * len(body)  # built, it would be 22 times
    finally:
        tracemalloc.stop()
