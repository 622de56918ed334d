"""Lets a template read every field of a large document's records, a few records at a time."""

from lxml import etree

from ...refusal import Refusal
from ..xml import Element, parse_utf8
from ..xpath import XPath
from .cutting import Cutter
from .projection import Projected
from .reach import levels_up
from .xml import stretches, tree_bytes

_TEXT_BYTES, _TREE_BYTES = 200, 1000  # that a record takes beside its content, in each form
_MOST_CONTAINERS = 4
_KEPT_BUILT = 4 * 2**20
_MOST_READINGS = 20  # of the document, for records of many names, or read over and over


Containers = tuple[str, ...] | None
"""The local names of elements that cannot be records. None means that no element can."""


class MustBeProjected(Exception):
    """The template has to start again, with these `containers`."""

    def __init__(self, containers: Containers) -> None:
        self.containers = containers


class Records:
    """A projection that has nothing for the paths which stay inside the element they start at.

    Such an element is a *record*. It is kept as text, and built when one of those paths is run.
    """

    def __init__(
        self, projected: Projected, containers: tuple[str, ...], data: bytes, room: int
    ) -> None:
        self._projected, self._containers = projected, containers
        self._data = data
        self._room = room - projected.size
        self._texts: dict[Element, bytes] = {}
        self._built: dict[Element, Element] = {}
        self._held = self._largest = self._read = 0

    def start_for(self, path: XPath, element: Element) -> Element:
        """What to run the path on, so that it finds what it would from `element` in the whole."""
        levels = levels_up(path.source)
        if not levels and element in self._built:
            return self._built[element]
        if (top := element.getroottree().getroot()) is self._projected.root:
            is_record = not (self._containers and _name(element) in self._containers)
            return self._build(element) if is_record and not levels else element
        if not levels or levels <= len([*element.iterancestors()]):
            return element
        if path.is_quick:  # it goes down from the top
            return self._projected.root
        raise self._no_record(top)

    def _no_record(self, element: Element) -> MustBeProjected:
        more = len(self._containers) < _MOST_CONTAINERS
        return MustBeProjected((*self._containers, _name(element)) if more else None)

    def _build(self, record: Element) -> Element:
        if record not in self._texts:
            self._cut_all(record)
        text = self._texts[record]
        size = _TREE_BYTES + tree_bytes(text)
        self._largest, self._read = max(self._largest, size), self._read + len(text)
        if self._read > _MOST_READINGS * len(self._data):
            raise MustBeProjected(None)
        if size > self._room:
            raise self._no_record(record)
        if self._held + size > min(self._largest + _KEPT_BUILT, self._room):
            self._built, self._held = {}, 0
        self._held += size
        built = self._built[record] = parse_utf8(text)
        return built

    def _cut_all(self, like: Element) -> None:
        def check(count: int, size: int) -> None:
            if _TEXT_BYTES * count + size > self._room:
                raise self._no_record(like)

        self._read += len(self._data)
        records = [*self._projected.root.iter(like.tag)]
        growing = stretches(self._data, keep_cdata=True)  # or an empty section would be lost
        cut = Cutter(self._data, check).each(growing, self._projected.finder(records))
        try:
            for record, (text, _) in zip(records, cut, strict=True):
                self._texts[record] = text
        except Refusal:  # for their namespaces
            raise self._no_record(like) from None
        self._room -= sum(_TEXT_BYTES + len(self._texts[record]) for record in records)


def _name(element: Element) -> str:
    return etree.QName(element).localname
