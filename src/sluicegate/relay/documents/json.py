"""Reads and writes JSON without changing a number."""

import json
import re
from array import array
from collections.abc import Callable
from itertools import accumulate
from json.encoder import encode_basestring
from typing import Any, NoReturn, Self

from ..refusal import Refusal
from . import deadline
from .media import MAX_DEPTH, MAX_NODES, place

SURROGATE = re.compile("[\ud800-\udfff]")

_CHUNK = 1 << 20
_QUICK = 2048  # characters that are parsed too quickly to be worth counting
_DEPTH_CHANGE = bytes.maketrans(b"[{]},", b"\x01\x01\xff\xff\x00")
_NOT_STRUCTURE = bytes(set(range(256)) - set(b"[{]},"))
_UP_TO_CONSTANT = re.compile(r'(?:[^"NI]++|"(?:[^"\\]++|\\.)*+")*+')


class Number(float):
    """A number that is written as it was read: 1.10, -0, 1e400."""

    __slots__ = ("text",)
    text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number.text = text
        return number

    def __repr__(self) -> str:
        return self.text


def integer(text: str) -> int | Number:
    return Number(text) if text == "-0" or len(text) > 1000 else int(text)


class Document:
    """A whole message or a large value, which can stand as one value in a JSON text."""

    __slots__ = ()

    def as_json(self) -> str:
        raise NotImplementedError


class Repeated(Exception):
    pass


class _Constant(Exception):
    pass


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        raise Repeated(next(name for name, _ in pairs if members.pop(name, pairs) is pairs))
    return members


def _constant(name: str) -> NoReturn:
    raise _Constant(name)


DECODER = json.JSONDecoder(
    parse_float=Number, parse_int=integer, parse_constant=_constant, object_pairs_hook=_object
)


def parse_json(
    text: str,
    what: str = "The body",
    first_line: int = 1,
    decode: Callable[[str], Any] = DECODER.decode,
) -> Any:
    if len(text) > _QUICK and (trial := deadline.current_trial()):
        trial.step(text.count(",") + text.count("[") + text.count("{"))
    if len(text) > MAX_NODES or text.count("[") + text.count("{") > MAX_DEPTH:
        _check_extent(text, what)
    try:
        return decode(text)
    except json.JSONDecodeError as error:
        offset, cause = error.pos, error.msg.removesuffix(" at").removesuffix(" starting")
        if cause == "Extra data" and "\n" in text[:offset]:
            cause += ". For JSON Lines, use split = { lines = true }"
    except _Constant as error:
        before = _UP_TO_CONSTANT.match(text)
        offset, cause = before.end() if before else 0, f"JSON has no {error}"
    except Repeated as error:
        name = error.args[0][:80]
        raise Refusal(400, f"{what} has the name {name!r} twice in one JSON object.") from None
    raise Refusal(400, f"{what} is not valid JSON at {place(text, offset, first_line)}: {cause}.")


def _check_extent(text: str, what: str) -> None:
    """Refuses a document that is too deep or has too many values, before any is built."""
    depth = values = quoted = 0
    carried = b""
    for start in range(0, len(text), _CHUNK):
        chunk = carried + text[start : start + _CHUNK].encode(errors="replace")
        chunk = chunk.replace(b"\\\\", b"").replace(b'\\"', b"")
        carried = b"\\" if chunk.endswith(b"\\") else b""
        pieces = chunk.split(b'"')
        changes = b"".join(pieces[quoted::2]).translate(_DEPTH_CHANGE, _NOT_STRUCTURE)
        quoted = (quoted + len(pieces) - 1) % 2
        if max(accumulate(array("b", changes), initial=depth)) > MAX_DEPTH:
            raise Refusal(422, f"{what} is nested more than {MAX_DEPTH} levels deep.")
        depth += changes.count(1) - changes.count(255)
        values += len(changes) - changes.count(255)
        if values > MAX_NODES:
            raise Refusal(
                422, f"{what} has more than {MAX_NODES:,} JSON values. Send it in smaller pieces."
            )


def quote(text: str) -> str:
    quoted = encode_basestring(text)
    if quoted.isascii():
        return quoted
    return SURROGATE.sub(lambda half: f"\\u{ord(half[0]):x}", quoted)


def dump_json(value: Any, spend: Callable[[int], None] | None = None, depth: int = 0) -> str:
    """Compact JSON on one line. `spend` hears the size of each leaf and may raise."""
    if depth > MAX_DEPTH:
        raise Refusal(422, f"A value is nested more than {MAX_DEPTH} levels deep.")
    if isinstance(value, str):
        text = quote(value)
    elif isinstance(value, dict):
        members = [
            f"{dump_json(name, spend)}:{dump_json(member, spend, depth + 1)}"
            for name, member in value.items()
        ]
        text = "{" + ",".join(members) + "}"
    elif isinstance(value, list):
        text = "[" + ",".join([dump_json(item, spend, depth + 1) for item in value]) + "]"
    elif isinstance(value, bool):
        text = "true" if value else "false"
    elif isinstance(value, (int, float)):
        text = repr(value)
    elif isinstance(value, Document):
        text = value.as_json()
    else:
        text = "null"
    if spend:
        spend(len(value) + 2 if isinstance(value, dict | list) else len(text))
    return text
