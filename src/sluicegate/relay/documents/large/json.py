"""Reads JSON that is too large to build: values cost up to 30 times the memory of their text.

A large array or object only notes where its members are, in *runs* of a few KiB. It parses a run
again when one of those members is wanted. Small values are ordinary lists and dicts.
"""

from __future__ import annotations

import io
import re
from array import array
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache, lru_cache
from itertools import chain
from json import JSONDecodeError
from typing import Any, NoReturn

from ..json import DECODER, Document, Repeated, dump_json, parse_json, quote
from ..media import MAX_DEPTH

LARGE = 256 * 2**10
LONGEST_RUN = 16 * 2**10
SHORTEST_RUN = 256

_RUN_BITS = 24
_FEW_NAMES = 8

_BLANKS = re.compile(r"[ \t\n\r]*+")
_CLOSERS = {"[": "]", "{": "}"}


def read_json(text: str, what: str = "The body", first_line: int = 1) -> Any:
    """Accepts and refuses what `parse_json` does."""
    return parse_json(text, what, first_line, _read_large if len(text) > LARGE else DECODER.decode)


def is_in_runs(value: Any) -> bool:
    """If so, a change to anything in it would be lost."""
    return type(value) in (_Array, _Object)


def write_json(value: Any) -> bytes:
    """What `dump_json` makes, in UTF-8."""
    if not _is_large(value):
        return dump_json(value).encode()
    out = io.BytesIO()
    _write(value, out)
    return out.getvalue()


def _is_large(value: Any) -> bool:
    return len(value) > LARGE if isinstance(value, str) else isinstance(value, _Large)


def _write(value: _Large | str, out: io.BytesIO) -> None:
    if isinstance(value, _Large):
        value.write(out)
        return
    out.write(b'"')
    for start in range(0, len(value), LONGEST_RUN):
        out.write(quote(value[start : start + LONGEST_RUN])[1:-1].encode())
    out.write(b'"')


def listed(members: Mapping[str, Any], each: Callable[[Any], Iterable[Any]]) -> Sequence[Any]:
    """What `each` makes of an object, one item for a member. Of a large one, a run at a time."""
    if not isinstance(members, _Object):
        return list(each(members))
    items = _Array(lru_cache(maxsize=8)(lambda _, at: list(each(members.run(at)))))
    items.follow(members)
    return items


class _Large(Document):
    """Each run is a span of the text, or a list or dict whose one member is large itself."""

    __slots__ = ("_parse", "_runs", "_starts")
    brackets: str

    def __init__(self, parse: Callable[..., Any]) -> None:
        self._parse = parse
        self._runs: list[Any] = []
        self._starts = [0]

    def __len__(self) -> int:
        return self._starts[-1]

    def add(self, run: Any) -> Any:
        """Returns the run's members."""
        self._runs.append(run)
        members = self._members(run)
        self._starts.append(len(self) + len(members))
        return members

    def run(self, number: int) -> Any:
        return self._members(self._runs[number])

    def as_json(self) -> str:
        return write_json(self).decode()

    def write(self, out: io.BytesIO) -> None:
        out.write(self.brackets[0].encode())
        for number, run in enumerate(self._runs):
            out.write(b"," if number else b"")
            if isinstance(run, tuple):
                out.write(memoryview(dump_json(self._members(run)).encode())[1:-1])
            elif isinstance(run, list):
                _write(run[0], out)
            else:
                ((name, value),) = run.items()
                out.write(f"{dump_json(name)}:".encode())
                _write(value, out)
        out.write(self.brackets[1].encode())

    def _members(self, run: Any) -> Any:
        return self._parse(self.brackets, *run) if isinstance(run, tuple) else run


class _Array(_Large, Sequence[Any]):
    __slots__ = ()
    brackets = "[]"

    def follow(self, other: _Large) -> None:
        """Has as many runs as `other`, each as long, and known by its number."""
        self._runs, self._starts = [(at,) for at in range(len(other._runs))], other._starts

    def __iter__(self) -> Iterator[Any]:
        return chain.from_iterable(map(self._members, self._runs))

    def __getitem__(self, index: Any) -> Any:
        """A slice is an iterator."""
        at = range(len(self))[index]
        if isinstance(at, range):
            return map(self.__getitem__, at)
        number = bisect_right(self._starts, at) - 1
        return self.run(number)[at - self._starts[number]]


