"""Builds JSON whole, which is quicker to use, where there is room for it."""

import sys
from typing import Any

from ..json import Number, parse_json
from . import json
from .json import LISTS, is_in_runs, read_json
from .room import no_room, room_for, room_for_values

_SIGN_BYTES = {",": 112, ":": 80, "{": 128, "[": 80}  # at most, for each


def check_json(text: str, what: str, first_line: int = 1) -> None:
    """Refuses what `parse_json` does, without taking much memory."""
    (parse_json if len(text) <= json.LARGE or _fits(text, room_for(0)) else read_json)(
        text, what, first_line
    )


def read_within(text: str, what: str, max_body: int, changeable: bool) -> Any:
    """Ordinary lists and dicts if there is room for them. Only those are `changeable`."""
    if len(text) <= json.LARGE or _fits(text, room_for(len(text), max_body)):
        return parse_json(text, what)
    if not changeable:
        return read_json(text, what)
    room, spent = room_for_values(len(text), max_body), 0

    def built(value: Any) -> Any:
        nonlocal spent
        if is_in_runs(value) and isinstance(value, LISTS):
            value = [*map(built, value)]
        elif is_in_runs(value):
            value = {built(name): built(member) for name, member in value.items()}
        else:
            spent += _bytes_inside(value)
        if (spent := spent + sys.getsizeof(value) + 8) > room:
            cause = f"{what} must be built whole for a template that changes it, and"
            raise no_room(cause, room, "write out a new document and leave this one as it is")
        return value

    return built(read_json(text, what))


def _fits(text: str, room: int) -> bool:
    signs = sum(size * text.count(sign) for sign, size in _SIGN_BYTES.items())
    return sys.getsizeof(text) + signs <= room


def bytes_of(value: Any) -> int:
    return sys.getsizeof(value) + _bytes_inside(value)


def _bytes_inside(value: Any) -> int:
    if isinstance(value, dict | list):
        members = value.values() if isinstance(value, dict) else value
        return sum(map(bytes_of, members))
    return sys.getsizeof(value.text) if isinstance(value, Number) else 0
