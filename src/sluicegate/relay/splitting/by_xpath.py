"""Cuts XML into the nodes that an XPath selects."""

import gc
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any

from ..documents import media
from ..documents.large.cutting import Cutter
from ..documents.large.projection import Projection
from ..documents.large.reach import needed_whole
from ..documents.large.room import room_for
from ..documents.large.xml import Stretch, TooLarge, check_form, fits, stretches
from ..documents.xml import checked_utf8, parse_utf8
from ..documents.xpath import XPath, is_element
from ..part import Part
from .base import Bounds, Piece, take_text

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
        cutter = Cutter(data, self._bounds.check)
        room = room_for(len(data), self._bounds.max_body)
        if (len(data) <= LARGE or self._needed_whole is None) and fits(data, room):
            root = parse_utf8(data, keep_cdata=self._keep_cdata)
            return map(cutter.one, self._path(root))
        check_form(data, room)
        return self._cut_large(data, room, cutter)

    def _cut_large(self, data: bytes, room: int, cutter: Cutter) -> Iterator[Piece]:
        given = 0
        if self._needed_whole is not None:
            with suppress(TooLarge):
                growing = stretches(data, self._keep_cdata, self._needed_whole, room)
                for piece in cutter.each(growing, self._ready):
                    given += 1
                    yield piece
                return
            gc.collect()  # the parser is in a cycle, and has the tree
        yield from islice(self._project(data, room, cutter), given, None)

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

    def _project(self, data: bytes, room: int, cutter: Cutter) -> Iterator[Piece]:
        """The path is run on a projection. The elements that it finds are then read in full."""
        projected = self._projection.build(data, room)
        nodes = self._path(projected.root)
        texts = [None if is_element(node) else cutter.one(node) for node in nodes]
        find = projected.finder(filter(is_element, nodes))
        elements = cutter.each(stretches(data, self._keep_cdata), find)
        return (text or next(elements) for text in texts)