class _Object(_Large, Mapping[str, Any]):
    __slots__ = ("_found", "_index")
    brackets = "{}"

    def __init__(self, parse: Callable[[str, int, int], Any]) -> None:
        super().__init__(parse)
        self._found: dict[str, Any] = {}  # the run of each name that was asked for
        self._index: list[array[int]] = []

    def __iter__(self) -> Iterator[str]:
        return chain.from_iterable(map(self._members, self._runs))

    def items(self) -> Any:
        return chain.from_iterable(self._members(run).items() for run in self._runs)

    def values(self) -> Any:
        return listed(self, dict.values)

    def __getitem__(self, name: str) -> Any:
        if name in self._found:
            return self._members(self._found[name])[name]
        few = len(self._found) < _FEW_NAMES
        runs = self._runs if few else self._likely_runs(name)
        run: Any = next((run for run in runs if name in self._members(run)), {})
        if few:
            self._found[name] = run
        return self._members(run)[name]

    __eq__ = object.__eq__  # that of a Mapping would build it whole

    def _likely_runs(self, name: str) -> Iterator[Any]:
        """An entry of the index is most of a name's hash, and then the number of its run."""
        if not self._index:
            self._index = [array("q") for _ in range(64)]
            for number in range(len(self._runs)):
                for hashed in map(hash, self.run(number)):
                    self._index[hashed & 63].append(hashed >> _RUN_BITS << _RUN_BITS | number)
            for some in self._index:
                some[:] = array("q", sorted(some))
        some, first = self._index[hash(name) & 63], hash(name) >> _RUN_BITS << _RUN_BITS
        entries = some[bisect_left(some, first) : bisect_left(some, first + (1 << _RUN_BITS))]
        return (self._runs[entry - first] for entry in entries)


LISTS, MAPS = (list, _Array), (dict, _Object)
"""The types of a JSON array and of an object, however they were read."""


def _read_large(text: str) -> Any:
    @lru_cache(maxsize=8)
    def parse(brackets: str, start: int, end: int) -> Any:
        return _decode(brackets[0], text, start, end, brackets[1])

    value, end = _read_value(text, parse, _skip(text, 0), LONGEST_RUN)
    if (extra := _skip(text, end)) < len(text):
        _fail('""', text, end, extra)
    return value


def _read_value(text: str, parse: Any, start: int, reach: int) -> tuple[Any, int]:
    """A value, and where it ends. `reach` is how far to look for the end of a run.

    It is halved on the way down and grows with progress, or each level would look as far in vain.
    """
    opener = text[start : start + 1]
    if opener not in _CLOSERS:
        return DECODER.raw_decode(text, start)
    large = _Array(parse) if opener == "[" else _Object(parse)
    hashes = defaultdict[int, "array[int]"](lambda: array("q"))
    member = '[""' if opener == "[" else '{"":""'  # stands for what has been read
    at, before = start + 1, (opener, start + 1)
    if text.startswith(_CLOSERS[opener], first := _skip(text, at)):
        return large, first + 1
    while True:
        reach = min(max(reach, at - start), LONGEST_RUN)
        if found := _run().match(text, at, at + reach):
            end = found.end() - (text[found.end() - 1] == ",")
            members = large.add((at, end))
        else:
            name, value_at = _read_name(text, at, before) if opener == "{" else (None, at)
            value_at = _skip(text, value_at)
            if name is None and text.startswith("]", value_at):
                _fail(before[0], text, before[1], value_at)
            value, end = _read_value(text, parse, value_at, max(reach // 2, SHORTEST_RUN))
            run: Any = [value] if name is None else {name: value}
            if not _is_large(value):
                run, value = (at, end), None
            members = large.add(run)
        if opener == "{":
            for hashed in map(hash, members):
                hashes[hashed & 63].append(hashed)
        at = _skip(text, end) + 1
        if text[at - 1 : at] == _CLOSERS[opener]:
            _check_names(large, hashes)
            return large, at
        if text[at - 1 : at] != ",":
            _fail(member, text, end, at - 1)
        before = member, at - 1


def _read_name(text: str, at: int, before: tuple[str, int]) -> tuple[str, int]:
    """A member's name, and the place after its colon."""
    if not text.startswith('"', at := _skip(text, at)):
        _fail(before[0], text, before[1], at)
    name, end = DECODER.raw_decode(text, at)
    if not text.startswith(":", colon := _skip(text, end)):
        _fail('{""', text, end, colon)
    return name, colon + 1


def _check_names(large: _Large, hashes: Mapping[int, array[int]]) -> None:
    """A set of the names themselves would be many times the size of their text."""
    for some in hashes.values():
        if len(set(some)) < len(some):
            assert isinstance(large, _Object)
            twice = {hashed for hashed, count in Counter(some).items() if count > 1}
            for name, count in Counter(name for name in large if hash(name) in twice).items():
                if count > 1:
                    raise Repeated(name)


@cache
def _run() -> re.Pattern[str]:
    """Whole members, as far as quotes and brackets show. The decoder judges what is in them."""
    string, nested = r'"(?:[^"\\]++|\\.)*+"', "(?!)"
    for _ in range(MAX_DEPTH):
        nested = rf'[\[{{](?:[^"\[\]{{}}]++|{string}|{nested})*+[\]}}]'
    member = rf'[ \t\n\r]*+(?:[^"\[\]{{}},]++|{string}|{nested})++'
    return re.compile(rf"(?:{member}(?:,|(?=[\]}}])))++")


def _skip(text: str, at: int) -> int:
    blanks = _BLANKS.match(text, at)
    return blanks.end() if blanks else at


def _decode(before: str, text: str, start: int, end: int, after: str = "") -> Any:
    try:
        return DECODER.decode(f"{before}{text[start:end]}{after}")
    except JSONDecodeError as error:
        error.pos += start - len(before)
        raise


def _fail(before: str, text: str, start: int, fault: int) -> NoReturn:
    """Has the decoder meet the fault, so that it is told in the usual words."""
    _decode(before, text, start, fault + 1)
    raise AssertionError("the decoder saw no fault")
