"""A large body is never built whole, and is split exactly as if it were."""

import json
import random
import re
import tracemalloc
from unittest.mock import Mock

import pytest
from lxml import etree

from sluicegate.relay.documents.large import json as large_json
from sluicegate.relay.documents.large import json_room, records, room
from sluicegate.relay.documents.large import xml as large_xml
from sluicegate.relay.documents.large.reach import needed_whole
from sluicegate.relay.part import Part
from sluicegate.relay.refusal import Refusal
from sluicegate.relay.splitting import Bounds, by_jsonpath, by_xpath, splitter
from sluicegate.relay.templates import EscapeContext, Template, scope
from sluicegate.relay.templates.velocity import nodes
from tests.support.steps import shape

ROUNDS = 40


def outcome(split, body):
    try:
        return list(split(Part(body, "")))
    except Refusal as refusal:
        return refusal.status, refusal.detail


def both_ways(split, body, chance, outcome=outcome):
    plain = outcome(split, body)
    with pytest.MonkeyPatch.context() as patch:
        for module in (by_xpath, scope, large_xml):
            patch.setattr(module, "fits", lambda data, room: False)
        patch.setattr(json_room, "_fits", lambda text, room: False)
        patch.setattr(large_json, "_FEW_NAMES", chance.choice([0, 2]))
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
BETWEEN += ["2", "&#13;"]
if etree.LIBXML_VERSION >= (2, 14):  # before, only its push parser made no text node of this
    BETWEEN.append("<![CDATA[]]>")
ATTRIBUTES = ["", "", ' n="1"', " n='2' g:k='>'", ' xmlns="urn:d"', ' xmlns:g="urn:other" n="3"']
ATTRIBUTES += [' m="1&#10;" xml:lang="en"', ' xmlns:h="urn:g" h:k="1" g:n="2"']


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


@pytest.mark.parametrize(
    ("path", "needed"),
    [
        ("//*[name() = 'a' and b > 1]/c", "//*[name() = 'a' ]"),
        ("//a[and and @n][@m]", "//a[ @n]"),
        ("//a[@n and b or c]", "//a"),
        ("//a[not(@n and b)]", "//a"),
    ],
)
def test_only_elements_whose_start_tag_could_pass_are_needed_whole(path, needed):
    assert needed_whole(path, {}) == [needed]


AXES = [""] * 8 + [
    f"{axis}::"
    for axis in (
        *("self", "parent", "ancestor", "ancestor-or-self", "descendant", "descendant-or-self"),
        *("following", "following-sibling", "preceding", "preceding-sibling"),
    )
]
TESTS = [*"aabbcc", "g:a", "g:*", "bound:a", "*", "text()", "node()", "comment()"]
PREDICATES = [
    *("1", "2", "last()", "position() > 1", "@n", "@n = 1", "local-name() = 'b'", "lang('en')"),
    *("{}", "not({})", "{} = 'x'", "{} != {}", "count({}) = 2", "-{} < 0 or {}", "{} and @m"),
    *("contains({}, '1')", "string-length() > 2", "name({}) = 'a'", "sum({}) * 2 >= 2", "({})[2]"),
    *("local-name() = 'b' and *", "b and @n = 1 or c", "not(@n and b) and 2", "@n and (@m or {})"),
]


def any_path(chance, depth=0):
    def step():
        if chance.random() < 0.2:
            return chance.choice(["..", "..", ".", "@n", "@*", "@g:k"])
        text = chance.choice(AXES) + chance.choice(TESTS)
        while depth < 2 and chance.random() < 0.35:
            inner = any_path(chance, depth + 1), any_path(chance, depth + 1)
            text += f"[{chance.choice(PREDICATES).format(*inner)}]"
        return text

    path = chance.choice(["", "", "/a/", "//"]) + step()
    while chance.random() < 0.4:
        path += chance.choice(["/", "/", "//"]) + step()
    around = chance.choice(["{}"] * 9 + ["({})[2]", "({})/b", "{} | c"])
    return around.format(path)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.slow
def test_any_path_gives_the_same_parts_from_a_projection(seed):
    chance, found = random.Random(seed), 0
    for _ in range(8 * ROUNDS):
        path, body = any_path(chance), document(chance).encode()
        split = splitter(xpath=path, namespaces={"bound": "urn:g"})
        plain, projected = both_ways(split, body, chance)
        if projected != plain:
            assert "of memory" in projected[1], path
            assert re.search(r"node\(|comment\(|//(\.|[\w-]+::)", path)  # may leave the root
        else:
            found += bool(plain)
    assert found > ROUNDS


