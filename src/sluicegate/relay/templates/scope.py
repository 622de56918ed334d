"""What a template can see of one request or part."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from functools import lru_cache
from typing import Any

from ..documents import media
from ..documents.forms import parse_form
from ..documents.json import Document, quote
from ..documents.large.json import is_in_runs
from ..documents.large.json_room import check_json, read_within
from ..documents.large.projection import Projection
from ..documents.large.records import Containers, Records
from ..documents.large.room import room_for
from ..documents.large.xml import check_form, fits
from ..documents.xml import Element, checked_utf8, decode_document, parse_utf8
from ..part import Part
from ..refusal import Refusal

_CREDENTIAL = re.compile(
    r"authorization|cookie|signature|hmac|secret|passw(or)?d|credential"
    r"|(token|jwt|assertion|(api|access|auth|private|subscription|functions)[-_]?key)$"
    r"|(^|[-_])(auth|authentication|sig|session|session[-_]?id)$",
    re.I,
)
ABSENT: Any = ...  # unlike object(), it is still itself after a deep copy


@lru_cache(maxsize=512)
def is_credential(name: str) -> bool:
    return _CREDENTIAL.search(name) is not None


def without_credentials(fields: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in fields.items() if not is_credential(name)}


class Headers(dict[str, str]):
    """Held by lower-case name, and looked up without regard to letter case."""


class Scope(Document):
    """A part, with its body read as text, JSON or XML on first use. For one thread at a time.

    Each of `roots` is a JSON value, Headers, a Scope, a list or map of these, or a function that
    makes one when it is read. `max_body` is the flow's, which may allow more memory.
    """

    __slots__ = (
        "_changeable",
        "_form",
        "_json",
        "_projection",
        "_text",
        "_xml",
        "in_runs",
        "left_out",
        "max_body",
        "part",
        "records",
        "roots",
    )

    def __init__(
        self, part: Part, roots: Mapping[str, Any] | None = None, max_body: int = 0
    ) -> None:
        self.part, self.roots, self.max_body = part, roots or {}, max_body
        self._changeable = self.in_runs = False
        self._projection: tuple[Projection, Containers] | None = None  # unless `_xml` is whole
        self._text: str | None = None
        self._json = self._form = ABSENT
        self._xml: Element | None = None
        self.records: Records | None = None  # if `_xml` has only what is around them
        self.left_out: Sequence[str] = ()  # the uploaded files that `$form` lacks

    def __deepcopy__(self, memo: dict[int, Any]) -> "Scope":
        return self.copy(changeable=True)

    def copy(self, changeable: bool) -> "Scope":
        """One with values of its own. Unless `changeable`, large JSON may still be `in_runs`."""
        copy = Scope(self.part, self.roots and deepcopy(self.roots), self.max_body)
        copy._changeable = changeable
        return copy

    def root(self, name: str) -> Any:
        """What `$name` is before a template sets it; ABSENT if it has no value."""
        if name in self.roots:
            value = self.roots[name]
            return value() if callable(value) else value
        if name in ("json", "body") and self.part.body:
            return self.json if name == "json" else self.text
        if name == "form" and self.part.body:
            if self._form is ABSENT:
                self._form, self.left_out = parse_form(self.part.body, self.part.content_type)
            return self._form
        if name == "headers":
            return Headers(without_credentials(self.part.headers))
        return without_credentials(self.part.query) if name == "query" else ABSENT

    @property
    def text(self) -> str:
        if self._text is None:
            self._text = decode_document(self.part.body or b"", self.part.content_type)
        return self._text

    @property
    def json(self) -> Any:
        if self._json is ABSENT:
            self._json = self.read_json(self.text, "The body")
        return self._json

    def read_json(self, text: str, what: str) -> Any:
        value = read_within(text, what, self.max_body, self._changeable)
        self.in_runs |= is_in_runs(value)
        return value

    def xml(self, projection: Projection, containers: Containers = None) -> Element:
        """The whole document, or this projection of one that is too large."""
        if self._xml is None or self._projection not in (None, (projection, containers)):
            self._xml = self.records = None
            body = self.part.body or b""
            data = checked_utf8(self._text or decode_document(body, self.part.content_type))
            if fits(data, room := room_for(len(data), self.max_body)):
                self._xml = parse_utf8(data)
                return self._xml
            check_form(data, room)
            # Records could not tell their own elements from those of a document among the roots.
            plain = containers is None or self.roots
            lesser = projection if plain else projection.around_records(containers or ())
            projected = lesser.build(data, room)
            if lesser is not projection:
                self.records = Records(projected, containers or (), data, room)
            self._xml, self._projection = projected.root, (projection, containers)
        return self._xml

    def as_json(self) -> str:
        """The body as it stands if it is JSON, or else as a string."""
        text = self.text.strip(" \t\r\n")
        if media.media_type(self.part.content_type).endswith(("/json", "+json")):
            self._check_json()  # one that is not whole would take in its neighbours
            return text
        if text.startswith(("{", "[")):
            with suppress(Refusal):
                self._check_json()
                return text
        return quote(self.text)

    def _check_json(self) -> None:
        if self._json is ABSENT:
            check_json(self.text, "The body")
