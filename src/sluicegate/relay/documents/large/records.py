"""Lets a template read every field of a large document's records, a few records at a time."""

from ...refusal import Refusal
from ..xml import Element, parse_utf8
from ..xpath import XPath
from .cutting import Cutter
from .projection import Projection
from .reach import levels_up
from .xml import stretches, tree_bytes

_TEXT_BYTES, _TREE_BYTES = 200, 1000  # that a record takes beside its content, in each form
_KEPT_BUILT = 4 * 2**20
_MOST_READINGS = 20  # of the document, by a template that keeps coming back to its records


class MustBeProjected(Exception):
    """The template has to start again, on a projection for all of its paths."""


class Records:
    """A projection that has nothing for the paths which stay inside the element they start at.

    Such an element is a *record*. It is kept as text, and built when one of those paths is run.
    """

    def __init__(self, projection: Projection, data: bytes, room: int) -> None:
        self._projected = projection.build(data, room)
        self.root = self._projected.root
        self._data = data
        self._room = room - self._projected.size
        self._texts: dict[Element, bytes] = {}
        self._built: dict[Element, Element] = {}
        self._held = self._largest = self._read = 0

    def start_for(self, path: XPath, element: Element) -> Element:
        """What to run the path on, so that it finds what it would from `element` in the whole."""
        levels = levels_up(path.source)
        if not levels and element in self._built:
            return self._built[element]
        if element.getroottree().getroot() is self.root:
            return element if levels else self._build(element)
        if levels and levels > len([*element.iterancestors()]):
            raise MustBeProjected
        return element

    def _build(self, record: Element) -> Element:
        if record not in self._texts:
            self._cut_all(record.tag)
        text = self._texts[record]
        size = _TREE_BYTES + tree_bytes(text)
        self._largest, self._read = max(self._largest, size), self._read + len(text)
        if size > self._room or self._read > _MOST_READINGS * len(self._data):
            raise MustBeProjected
        if self._held + size > min(self._largest + _KEPT_BUILT, self._room):
            self._built, self._held = {}, 0
        self._held += size
        built = self._built[record] = parse_utf8(text)
        return built

    def _cut_all(self, tag: str) -> None:
        def check(count: int, size: int) -> None:
            if _TEXT_BYTES * count + size > self._room:
                raise MustBeProjected

        records = [*self.root.iter(tag)]
        growing = stretches(self._data, keep_cdata=True)  # or an empty section would be lost
        cut = Cutter(self._data, check).each(growing, self._projected.finder(records))
        try:
            for record, (text, _) in zip(records, cut, strict=True):
                self._texts[record] = text
        except Refusal:  # for their namespaces
            raise MustBeProjected from None
        self._room -= sum(_TEXT_BYTES + len(self._texts[record]) for record in records)