def rendered(template, body):
    try:
        return template.render(scope.Scope(Part(body, "")), EscapeContext.TEXT)
    except Refusal as refusal:
        return refusal.status, refusal.detail


@pytest.mark.slow
def test_a_template_reads_the_same_from_a_projection():
    chance, results = random.Random(1), set()
    loop = '#foreach($n in $xpath("{}"))($n|$!n.xpath("{}"))#end $xpath("count({})")'
    for _ in range(8 * ROUNDS):
        paths = [any_path(chance, 1) for _ in range(3)]
        template = Template(loop.format(*paths), {"bound": "urn:g"})
        plain, projected = both_ways(template, document(chance).encode(), chance, rendered)
        if "of memory" not in projected[1]:
            assert projected == plain, paths
            results.add(plain)
    assert len(results) > ROUNDS // 2


@pytest.mark.slow
def test_a_template_reads_the_same_from_records():
    chance, results = random.Random(1), set()
    fields = ["a", "b", "*", ".", "@n", "g:a", "text()", ".//b", "*[last()]", "node()", "name()"]
    fields += ["..", "../@n", "../b", "../../c", "/a/@n", "following-sibling::*", "lang('en')"]
    loop = '#foreach($n in $xpath("{}"))($n #set($f = $n.xpath("{}"))$!f $!f.xpath("{}") '
    loop += '$!f[1].xpath("{}").xpath("{}"))#end'
    for _ in range(8 * ROUNDS):
        paths = [chance.choice(["//a", "//b", "*", "//g:a", "//c/.."])]
        paths += chance.choices([*fields, any_path(chance, 1)], k=4)
        template = Template(loop.format(*paths), {"bound": "urn:g"})
        plain, large = both_ways(template, document(chance).encode(), chance, rendered)
        if "of memory" in str(large):
            assert re.search(r"node\(|comment\(|//(\.|[\w-]+::)", " ".join(paths))
        else:
            assert large == plain, paths
            results.add(plain)
    assert len(results) > 4 * ROUNDS


def export(count, filler="<x/>y" * 30):
    items = "".join(f'<item n="{n}"><price>{n % 3}</price>{filler}</item>' for n in range(count))
    return f'<shop kind="a"><head><least>2</least></head>{items}</shop>'.encode()


@pytest.fixture
def little_room(monkeypatch):
    monkeypatch.setattr(room, "LEAST", 0)


@pytest.mark.parametrize(
    ("path", "numbers"),
    [
        ("//item[1]", [0]),
        ("/shop/item[last()]", [1999]),
        ("(//item)[position() > 1998]", [1998, 1999]),
        ("//item[../@kind = 'a'][@n < 2]", [0, 1]),
        ("//item[@n < 6][price = /shop/head/least]", [2, 5]),
        ("//price[. = 2][../@n < 6]/..", [2, 5]),
        ("//item[price > .5][position() < 3]", [1, 2]),
        ("//*[local-name() = 'item'][2] | /*/*[4]", [1, 2]),
        ("//*[local-name() = 'item' and price > 1][position() < 3]", [2, 5]),
        ("//*[price > 1 and name() = 'item' and @n < 6]", [2, 5]),
        ("//item[@n = 7]/following-sibling::item[1]", [8]),
    ],
)
def test_a_path_takes_memory_only_for_what_it_names(little_room, path, numbers):
    parts = outcome(splitter(xpath=path), export(2000))
    assert [int(re.match(rb'<item n="(\d+)', part)[1]) for part, _ in parts] == numbers
    assert all(part.count(b"<x/>y") == 30 for part, _ in parts)


def test_a_split_goes_on_from_a_projection_when_an_element_outgrows_the_room(little_room):
    body = (
        b"<r><a><b>1</b></a>" + b"<c/>" * 40_000 + b"<a><b>2</b>" + b"<c/>" * 200_000 + b"</a></r>"
    )
    parts = outcome(splitter(xpath="//a/b[1]"), body)
    assert [part for part, _ in parts] == [b"<b>1</b>", b"<b>2</b>"]


