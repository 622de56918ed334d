"""Writes out nodes of an XML document, each so that it can be read on its own."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from lxml import etree

from ...refusal import Refusal
from .. import media
from ..xml import Element
from ..xpath import is_element, string_value
from .xml import Stretch

MAX_NAMESPACES = 256


class Cutter:
    """`check` hears how many nodes have been written and how many bytes, and may raise."""

    def __init__(self, data: bytes, check: Callable[[int, int], None]) -> None:
        # lxml takes quadratic time to copy the namespaces that an element inherits.
        self._crowded = data.count(b"xmlns") > MAX_NAMESPACES
        self._check = check

    def one(self, node: Any) -> tuple[bytes, str]:
        """Its text and content type."""
        if not is_element(node):
            return string_value(node).encode(), media.TEXT
        self._check_namespaces(node)
        return etree.tostring(node, encoding="utf-8", with_tail=False), media.XML

    def each(
        self, growing: Iterable[Stretch], find: Callable[[Stretch], Iterable[Any]]
    ) -> Iterator[tuple[bytes, str]]:
        """One that is open around a mark is written that far, and goes on at the next pause."""
        opened: dict[Element, list[bytes]] = {}
        waiting: list[tuple[list[bytes], str]] = []  # an open element, and the nodes inside it
        nodes = size = 0
        for stretch in growing:
            around = set(stretch.around)
            for node in (*opened, *find(stretch)):
                if node in opened or node in around:
                    self._check_namespaces(node)
                    text, kind = stretch.new_text(node), media.XML
                else:
                    text, kind = self.one(node)
                if not (written := opened.pop(node, None)):
                    waiting.append((written := [], kind))
                    nodes += 1
                if node in around:
                    opened[node] = written
                written.append(text)
                size += len(text)
                self._check(nodes, size)
            outermost = next(iter(opened.values()), None)
            ready = next((n for n, each in enumerate(waiting) if each[0] is outermost), None)
            yield from ((b"".join(written), kind) for written, kind in waiting[:ready])
            del waiting[:ready]

    def _check_namespaces(self, element: Element) -> None:
        if self._crowded and len(element.nsmap) > MAX_NAMESPACES:
            raise Refusal(422, f"A part has more than {MAX_NAMESPACES} namespaces in scope.")
