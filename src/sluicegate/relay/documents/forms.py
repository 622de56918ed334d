"""Reads the fields of a form post."""

from collections.abc import Iterator
from contextlib import suppress
from email import message_from_bytes
from email.message import EmailMessage
from email.policy import HTTP
from urllib.parse import parse_qsl

from ..refusal import Refusal
from . import deadline, media

MAX_FIELDS = 10_000
_TOO_MANY = f"The form has more than {MAX_FIELDS:,} fields."


class Field(str):
    """A field that came once. A loop takes it for a list of one, as it may come more often."""

    __slots__ = ()


def is_multipart(content_type: str) -> bool:
    return media.media_type(content_type) == "multipart/form-data"


def parse_form(body: bytes, content_type: str) -> tuple[dict[str, Field | list[str]], list[str]]:
    """Also returns the names of the uploaded files that are left out, as they are not text."""
    values: dict[str, list[str]] = {}
    left_out = []
    for name, value in (_multipart if is_multipart(content_type) else url_encoded)(
        body, content_type
    ):
        if value is None:
            left_out.append(name)
        else:
            values.setdefault(name, []).append(value)
    fields = {
        name: some if len(some) > 1 or name.endswith("[]") else Field(some[0])
        for name, some in values.items()
    }
    return fields, left_out


def url_encoded(body: bytes, content_type: str) -> list[tuple[str, str]]:
    deadline.step(4 * (fields := body.count(b"&")) + body.count(b"%"))
    if fields >= MAX_FIELDS:
        raise Refusal(422, _TOO_MANY)
    charset = media.charset_of(content_type)
    text, codec = media.decode(body, charset).strip("\r\n"), media.codec_for(charset or "utf-8")
    try:
        return parse_qsl(text, keep_blank_values=True, encoding=codec, errors="strict")
    except UnicodeError:
        raise Refusal(
            400,
            f"A field of the form is not valid {codec.upper()}. "
            'Name its encoding in Content-Type, as in "; charset=windows-1252".',
        ) from None


def _multipart(body: bytes, content_type: str) -> Iterator[tuple[str, str | None]]:
    deadline.end_trial()
    if body.count(b"\n--") > MAX_FIELDS:
        raise Refusal(422, _TOO_MANY)
    form = message_from_bytes(f"Content-Type: {content_type}\r\n\r\n".encode() + body, policy=HTTP)
    if form.defects or not form.is_multipart():
        raise Refusal(400, "The form is cut short, or lacks the boundary that Content-Type names.")
    for part in form.iter_parts():
        assert isinstance(part, EmailMessage)
        name = part.get("Content-Disposition") and part["Content-Disposition"].params.get("name")
        if name and isinstance(content := part.get_payload(decode=True), bytes):
            text = None
            with suppress(*[Refusal] if part.get_filename() is not None else []):
                text = media.decode(content, part.get_content_charset())
            yield name, text
