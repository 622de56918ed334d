"""How much of a document an XPath must see at once."""

import math
import re
from collections.abc import Iterator, Mapping
from functools import lru_cache
from itertools import pairwise

from lxml import etree

from ..xpath import XPath, tokens

# These match the outline of a path, which has one character for each token or predicate:
#   n  a name or *      t  text()      /  and  =  for / and //      @ . |  themselves
#   A  a predicate that reads only attributes      C  one that reads the content
#   P  one that depends on the position            ?  anything else
_REST = r"(?:[/=]n[ACP]*)*(?:[/=](?:@n|t)[ACP]*)?"
_STREAMS = re.compile(
    r"\.?(?:[/=]nA*)*(?:[/=]@n)?"
    rf"|(\.?(?:[/=]nA*)*[/=]nA*)(?:C[AC]*{_REST}|[/=]t[ACP]*|(?=[/=]@?nA*[CP]){_REST})"
)
_OF_THE_START_TAG = {"name", "local-name", "namespace-uri", "true", "false"}
_DOWNWARD = {"self", "attribute", "child", "descendant", "descendant-or-self"}
_ONE_UP = {"parent", "following-sibling", "preceding-sibling"}


@lru_cache(maxsize=1024)
def levels_up(source: str) -> float:
    """At most how many ancestors of the element that it starts at a path needs."""
    levels = 0
    marked = [*((token[0], starts) for token, starts in tokens(source)), ("", False)]
    for (text, starts), (after, _) in pairwise(marked):
        if text == ".." or (after == "::" and text in _ONE_UP):
            levels += 1
        elif (
            (after == "::" and text not in _DOWNWARD)
            or (after == "(" and text in ("id", "lang"))
            or (starts and text in ("/", "//"))
        ):
            return math.inf
    return levels


def needed_whole(source: str, namespaces: Mapping[str, str]) -> list[str] | None:
    """Paths to the elements that must be complete before `source` can be tried on them.

    For `//shop/product[price > 1]/sku` that is `//shop/product`, and `//product` needs none.
    None means that the path may need the whole document.
    """
    needed, start, source = [], 0, narrowed(source, namespaces)
    outline = [*_outline(source, namespaces), ("|", len(source) + 1)]
    while outline:
        marks = "".join(mark for mark, _ in outline).partition("|")[0]
        lead = "" if marks.startswith(("/", "=", ".")) else "/"
        if not (found := _STREAMS.fullmatch(lead + marks)):
            return None
        if found[1]:
            needed.append(source[start : outline[found.end(1) - len(lead) - 1][1]])
        start = outline[len(marks)][1]
        del outline[: len(marks) + 1]
    return needed


def narrowed(source: str, namespaces: Mapping[str, str]) -> str:
    """The same path, with what start tags decide first: `a[b and @c]` is `a[@c][b and @c]`."""
    pieces, done, depth = [], 0, 0
    for token, _ in tokens(source):
        depth += (token[0] == "[") - (token[0] == "]")
        if token[0] == "[" and depth == 1:
            pieces.append(source[done : token.start()])
            done = token.start()
        elif token[0] == "]" and not depth:
            predicate = source[done + 1 : token.start()]
            if predicate_kind(predicate, namespaces) == "C":
                tests = (
                    one for one in _conjuncts(predicate) if predicate_kind(one, namespaces) == "A"
                )
                pieces += (f"[{one}]" for one in tests)
    return "".join(pieces) + source[done:]


def _conjuncts(source: str) -> list[str]:
    """Expressions that are each true wherever this one is."""
    found, start, depth = [], 0, 0
    for token, starts in tokens(source):
        text = token[0]
        depth += (text in ("[", "(")) - (text in ("]", ")"))
        if not (depth or starts) and text == "or":
            return []
        if not (depth or starts) and text == "and":
            found.append(source[start : token.start()])
            start = token.end()
    return [*found, source[start:]]


def _outline(source: str, namespaces: Mapping[str, str]) -> Iterator[tuple[str, int]]:
    """Each character of the outline, and where in the source it ends."""
    depth = opened = 0
    for token, _ in tokens(source):
        text = token[0]
        if text == "[":
            depth, opened = depth + 1, opened if depth else token.end()
        elif text == "]":
            if not (depth := depth - 1):
                yield predicate_kind(source[opened : token.start()], namespaces), token.end()
        elif depth or (text in "()" and re.search(r"\btext\s*\(?\s*$", source[: token.start()])):
            continue
        elif token["call"] is not None:
            yield "t" if text == "text" else "?", token.end()
        elif token["name"] or text == "*":
            yield "n", token.end()
        else:
            yield "=" if text == "//" else text if text in "/@.|" else "?", token.end()


def predicate_kind(source: str, namespaces: Mapping[str, str]) -> str:
    """Its character in an outline."""
    kind, previous = "A", ""
    for token, starts in tokens(source):
        text, call = token[0], token["call"] is not None
        if text in ("..", "::") or (starts and text in ("/", "//")) or (call and text == "id"):
            return "?"
        if starts and call and text in ("position", "last"):
            kind = "P"
        elif kind == "A" and (starts or text == "."):
            bare = call and source[token.end() :].lstrip(" \t\r\n(").startswith(")")
            child = not call and (token["name"] or text in "*.") and previous != "@"
            if (
                child
                or (bare and text not in _OF_THE_START_TAG)
                or text == "processing-instruction"
            ):
                kind = "C"
        previous = text
    if kind == "P":
        return kind
    try:
        is_number = isinstance(XPath(source, namespaces)(etree.Element("trial")), float)
    except ValueError:
        return "?"
    return "P" if is_number else kind
