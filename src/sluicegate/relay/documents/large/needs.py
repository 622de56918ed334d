"""Which nodes of a document some XPaths could ever look at."""

from collections.abc import Iterable, Mapping
from itertools import pairwise

from ..xpath import NODE_TYPES, tokens
from .reach import narrowed, predicate_kind

Route = tuple[str, ...]
"""Steps down from the top, as in ("//product[@new]", "/sku"), which only start tags decide.

Routes stand for the nodes that a part of a path leads to. They may find more, but never fewer.
"""

TOP: Route = ()
ROOT: Route = ("/*",)
ANY: Route = ("//*",)

_ATTRIBUTE, _LEAF = "/@", "/#"  # last steps that lead to what is no element
_READS_NO_TEXT = {"count", "not", "boolean", "name", "local-name", "namespace-uri"}
_READS_THE_CONTEXT = {"string", "string-length", "normalize-space", "number"}
_OPERATORS = {"or", "and", "div", "mod", *"=!<>+-*"}


class Unknown(Exception):
    """The path may look at anything."""


class Needs:
    """A path finds the same in any copy of a document that has these nodes and their ancestors."""

    def __init__(self, namespaces: Mapping[str, str]) -> None:
        self.namespaces = namespaces
        self.elements: set[Route] = set()
        self.parents: set[Route] = set()  # elements whose every child is needed, text included
        self.values: set[Route] = set()  # elements of whose content only the text is needed
        self.attributes: set[str] = set()  # local names, or *
        self.found: set[Route] = set()  # elements that a path gives

    def add(self, source: str, start: Route, reads_result: bool) -> None:
        """Takes a valid XPath. Raises Unknown."""
        reader = _Reader(narrowed(source, self.namespaces), self)
        found = reader.expression({start})
        reader.expect("")
        if reads_result:
            self.read(found)
        self.found.update(route for route in found if route and _may_have_children(route))

    def read(self, routes: Iterable[Route]) -> None:
        self.values.update(route or ROOT for route in routes if _may_have_children(route))

    def step(self, route: Route, axis: str, test: str, only: str) -> set[Route]:
        """Where `axis::test` leads. `only` has its first predicates, if start tags decide them."""
        named = test != "*" and not test.endswith(")")
        if axis == "self":
            return {route}
        if axis == "parent":
            return {(f"//{test}",)} if named else _parents(route)
        if axis == "ancestor":
            return {(f"//{test}",)} if named else {TOP, ANY}
        if axis.endswith("-or-self"):
            return {route, *self.step(route, axis.removesuffix("-or-self"), test, only)}
        if axis.endswith("-sibling"):
            return {to for up in _parents(route) for to in self.step(up, "child", test, only)}
        if axis in ("following", "preceding"):
            return self.step(TOP, "descendant", test, only)
        if axis == "namespace":
            raise Unknown
        if not _may_have_children(route):
            return set()
        if axis == "attribute":
            self.attributes.add(test.rpartition(":")[2] if named else "*")
            return {(*route, _ATTRIBUTE)}
        if test.endswith(")"):
            return self._leaves(route, axis, test)
        if route[-1:] == ANY:
            route, axis = route[:-1], "descendant"
        self.elements.add(to := (*route, f"{'/' if axis == 'child' else '//'}{test}{only}"))
        return {to}

    def _leaves(self, route: Route, axis: str, test: str) -> set[Route]:
        if route == TOP and test != "text()":
            raise Unknown  # what is outside the root element is not kept
        parents = {route} if axis == "child" else {route, (*route, "//*")}
        self.parents |= parents - {TOP}
        found = {(*parent, _LEAF) for parent in parents}
        return found | self.step(route, axis, "*", "") if test == "node()" else found


def _may_have_children(route: Route) -> bool:
    return route[-1:] not in ((_ATTRIBUTE,), (_LEAF,))


def _parents(route: Route) -> set[Route]:
    above = route[:-1]
    return {above, (*above, "//*")} if route and route[-1].startswith("//") else {above}


