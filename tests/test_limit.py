import pickle
from datetime import timedelta

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sluicegate import Limit
from sluicegate.limit import parse_duration


@pytest.mark.parametrize(
    ("text", "limit"),
    [
        ("5/10s", Limit(5, timedelta(seconds=10))),
        ("4/minute", Limit(4, "60s")),
        ("  4  PER  Minute\r\n", Limit(4, "1m")),
        ("5per10s", Limit(5, "10s")),
        ("5 / 10 seconds", Limit(5, "10s")),
        ("1/0.5s", Limit(1, "500ms")),
        ("1/.5s", Limit(1, "500ms")),
        ("3/2 weeks", Limit(3, "14d")),
        ("5/10000ms fixed", Limit(5, "10s", "fixed")),
        ("2/5000ms First-Call", Limit(2, "5s", "first-call")),
        ("500/day calendar", Limit(500, "24h", "calendar", tz="UTC")),
        ("9/MONTH calendar europe/amsterdam", Limit(9, "month", "calendar", tz="Europe/Amsterdam")),
        ("9 per week calendar Asia/Tokyo", Limit(9, "7d", "calendar", tz="Asia/Tokyo")),
        ("2/s bucket 40", Limit(2, "s", "bucket", burst=40)),
        ("2/s bucket", Limit(2, "s", "bucket", burst=2)),
        ("200000 Tokens/minute", Limit(200_000, "minute", measure="tokens")),
        ("7 permits per hour", Limit(7, "h", measure="permits")),
        ("1,000/hour", Limit(1000, "h")),
        ("200_000 tokens/minute", Limit(200_000, "m", measure="tokens")),
        ("200K tokens per minute", Limit(200_000, "m", measure="tokens")),
        ("1.5M/day", Limit(1_500_000, "d")),
        ("500 rpm", Limit(500, "m")),
        ("10RPS bucket 1k", Limit(10, "s", "bucket", burst=1000)),
        ("30,000 TPM", Limit(30_000, "m", measure="tokens")),
        ("200 rpd calendar", Limit(200, "d", "calendar")),
        ("0.1/s", Limit(1, "10s")),
        (".5/s", Limit(1, "2s")),
        ("0.0167/s bucket 20", Limit(1, "59880.24ms", "bucket", burst=20)),
        ("2.5/s", Limit(2, "800ms")),
        ("2.0/s", Limit(2, "s")),
        ("2 at once", Limit(2, timedelta(0), "at once")),
        (" 1k Requests AT-ONCE\r\n", Limit(1000, timedelta(0), "at once")),
        ("1 connection at a time", Limit(1, timedelta(0), "at once")),
    ],
)
def test_text_reads_as_the_limit_it_spells(text, limit):
    assert Limit.parse(text) == limit
    assert Limit.parse(str(limit)) == limit
    assert pickle.loads(pickle.dumps(limit)) == limit


@settings(derandomize=True, deadline=None)
@given(
    st.integers(1, 10**12),
    st.timedeltas(timedelta(microseconds=1), timedelta(days=3660)),
    st.sampled_from(["sliding", "fixed", "first-call", "bucket"]),
    st.sampled_from([None, "tokens"]),
)
def test_any_limit_round_trips_through_text(count, period, window, measure):
    limit = Limit(count, period, window, measure=measure)
    assert Limit.parse(str(limit)) == limit


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("5/10", '"5/10" has no unit. Write "5/10s" or "5/10ms".'),
        ("5/10 fixed", '"10" has no unit'),
        ("5", "has no period"),
        ("", "has no period"),
        ("0/s", "the count"),
        ("-1/s", 'the count "-1"'),
        ("1,5/s", 'the count "1,5"'),
        ("1.000/hour", 'For thousands, write "1000"'),
        ("200 k/s", 'as "200k"'),
        ("0.0/s", "the count"),
        ("./s", 'the count "."'),
        ("0.5/day calendar", "a whole number"),
        ("0.000000000000000000001/week", "at most 3660 days"),
        ("500 rpm, 9 rpd", "more than one limit"),
        ("5/0s", "above zero"),
        ("5/fortnight", '"fortnight" is not a unit'),
        ("5/s leaky", '"leaky" is not a window'),
        ("5/s fixed 3", '"3" is not an option'),
        ("5/s bucket many", 'the burst "many"'),
        ("5/s bucket 0", "the burst"),
        ("5/month", '"month calendar"'),
        ("5/2 months calendar", "months differ"),
        ("5/31d calendar", "one minute, hour, day, week or month"),
        ("5/10s calendar", "one minute, hour, day, week or month"),
        ("5/day calendar Mars/Olympus", '"Mars/Olympus" is not a time zone'),
        ("4/minute, 500/day", "more than one limit"),
        ("1/99999999d", "too long"),
        ("9" * 5000 + "/s", "too long"),
    ],
)
def test_a_wrong_limit_names_the_part_that_is_wrong(text, says):
    with pytest.raises(ValueError) as raised:
        Limit.parse(text)
    assert says in str(raised.value)


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        ({"period": 10}, "no unit"),
        ({"max_requests": True}, "the count"),
        ({"burst": 3}, "burst is for"),
        ({"tz": "UTC"}, "tz is for"),
        ({"measure": "two words"}, "one word"),
    ],
)
def test_a_wrong_argument_is_named(arguments, says):
    with pytest.raises(ValueError, match=says):
        Limit(**{"max_requests": 5, "period": "1s", **arguments})


def test_a_duration_may_be_zero():
    assert parse_duration("0s") == timedelta(0)
    assert parse_duration("1.5 H") == timedelta(minutes=90)


@pytest.mark.parametrize(
    ("text", "hint"),
    [
        ("at once", "whole number"),
        ("1.5 at once", "whole number"),
        ("0 at once", "from 1 to 10,000"),
        ("10001 at once", "from 1 to 10,000"),
        ("500 tokens at once", "only calls"),
        ("5/s, 2 at once", "more than one limit"),
        ("2 at once, 5/s", "more than one limit"),
        ("2 concurrent", '"2 at once"'),
    ],
)
def test_a_wrong_limit_on_calls_at_once_says_how_to_write_it(text, hint):
    with pytest.raises(ValueError, match=hint):
        Limit.parse(text)
