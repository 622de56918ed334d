"""Cuts XML into the nodes that an XPath selects."""

import gc
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import compress, count, islice
from typing import Any

from lxml import etree

from ..documents import media
from ..documents.large.projection import Projection
from ..documents.large.reach import needed_whole
from ..documents.large.room import room_for
from ..documents.large.xml import Stretch, TooLarge, check_form, fits, stretches, with_tags
from ..documents.xml import Element, checked_utf8, parse_utf8
from ..documents.xpath import XPath, is_element, string_value
from ..part import Part
from ..refusal import Refusal
from .base import Bounds, Piece, take_text

MAX_NAMESPACES = 256
LARGE = 256 * 2**10

_READS_TEXT = re.compile(r"\b(text|node)\s*\(")


class ByXPath:
    """A large document is streamed if the path allows, and otherwise built whole or projected."""

    reads: str | None = media.XML

    def __init__(self, source: str, namespaces: Mapping[str, str], bounds: Bounds) -> None:
        self.name = f"the XPath {source}"
        self._bounds = bounds
        self._keep_cdata = not _READS_TEXT.search(source)
        self._path = XPath(source, namespaces, bounds.parts + 1, smart_strings=True)
        if not self._path.selects_nodes:
            raise ValueError(f"{source!r} gives a value. A split selects nodes, as //a does.")
        needed = needed_whole(source, namespaces)
        self._needed_whole = None if needed is None else [XPath(one, namespaces) for one in needed]
        self._projection = Projection(namespaces, [source], reads_results=False)

    def __call__(self, whole: Part) -> Iterator[Piece]:
        data = checked_utf8(take_text(whole))
        # lxml takes quadratic time to copy the namespaces that a part inherits.
        crowded = data.count(b"xmlns") > MAX_NAMESPACES
        room = room_for(len(data), self._bounds.max_body)
        if (len(data) <= LARGE or self._needed_whole is None) and fits(data, room):
            root = parse_utf8(data, keep_cdata=self._keep_cdata)
            return (_piece(node, crowded) for node in self._path(root))
        check_form(data, room)
        return self._cut_large(data, room, crowded)

    def _cut_large(self, data: bytes, room: int, crowded: bool) -> Iterator[Piece]:
        given = 0
        if self._needed_whole is not None:
            with suppress(TooLarge):
                growing = stretches(data, self._keep_cdata, self._needed_whole, room)
                for piece in self._stream(growing, self._ready, crowded):
                    given += 1
                    yield piece
                return
            gc.collect()  # the parser is in a cycle, and has the tree
        yield from islice(self._project(data, room, crowded), given, None)

    def _ready(self, stretch: Stretch) -> Iterator[Any]:
        """What the path finds between the marks. The nodes in the edge are the last."""
        nodes, edge = self._path(stretch.root), stretch.edge
        while nodes and edge is not None:
            element = nodes[-1] if is_element(nodes[-1]) else nodes[-1].getparent()
            if element is not edge and edge not in element.iterancestors():
                break
            nodes.pop()
        earlier = set(stretch.earlier)
        for node in nodes:
            is_attribute = not is_element(node) and node.is_attribute
            if (node.getparent() if is_attribute else node) not in earlier:
                yield node

    def _project(self, data: bytes, room: int, crowded: bool) -> Iterator[Piece]:
        """The path is run on a projection. The elements that it finds are then read in full."""
        root, numbers = self._projection.build(data, room)
        nodes = self._path(root)
        texts = [None if is_element(node) else _piece(node, crowded) for node in nodes]
        found, tags = set(filter(is_element, nodes)), self._projection.tags
        wanted = set(compress(numbers, map(found.__contains__, with_tags(root, tags))))
        del root, numbers, nodes, found
        numbering = count()

        def chosen(stretch: Stretch) -> Iterable[Element]:
            return compress(stretch.new_elements(tags), map(wanted.__contains__, numbering))

        elements = self._stream(stretches(data, self._keep_cdata), chosen, crowded)
        return (text or next(elements) for text in texts)

    def _stream(
        self, growing: Iterable[Stretch], find: Callable[[Stretch], Iterable[Any]], crowded: bool
    ) -> Iterator[Piece]:
        """A part that is open around a mark is written that far, and goes on at the next pause."""
        opened: dict[Element, list[bytes]] = {}
        waiting: list[tuple[list[bytes], str]] = []  # an open part, and those inside it
        parts = size = 0
        for stretch in growing:
            around = set(stretch.around)
            for node in (*opened, *find(stretch)):
                if node in opened or node in around:
                    _check_namespaces(node, crowded)
                    text, kind = stretch.new_text(node), media.XML
                else:
                    text, kind = _piece(node, crowded)
                if not (written := opened.pop(node, None)):
                    waiting.append((written := [], kind))
                    parts += 1
                if node in around:
                    opened[node] = written
                written.append(text)
                size += len(text)
                self._bounds.check(parts, size)
            outermost = next(iter(opened.values()), None)
            ready = next((n for n, each in enumerate(waiting) if each[0] is outermost), None)
            yield from ((b"".join(written), kind) for written, kind in waiting[:ready])
            del waiting[:ready]


def _piece(node: Any, crowded: bool) -> Piece:
    if not is_element(node):
        return string_value(node).encode(), media.TEXT
    _check_namespaces(node, crowded)
    return etree.tostring(node, encoding="utf-8", with_tail=False), media.XML


def _check_namespaces(element: Element, crowded: bool) -> None:
    if crowded and len(element.nsmap) > MAX_NAMESPACES:
        raise Refusal(422, f"A part has more than {MAX_NAMESPACES} namespaces in scope.")
