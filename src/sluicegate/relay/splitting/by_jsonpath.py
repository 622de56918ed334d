"""Cuts JSON into the values that a JSONPath selects."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from jsonpath import JSONPath, JSONPathEnvironment, JSONPathError, JSONPathMatch
from jsonpath.filter import BaseExpression, IntegerLiteral
from jsonpath.function_extensions import Match
from jsonpath.parse import Parser
from jsonpath.selectors import Filter
from jsonpath.stream import TokenStream

from ..documents import deadline, media
from ..documents.large.json import LISTS, MAPS, read_json, write_json
from ..part import Part
from .base import Piece, take_text

_QUOTED = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""")
_MANY_VALUES = re.compile(r"\.\.|[*?:]")


class _Pattern(Match):
    """A filter's match() or search(), which gives up at the deadline."""

    def __init__(self, method: str) -> None:
        super().__init__(thread_safe=True)
        self._method = method

    def __call__(self, value: object, pattern: object) -> bool:
        if not isinstance(value, str) or not isinstance(pattern, str):
            return False
        if (compiled := self.check_cache(pattern)) is None:
            return False
        find = getattr(compiled, self._method)
        return bool(find(value, timeout=deadline.left(), concurrent=True))


class _Parser(Parser):
    def parse_integer_literal(self, stream: TokenStream) -> BaseExpression:
        """The library reads it as a float, which makes a long id equal to its neighbours."""
        text = stream.current().value
        literal = super().parse_integer_literal(stream)
        return IntegerLiteral(value=int(text)) if text.lstrip("-").isdigit() else literal


class _Environment(JSONPathEnvironment):
    parser_class = _Parser
    max_recursion_depth = media.MAX_DEPTH + 1

    def setup_function_extensions(self) -> None:
        super().setup_function_extensions()
        self.function_extensions |= {"match": _Pattern("fullmatch"), "search": _Pattern("search")}

    def getitem(self, obj: Any, key: Any) -> Any:
        """The library would slice a string into its characters."""
        return () if isinstance(obj, str) else super().getitem(obj, key)

    def _eq(self, left: object, right: object) -> bool:
        """Inside an array or an object, the library takes true for 1."""
        if not super()._eq(left, right):
            return False
        if type(left) in LISTS and type(right) in LISTS:
            return all(map(self._eq, left, right))  # type: ignore[call-overload]
        if isinstance(left, MAPS) and isinstance(right, MAPS):
            return all(self._eq(value, right[name]) for name, value in left.items())
        return True

    def is_truthy(self, obj: object) -> bool:
        deadline.step()
        return super().is_truthy(obj)


class _Match(JSONPathMatch):
    """A match that keeps no path and no children: a long name would be copied into each."""

    __slots__ = ()

    def __init__(self, obj: object, root: Any) -> None:
        super().__init__(filter_context={}, obj=obj, parent=None, path="", parts=(), root=root)

    def new_child(self, obj: object, key: int | str) -> JSONPathMatch:
        deadline.step()
        return _Match(obj, self.root)

    def add_child(self, *children: JSONPathMatch) -> None:
        pass


class ByJsonPath:
    reads: str | None = media.JSON

    def __init__(self, source: str) -> None:
        self.name = f"the JSONPath {source}"
        try:
            path = _Environment(strict=True).compile(source)
        except JSONPathError as error:
            cause = error.args[0] if source.startswith("$") else 'start with "$", as "$.a[*]" does'
            raise ValueError(f"{source!r} is not valid JSONPath (RFC 9535): {cause}.") from None
        assert isinstance(path, JSONPath)  # strict syntax has no compound paths
        self._segments = path.segments
        # A query inside a filter runs where its steps cannot be counted.
        self._searches = any(
            isinstance(selector, Filter) and _MANY_VALUES.search(_QUOTED.sub("", str(selector)), 1)
            for segment in path.segments
            for selector in segment.selectors
        )

    def __call__(self, whole: Part) -> Iterator[Piece]:
        if self._searches:
            deadline.end_trial()
        root = read_json(take_text(whole))
        matches: Iterable[JSONPathMatch] = [_Match(root, root)]
        for segment in self._segments:
            matches = segment.resolve(matches)
        for match in matches:
            yield write_json(match.obj), media.JSON
