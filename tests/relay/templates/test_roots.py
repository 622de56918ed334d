"""Variables that a template has only where its caller gives them."""

import pytest

from sluicegate.relay.part import Part
from sluicegate.relay.refusal import Refusal
from sluicegate.relay.templates import Condition, EscapeContext, Headers, Scope, Template
from tests.support.steps import scope

NOTHING = Part(None, "")


def render(source, roots):
    return Template(source, None, *roots).render(Scope(NOTHING, roots), EscapeContext.TEXT)


def test_a_root_exists_only_where_it_is_named():
    assert render("$method $form.a[1]", {"method": "GET", "form": {"a": [1, 2]}}) == "GET 2"
    with pytest.raises(ValueError, match=r"there is no \$method"):
        Template("$method")
    with pytest.raises(ValueError, match=r"Did you mean \$reply"):
        Condition("$repl.status == 200", None, "reply")


def test_a_scope_as_a_value_reads_its_body_only_when_asked():
    reply = Scope(Part(b"\xff", "", {"retry-after": "5"}), {"status": 503})
    given = Scope(NOTHING, {"reply": reply})
    busy = Condition("$reply.status == 503 && $reply.headers.Retry-After == 5", None, "reply")
    assert busy.holds(given)
    with pytest.raises(Refusal, match="not valid UTF-8"):
        Condition("$reply.json.error", None, "reply").holds(given)


def test_each_scope_in_a_list_has_its_own_body():
    parts = {"parts": [scope({"n": 1}), scope(b"<a><n>2</n></a>")]}
    assert render("$parts[0].json.n $parts[1].xpath('n')", parts) == "1 2"
    assert render("#foreach($p in $parts)$p.body;#end", parts) == '{"n": 1};<a><n>2</n></a>;'


def test_a_whole_message_is_its_text_or_in_json_one_value():
    parts = {"parts": [scope({"n": 1}), Scope(Part(b'a"]', "text/plain"))]}
    assert render("$parts[1]", parts) == 'a"]'
    assert render("$tojson({'all': $parts})", parts) == r'{"all":[{"n": 1},"a\"]"]}'


def test_only_the_names_of_headers_hold_hyphens():
    roots = {"reply": {"headers": Headers({"x-id": "5"}), "a": {"headers": {"b": 6}}}}
    assert render("$reply.headers.X-Id $reply.a.headers.b-c", roots) == "5 6-c"


def test_a_lazy_root_is_made_once_and_only_if_it_is_read():
    made = []
    roots = {"form": lambda: made.append(1) or {"a": "b"}}
    assert (render("#if(false)$form.a#end", roots), made) == ("", [])
    assert (render("$form.a$form.a", roots), made) == ("bb", [1])


def test_fromjson_reads_json_that_is_held_in_a_text():
    assert render("$fromjson('[1, 2.50]')[1] $!fromjson('')$!fromjson($null).a", {}) == "2.50 "
    with pytest.raises(Refusal, match=r"given to \$fromjson is not valid JSON"):
        render("$fromjson('[1')", {})


def test_editing_a_root_does_not_change_what_the_next_template_reads():
    roots = {"form": {"a": 1}, "parts": [scope(b'{"n": 1.10, "m": 1}')]}
    read = "$form.a $parts[0].json.n $parts[0].json.m"
    for _ in range(2):
        assert render("#set($form.a = 2)#set($parts[0].json.m = 2)" + read, roots) == "2 1.10 2"
        assert render(read, roots) == "1 1.10 1"
