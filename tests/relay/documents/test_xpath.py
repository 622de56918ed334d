import random

import pytest
from lxml import etree

from sluicegate.relay.documents import deadline
from sluicegate.relay.documents.xpath import XPath
from sluicegate.relay.refusal import Refusal
from tests.support.steps import bodies, render


def tree(chance, depth=0):
    name = chance.choice("abc")
    inside = "".join(tree(chance, depth + 1) for _ in range(chance.randrange(5 - depth)))
    return f'<{name} n="{chance.randrange(9)}">{chance.random()}{inside}</{name}>t{depth}'


@pytest.mark.parametrize(
    "path",
    [
        "//a//b",
        "//a//b[1]//c/@n",
        "//a // text()",
        "//a//@n",
        "//b | //a//c | /a",
        "a | .//b//c | .",
        "//a/@n | //b",
        "//a[b | c//a]//*[@n = '|//' or @n > 4]",
        "(//a | //b)[2]//c",
        "//a//b/..",
        "/.//a",
        "//a//node()",
        "//a/ancestor::b//c | ../a",
        "count(//a | //b//c)",
        "//b/following-sibling::*[1]/preceding::c[2]/ancestor-or-self::node()[2]/@n",
        "//b[../@n * 2 > count(/a/*) and attribute::* != 3]/text ( )[last()]",
    ],
)
def test_a_path_run_piece_by_piece_finds_what_lxml_finds(path):
    chance, found = random.Random(1), 0
    for _ in range(40):
        root = etree.fromstring(f"<a>{tree(chance)}{tree(chance)}</a>")
        for node in (root, root[0]):
            assert XPath(path)(node) == node.xpath(path)
            found += bool(node.xpath(path))
    assert found


CATALOGUE = b"<r>" + b'<p id="1"><s>a</s></p>' * 10_000 + b"</r>"


@pytest.mark.parametrize(
    "path",
    [
        "//p/following-sibling::p",
        "//p[not(@id = preceding::p/@id)]",
        "//p[count(../p) > 1]",
        "//p[//missing]",
        "(//p//node())[1]",
        "//@id | //s/text()",
    ],
)
@pytest.mark.slow
def test_a_path_that_is_slow_on_a_large_document_is_given_up(path, monkeypatch):
    monkeypatch.setattr(deadline, "MAX_SECONDS", 0.05)
    with pytest.raises(Refusal, match="takes too long"):
        bodies(f"split.xpath = '{path}'", CATALOGUE)
    with pytest.raises(Refusal, match="takes too long"):
        render(f"$xpath('{path}')", CATALOGUE)
