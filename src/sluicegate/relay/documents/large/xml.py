"""Reads XML that is too large to build: a tree costs up to 50 times the memory of its text."""

import re
import secrets
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import filterfalse
from typing import Any, NamedTuple

from lxml import etree

from .. import deadline
from ..xml import Element, check_depth, checked_utf8, faults_refused, parse_utf8, parser_options
from ..xpath import XPath
from .room import no_room, room_for

SHORTEST_STRETCH = 64 * 2**10
_MOST_PAUSES = 64  # at each, what could not be removed is searched again
_FEED = 16 * 2**10
_NODE_BYTES, _ATTRIBUTE_BYTES = 128, 240  # in libxml2
_DENSEST = 64  # bytes of tree for a byte of text, at most

_ROOT = re.compile(rb"(?>[^<]++|<!--.*?-->|<\?.*?\?>)*+(<(?:[^\s/>:]++:)?([^\s/>]++))", re.S)
_NAME = re.compile(rb"<[^\s<>!?/]++")
_ATTRIBUTE = re.compile(rb"""\s++[^\s<>=]++\s*+=\s*+(?:"[^"<]*+"|'[^'<]*+')""")


class TooLarge(Exception):
    """An element that had to be complete has outgrown the room."""


class Stretch(NamedTuple):
    """The tree at a pause. What is new and ready stands between the `old_mark` and the `mark`."""

    root: Element
    earlier: Sequence[Element]  # the elements around the old mark, from the root down
    around: Sequence[Element]  # the same for the mark
    old_mark: Element | None  # none in the first stretch
    mark: Element | None  # none in the last
    edge: Element | None  # the one node after the mark, which the parser may still add to

    def new_elements(self, tags: Sequence[str]) -> Iterator[Element]:
        """In document order. Only for stretches that were asked to keep nothing whole."""
        return filterfalse({*self.earlier, self.edge}.__contains__, with_tags(self.root, tags))

    def new_text(self, element: Element) -> bytes:
        """As much of the element, written out, as is between the marks."""
        text = etree.tostring(element, encoding="utf-8", with_tail=False)
        if self.old_mark is not None and element in self.earlier:
            text = text.partition(etree.tostring(self.old_mark, with_tail=False))[2]
        if self.mark is not None and element in self.around:
            text = text.partition(etree.tostring(self.mark))[0]
        return text


def with_tags(root: Element, tags: Sequence[str]) -> Iterator[Element]:
    """Many times quicker than an XPath. A tag is written as for lxml, as in `{*}product`."""
    return root.iter(*tags) if tags else iter(())


def tree_bytes(data: bytes, start: int = 0, end: int | None = None) -> int:
    """About how much memory a tree takes. Signs that are only text make it seem more."""
    opened, closed, ended, joined, equals = (
        data.count(sign, start, end) for sign in (b"<", b"</", b">", b"><", b"=")
    )
    nodes = opened - closed + min(ended - joined, opened + 1)
    return len(memoryview(data)[start:end]) + _NODE_BYTES * nodes + _ATTRIBUTE_BYTES * equals


def fits(data: bytes, room: int) -> bool:
    return _DENSEST * len(data) <= room or tree_bytes(data) <= room


def check_xml(text: str, what: str) -> None:
    """Refuses what `parse_utf8` does, without taking much memory."""
    data = checked_utf8(text, what)
    if fits(data, room_for(0)):
        parse_utf8(data, what)
    else:
        check_form(data, room_for(len(data)), what)
        deque(stretches(data, what=what), 0)  # for the depth


def check_form(data: bytes, room: int, what: str = "The body") -> None:
    """Before `stretches`, so that a fault at the end is told as such, and in the usual words."""
    deadline.end_trial()
    if _ATTRIBUTE_BYTES * _crowded_attributes(data) > room:
        cause = f"{what} has thousands of attributes on one element, and they"
        raise no_room(cause, room, "make them elements")
    parser: Any = etree.XMLParser(target=_NoTree(), **parser_options(False))  # type: ignore[arg-type]
    with faults_refused(what):
        etree.fromstring(data, parser)
        for error in parser.error_log.filter_from_errors():  # of namespaces, which lxml let pass
            told = error.message, error.type, error.line, error.column
            raise etree.XMLSyntaxError(*told)  # type: ignore[call-arg]


def stretches(
    data: bytes,
    keep_cdata: bool = False,
    whole: Sequence[XPath] = (),
    room: int = 0,
    what: str = "The body",
) -> Iterator[Stretch]:
    """A tree that is emptied as it grows. The caller may change what is before the mark.

    No mark goes inside an element that a path in `whole` finds. One that needs more than `room`
    raises TooLarge.
    """
    earlier: list[Element] = []
    old_mark = old_edge = None
    held = counted = 0
    for root, read in _grow(data, keep_cdata, what):
        if read is None:
            yield Stretch(root, earlier, [], old_mark, None, None)
            return
        complete = {element for path in whole for element in path(root)}
        around, edge = [], root
        while edge not in complete and len(edge):
            around.append(edge)
            edge = edge[-1]
        held = held + tree_bytes(data, counted, read) if edge is old_edge else 0
        if old_edge is None and root in complete:
            held, read = tree_bytes(data), len(data)  # it will all be needed
        if edge in complete and held > room:
            raise TooLarge
        counted, old_edge = max(read, counted), edge
        if edge is root:
            continue
        edge.addprevious(mark := etree.ProcessingInstruction(f"m{secrets.token_hex()}"))
        yield Stretch(root, earlier, around, old_mark, mark, edge)
        for element in around:
            del element[: -2 if element is around[-1] else -1]
        earlier, old_mark = around, mark


def _grow(data: bytes, keep_cdata: bool, what: str) -> Iterator[tuple[Element, int | None]]:
    """The root after each stretch, and how many bytes have been read: None at the end."""
    start = _ROOT.match(data)
    assert start
    tag, options = f"{{*}}{start[2].decode()}", parser_options(keep_cdata)
    parser = etree.XMLPullParser(("start", "end"), tag=tag, **options)
    stretch = max(len(data) // _MOST_PAUSES, SHORTEST_STRETCH)
    root: Any = None
    feed, paused_at = min(_FEED, stretch), 0
    with faults_refused(what):
        for at in range(start.start(1), len(data), feed):
            parser.feed(data[at : at + feed])
            events = list(parser.read_events())
            root = events[0][1] if root is None and events else root
            if ("end", root) in events:
                break
            if root is not None and at - paused_at >= stretch:
                paused_at = at
                check_depth(root, what)
                yield root, at + feed
        else:
            root = parser.close()
    check_depth(root, what)
    yield root, None


class _NoTree:
    def close(self) -> None:
        pass


def _crowded_attributes(data: bytes) -> int:
    """How many are in very long tags. The parser takes a tag in all at once."""
    count = at = 0
    while at < len(data):
        if data.find(b"<", at, at + _FEED) < 0:
            found = _NAME.match(data, max(data.rfind(b"<", 0, at), 0))
            while found := found and _ATTRIBUTE.match(data, found.end()):
                count += 1
            at = data.find(b"<", at) % (len(data) + 1)
        at += _FEED
    return count