FIELDS = [f"field{number}" for number in range(10)]


def catalogue(groups, products):
    fields = "".join(f"<{name}>{{0}}</{name}>" for name in FIELDS)
    inside = "".join(f"<product>{fields.format(n)}</product>" for n in range(products))
    return b'<shop id="">%b</shop>' % (f'<group id="g">{inside}</group>'.encode() * groups)


@pytest.mark.parametrize(
    "loops",
    [
        "#foreach($p in $xpath('//product')){}#end",
        "#foreach($p in $xpath('/shop').xpath('group/product')){}#end",
        "#foreach($g in $xpath('group'))#foreach($p in $g.xpath('product')){}#end#end",
    ],
)
@pytest.mark.slow
def test_a_loop_can_read_every_field_of_an_export_that_could_not_be_built(little_room, loops):
    line = "$p.xpath('../@id')" + "".join(f" $p.xpath('{name}')" for name in FIELDS)
    line += "$p.xpath('field0').xpath('/shop/@id')"
    body = catalogue(20, 200)
    assert not large_xml.fits(body, room.room_for(len(body)))
    lines = rendered(Template(loops.format(f"{line}\n")), body).splitlines()
    assert lines == ["g" + f" {n}" * 10 for n in range(200)] * 20


def test_a_record_too_large_to_build_is_read_from_a_projection(little_room):
    assert rendered(Template("$xpath('/shop').xpath('item[last()]/@n')"), export(2000)) == "1999"


def test_records_of_many_names_are_not_each_sought_in_the_whole_document(little_room, monkeypatch):
    readings = Mock(wraps=records.stretches)
    monkeypatch.setattr(records, "stretches", readings)
    inside = "".join(f"<a{n}><b>{n}</b>{'<x/>' * 9}{'long ' * 40}</a{n}>" for n in range(100))
    loop = Template("#foreach($a in $xpath('*'))$a.xpath('b') #end")
    assert rendered(loop, f"<r>{inside}</r>".encode()).split() == [*map(str, range(100))]
    assert 1 < readings.call_count <= 20


def test_a_path_from_the_top_stays_in_its_own_document(little_room):
    source = "$xpath('item').xpath('price') $parts[0].xpath('a').xpath('/shop/@kind')"
    other = scope.Scope(Part(b'<shop kind="b"><a/></shop>', ""), max_body=2**20)
    seen = scope.Scope(Part(export(2000), ""), {"parts": [other]})
    assert Template(source, None, "parts").render(seen, EscapeContext.TEXT) == "0 b"


def test_a_template_can_change_an_export_of_short_numbers(little_room):
    body = json.dumps([dict.fromkeys(FIELDS, 1.5)] * 3000, separators=(",", ":")).encode()
    assert rendered(Template("#set($json[0].a = 2)$json[0].a $json[1].field0"), body) == "2 1.5"


def test_templates_that_read_different_things_each_get_their_own_projection(little_room):
    steps = (
        "max_body = '1MB'\nwhere = '$xpath(\"count(//item)\") == 2000'\nkey = '$xpath(\"head\")'"
    )
    assert [part.key for part in shape(steps, export(2000)).parts] == ["2"]


@pytest.mark.parametrize(
    ("steps", "body", "cause"),
    [
        ("split.xpath = '(//x)[1]'", export(2000), r"The XPath \(//x\)\[1\] needs so much"),
        ("key = '$xpath(\"count(//x)\")'", export(2000), r"The XPath count\(//x\) needs so much"),
        (
            "split.xpath = '/a'",
            b"<a %b/>" % b" ".join(b'a%d=""' % n for n in range(30_000)),
            "thousands of attributes",
        ),
        ("key = '#set($json[0] = 1)k'", json.dumps([{}] * 90_000).encode(), "changes it"),
        ("key = '#set($l = [])$l.addAll($json)'", json.dumps([{}] * 90_000).encode(), "keeps"),
    ],
    ids=["split", "template", "attributes", "changes", "keeps"],
)
def test_what_cannot_fit_is_refused_until_max_body_allows_it(little_room, steps, body, cause):
    with pytest.raises(Refusal, match=f"{cause}.*raise max_body") as refused:
        shape(f"{steps}\nmax_body = '1MB'", body)
    assert refused.value.status == 422
    assert len(shape(f"{steps}\nmax_body = '30MB'", body).parts) == 1


