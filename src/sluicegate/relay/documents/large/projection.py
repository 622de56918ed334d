"""A projection: a copy of an XML document with only the nodes that some XPaths could look at."""

import io
import re
from array import array
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import cached_property
from itertools import compress, count
from typing import Any, NamedTuple

from lxml import etree

from ...refusal import Refusal
from ..xml import Element, parse_utf8
from ..xpath import XPath, string_value
from .needs import ANY, ROOT, Needs, Route, Unknown
from .reach import levels_up
from .room import no_room
from .xml import Stretch, stretches, tree_bytes, with_tags

_BY_NAME = re.compile(r"//[^/\[*]+")


class Projected(NamedTuple):
    root: Element
    size: int  # in memory
    tags: Sequence[str]  # those that the elements which the paths find may have
    numbers: Sequence[int]  # of each element with such a tag, among all that the document has

    def finder(self, found: Iterable[Element]) -> Callable[[Stretch], Iterable[Element]]:
        """Picks the same elements from each stretch of the document in turn."""
        tags, numbering = self.tags, count()
        chosen = map(set(found).__contains__, with_tags(self.root, tags))
        wanted = set(compress(self.numbers, chosen))
        return lambda new: compress(new.new_elements(tags), map(wanted.__contains__, numbering))


class Projection:
    """For paths that start at the root element, and `inner` ones that may start at any.

    With `reads_results`, the elements that they find keep their text.
    """

    def __init__(
        self,
        namespaces: Mapping[str, str],
        paths: Sequence[str],
        inner: Sequence[str] = (),
        reads_results: bool = True,
    ) -> None:
        self._namespaces = namespaces
        self._paths = [*((path, ROOT) for path in paths), *((path, ANY) for path in inner)]
        self._reads_results = reads_results

    def around_records(self, containers: Collection[str]) -> "Projection":
        """The same, but a path that stays inside its element may start only at `containers`.

        Those are local names.
        """
        starts = [(f"//*[local-name()='{name}']",) for name in containers]
        lesser = Projection(self._namespaces, (), (), self._reads_results)
        for path, start in self._paths:
            inside = start == ANY and not levels_up(path)
            lesser._paths += [(path, each) for each in (starts if inside else [start])]
        return self if lesser._paths == self._paths else lesser

    def build(self, data: bytes, room: int) -> Projected:
        """`data` must have passed `check_form`."""
        if not self._pruner:
            raise self._no_room(room)
        out, numbers = io.BytesIO(), array("i")
        seen = spent = 0
        for stretch in stretches(data):
            elements = list(stretch.new_elements(self._pruner.tags))
            kept, with_text = self._pruner.choose(stretch)
            numbers.extend(compress(count(seen), map(kept.__contains__, elements)))
            seen += len(elements)
            del elements  # lxml frees an element faster if no object stands for it
            self._pruner.prune(stretch, kept, with_text)
            out.write(text := stretch.new_text(stretch.root))
            if (spent := spent + tree_bytes(text)) > room:
                raise self._no_room(room)
        return Projected(parse_utf8(out.getvalue()), spent, self._pruner.tags, numbers)

    @cached_property
    def _pruner(self) -> "_Pruner | None":
        needs = Needs(self._namespaces)
        try:
            for path, start in self._paths:
                needs.add(path, start, self._reads_results)
        except Unknown:
            return None
        return _Pruner(needs)

    def _no_room(self, room: int) -> Refusal:
        paths = ", ".join(dict.fromkeys(path for path, _ in self._paths))
        return no_room(
            f"The XPath {paths[:60]} needs so much of this body at once that it",
            room,
            "split by name alone, as //product does, and read each part with where or a template",
        )


class _Finder:
    """Finds at least the elements that some routes lead to."""

    def __init__(self, routes: set[Route], namespaces: Mapping[str, str]) -> None:
        by_name = {route for route in routes if _BY_NAME.fullmatch("".join(route))}
        self._tags = [*map(_tag, by_name)]
        self._paths = [XPath("".join(route), namespaces) for route in routes - by_name]

    def __call__(self, root: Element) -> set[Element]:
        return set(with_tags(root, self._tags)).union(*(path(root) for path in self._paths))


class _Pruner:
    def __init__(self, needs: Needs) -> None:
        self._elements = _Finder(needs.elements, needs.namespaces)
        self._parents = _Finder(needs.parents, needs.namespaces)
        self._values = _Finder(needs.values, needs.namespaces)
        self._attributes = needs.attributes
        self.tags = [*{_tag(route) for route in needs.found}]

    def choose(self, stretch: Stretch) -> tuple[dict[Element, bool], set[Element]]:
        """The nodes that stay, each with whether a child of it does, and those that keep text.

        The elements around a mark stay, since what else they hold is not known.
        """
        root, parents = stretch.root, self._parents(stretch.root)
        marks = (n for n in (stretch.old_mark, stretch.mark, stretch.edge) if n is not None)
        kept = dict.fromkeys(self._elements(root).union([root], marks, parents, *parents), False)
        for node in list(kept):
            while (parent := node.getparent()) is not None and not kept.get(parent):
                kept[node := parent] = True
        return kept, parents | self._values(root)

    def prune(self, stretch: Stretch, kept: dict[Element, bool], with_text: set[Element]) -> None:
        unfinished = {stretch.edge, *stretch.around}  # the parser may still add to their tails
        waiting = [(stretch.root, False)]
        while waiting:
            element, keeps_text = waiting.pop()
            keeps_text = keeps_text or element in with_text
            self._prune_attributes(element)
            if not kept[element]:
                text = (
                    (string_value(element) if len(element) else element.text)
                    if keeps_text
                    else None
                )
                del element[:]
                _put(element, None, [text])
                continue
            last, texts = None, [element.text]
            for child in element:
                if child not in kept:
                    if keeps_text:
                        inside = string_value(child) if isinstance(child.tag, str) else None
                        texts += inside, child.tail
                    element.remove(child)
                    continue
                _put(element, last, texts if keeps_text else ())
                last, texts = child, [child.tail]
                if child is not stretch.edge and isinstance(child.tag, str):
                    waiting.append((child, keeps_text))
            if last not in unfinished:
                _put(element, last, texts if keeps_text else ())

    def _prune_attributes(self, element: Element) -> None:
        if not self._attributes:
            element.attrib.clear()
        elif "*" not in self._attributes:
            attributes = element.attrib
            for name in attributes.keys():  # noqa: SIM118
                if str(name).rpartition("}")[2] not in self._attributes:
                    del attributes[name]


def _tag(route: Route) -> str:
    """One that every element at the end of the route has."""
    return "{*}" + route[-1].lstrip("/").partition("[")[0].rpartition(":")[2]


def _put(parent: Element, after: Element | None, texts: Sequence[str | None]) -> None:
    text: Any = "".join(filter(None, texts)) or None
    if texts == [""]:  # an empty CDATA section, which libxml2 takes for a text node
        text = etree.CDATA("")
    if after is None:
        parent.text = text
    else:
        after.tail = text
