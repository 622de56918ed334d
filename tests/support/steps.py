"""Short ways to render a template and to shape a request, and texts to try them on."""

import json

from hypothesis import strategies as st

from sluicegate.relay.config import parse_config
from sluicegate.relay.part import Part
from sluicegate.relay.shaping import shaper_of
from sluicegate.relay.templates import EscapeContext, Scope, Template

SIGNS = [*"\"'\\<>&/?#%.=;:@+ \t\r\n$", "]]>", "-->", "&amp;", "..", "%2e", "\0", "\ud800", "é"]
texts = st.lists(st.sampled_from(SIGNS) | st.text(max_size=3), max_size=6).map("".join)


def is_plain(text):
    """Whether a text is one that no place may refuse."""
    return text.isprintable() and text.strip(". ") == text != ""


def scope(body=None, headers=None, query=None, content_type="application/json"):
    """`body` is bytes, or a value to send as JSON."""
    data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
    return Scope(Part(data, content_type, headers or {}, query or {}))


def render(source, body=None, into=EscapeContext.TEXT, **more):
    return Template(source).render(scope(body, **more), into)


def shaper(settings="", http='url = "http://127.0.0.1:9/"'):
    config = parse_config(f'[flows.f]\nlimit = "1/s"\n{settings}\n[flows.f.http]\n{http}\n')
    return shaper_of(config.flows["f"])


def shape(settings, body, content_type="", headers=None, query=None):
    return shaper(settings).shape(body, content_type, headers or {}, query or {})


def bodies(settings, body, content_type=""):
    return [part.body for part in shape(settings, body, content_type).parts]