def test_json_that_could_not_be_built_still_stands_as_json_in_a_batch(little_room):
    body = json.dumps([{}] * 90_000)
    seen = scope.Scope(Part(None, ""), {"parts": [scope.Scope(Part(body.encode(), "text/plain"))]})
    template = Template("#set($l = [])#set($x = $l.addAll($parts))$tojson($l)", None, "parts")
    assert template.render(seen, EscapeContext.JSON) == f"[{body}]"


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


@pytest.mark.parametrize(
    "source",
    [
        "$json $tojson($json) $json.size() $json.isEmpty() $!json.empty $!json.a $!json[-1]",
        "#foreach($v in $json)$foreach.last $!v $!v.b $!v.get(0) $!v.contains(1)#{else}none#end",
        "#foreach($k in $json.keySet())$k $!json.get($k) $json.containsKey('c')#end",
        "$!json.values() $!json.keySet().get(1) $!tojson($json.entrySet()) $!json.indexOf(true)",
        "#if($json.a == $json.b)same#end #if($json)full#end $!fromjson($body).a $tojson([$json])",
        "#foreach($v in $json)$!v.put('z', 1)$!v.add(2)#end $tojson($json)",
        "#set($l = [])#set($m = {})$!l.add($json)#foreach($v in $json)$!m.put($v, $v)#end $l $m",
        "#set($l = [$json])a$!l[0].remove('a') $!l[0].addAll($l[0].values()) $json",
    ],
)
def test_a_template_reads_the_same_from_large_json(source):
    template, chance, results = Template(source), random.Random(source), set()
    for _ in range(ROUNDS):
        plain, large = both_ways(template, value(chance).encode(), chance, rendered)
        assert large == plain
        results.add(plain)
    assert len(results) > 5


@pytest.mark.parametrize(
    "path",
    [
        *("$..[?@.*]", "$..[?!@..a]", "$..[?count(@..*) > 3 && @[1:]]", "$..[?value(@.*) == 1]"),
        *("$..[?@[?@.a]]", "$..[?count($..a) > count(@.*)]", "$..[?length(value(@..b)) > 1]"),
    ],
)
def test_a_query_in_a_filter_that_only_counts_gives_the_same_parts(path, monkeypatch):
    chance, counting = random.Random(path), splitter(jsonpath=path)
    monkeypatch.setattr(by_jsonpath, "_counting", lambda expression: expression)
    bodies = [value(chance).encode() for _ in range(ROUNDS)]
    expected = [outcome(splitter(jsonpath=path), body) for body in bodies]
    assert [outcome(counting, body) for body in bodies] == expected
    assert any(expected)


def test_a_template_can_fill_a_list_of_its_own_from_json_that_could_not_be_built(little_room):
    key = "#set($l = [])#foreach($r in $json)#if($r.a)#set($x = $l.add($r.a))#end#end$l"
    body = json.dumps([{}] * 90_000 + [{"a": 7}]).encode()
    assert shape(f"key = '{key}'\nmax_body = '1MB'", body).parts[0].key == "[7]"


@pytest.mark.parametrize("into", [EscapeContext.JSON, EscapeContext.TEXT, EscapeContext.CSV])
def test_a_loop_that_joins_its_output_on_the_way_writes_the_same(into, monkeypatch):
    template = Template('["#foreach($v in $json)a#if($v)$v",$v,"#end#end"]')
    seen = scope.Scope(Part(json.dumps([None, None, 'x"', None, 1, 2, None] * 3).encode(), ""))
    plain = template.render(seen, into)
    for turns in (1, 2, 3):
        monkeypatch.setattr(nodes, "_TURNS_BETWEEN_JOINS", turns)
        assert template.render(seen, into) == plain


def test_a_filter_inside_a_filter_reads_the_root_of_the_document():
    split = splitter(jsonpath="$.rows[?@[?@ == $.wanted]]")
    assert outcome(split, b'{"wanted":2,"rows":[[1],[2]]}') == [(b"[2]", "application/json")]


def test_true_is_not_1_inside_a_large_value():
    split = splitter(jsonpath="$[?@ == $[0]]")
    plain, large = both_ways(split, b'[[{"a":1}],[{"a":true}]]', random.Random(1))
    assert large == plain == [(b'[{"a":1}]', "application/json")]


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