class _Reader:
    """Follows the grammar of XPath 1.0. Each rule returns the routes to the nodes that it gives."""

    def __init__(self, source: str, needs: Needs) -> None:
        self._source = source
        self._needs = needs
        self._tokens = [token for token, _ in tokens(source)]
        self._texts = [*(token[0] for token in self._tokens), "", ""]
        self._at = 0

    def expect(self, text: str) -> None:
        if self._take() != text:
            raise Unknown

    def expression(self, context: set[Route]) -> set[Route]:
        """Precedence does not matter here, only whether the text of an operand is read."""
        operands, computes = [], [False]
        while True:
            while self._skip("-"):
                computes[-1] = True
            operands.append(self._path(context))
            while self._skip("|"):
                operands[-1] = operands[-1] | self._path(context)
            if self._next not in _OPERATORS:
                break
            computes.append(self._take() not in ("or", "and"))
            self._skip("=")
        for operand, sides in zip(operands, pairwise([*computes, False]), strict=True):
            if any(sides):
                self._needs.read(operand)
        return operands[0] if len(operands) == 1 else set()

    def _path(self, context: set[Route]) -> set[Route]:
        if self._next[:1] in ('"', "'") or self._next.lstrip(".")[:1].isdigit():
            self._take()
            return set()
        if self._skip("("):
            found = self.expression(context)
            self.expect(")")
            self._predicates(found)
        elif self._next in ("/", "//"):
            found = {TOP}
        elif self._texts[self._at + 1] == "(" and self._next not in NODE_TYPES:
            self._call(context)
            return set()
        else:
            found = self._step(context, deep=False)
        while self._next in ("/", "//"):
            found = self._step(found, deep=self._take() == "//")
        return found

    def _call(self, context: set[Route]) -> None:
        if (name := self._take()) == "id":
            raise Unknown
        if name == "lang":
            self._needs.attributes.add("lang")
        self.expect("(")
        if self._next == ")" and name in _READS_THE_CONTEXT:
            self._needs.read(context)
        while not self._skip(")"):
            argument = self.expression(context)
            if name not in _READS_NO_TEXT:
                self._needs.read(argument)
            self._skip(",")

    def _step(self, context: set[Route], deep: bool) -> set[Route]:
        """`deep` is for a step after `//`."""
        needs, (axis, test) = self._needs, self._axis_and_test()
        if deep and axis == "child":
            axis = "descendant"
        elif deep:
            below = ("*", f"[@{test}]") if axis == "attribute" else ("node()", "")
            context = {to for at in context for to in needs.step(at, "descendant-or-self", *below)}
        only = self._start_tag_predicates()
        found = {to for route in context for to in needs.step(route, axis, test, only)}
        self._predicates(found)
        return found

    def _axis_and_test(self) -> tuple[str, str]:
        if self._next in (".", ".."):
            return "self" if self._take() == "." else "parent", "node()"
        axis = "attribute" if self._skip("@") else "child"
        if self._texts[self._at + 1] == "::":
            axis, _ = self._take(), self._take()
        if not (test := self._take()) or not (test == "*" or self._tokens[self._at - 1]["name"]):
            raise Unknown
        if not self._skip("("):
            return axis, test
        while self._take() != ")":
            pass
        return axis, f"{test}()"

    def _start_tag_predicates(self) -> str:
        """Those that come next, which are left to be read."""
        only, depth, start = "", 0, 0
        for token in self._tokens[self._at :]:
            if not depth:
                if token[0] != "[":
                    break
                start = token.end()
            if not (depth := depth + (token[0] == "[") - (token[0] == "]")):
                predicate = self._source[start : token.start()]
                if predicate_kind(predicate, self._needs.namespaces) != "A":
                    break
                only += f"[{predicate}]"
        return only

    def _predicates(self, context: set[Route]) -> None:
        while self._skip("["):
            self.expression(context)
            self.expect("]")

    @property
    def _next(self) -> str:
        return self._texts[self._at]

    def _take(self) -> str:
        self._at += 1
        return self._texts[self._at - 1]

    def _skip(self, text: str) -> bool:
        self._at += (found := self._next == text)
        return found
