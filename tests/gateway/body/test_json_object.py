"""The JSON reader, compared with the standard library's on generated and damaged bodies."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.gateway.body.fuzzing import damaged, edited
from towpath.gateway.body import parse_body
from towpath.gateway.errors import ApiError
from towpath.gateway.spool import PIECE_BYTES

names = st.sampled_from(["model", "stream", "messages", 'a"\\', "", "{,:"]) | st.text(max_size=3)
scalars = st.none() | st.booleans() | st.integers() | st.text(max_size=8) | st.just('"model":"x"')
values = st.recursive(
    scalars, lambda inner: st.lists(inner) | st.dictionaries(names, inner), max_leaves=6
)


@st.composite
def bodies(draw):
    members = list(
        draw(st.dictionaries(names.filter(lambda name: name != "model"), values)).items()
    )
    members.insert(draw(st.integers(0, len(members))), ("model", draw(st.text(max_size=20))))
    members = dict(members) | {"stream": True}
    if draw(st.booleans()):
        members["stream_options"] = draw(
            st.sampled_from([None, {}, {"include_usage": False, "x": 1}])
        )
    style = {"indent": draw(st.sampled_from([None, 1, "\t"])), "ensure_ascii": draw(st.booleans())}
    return json.dumps(members, **style).encode(draw(st.sampled_from(["utf-8", "utf-8-sig"])))


@settings(derandomize=True, deadline=None)
@given(bodies(), st.text(max_size=9))
def test_the_model_is_found_and_edits_change_nothing_else(data, served):
    body, expected = parse_body(data, b"text/plain"), json.loads(data)
    assert body.model == expected["model"]

    result = json.loads(edited(data, body.rename(served), body.ask_for_usage()))

    options = (expected.get("stream_options") or {}) | {"include_usage": True}
    assert result == expected | {"model": served, "stream_options": options}


@settings(derandomize=True, deadline=None, max_examples=250)
@given(damaged(bodies(), [b'"', b"\\", b",", b"}", b"\xff", b'"model":"y",', rb"\ud800", b" "]))
def test_a_damaged_body_is_refused_or_has_the_model_that_a_server_would_see(data):
    try:
        body = parse_body(data, b"application/json")
        edits = [body.rename("served"), *filter(None, [body.ask_for_usage()])]
    except ApiError as error:
        assert error.status == 400
        return
    body.affinity(b"/v1/chat/completions")

    def models(text):
        pairs = json.loads(text.decode("utf-8-sig", errors="replace"), object_pairs_hook=list)
        return [value for name, value in pairs if name == "model"]

    assert models(data) == [body.model]
    assert models(edited(data, *edits)) == ["served"]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "names no"),
        (b'["model"]', "neither"),
        (b'{"a":{"model":"x"}}', "names no"),
        (rb'{"model":"a","mod\u0065l":"b"}', "more than once"),
        (b'{"model":"a","MODEL":"b"}', "more than once"),
        (b'{"Model":"a"}', "spell it"),
        (b'{"session":{"model":"a","model":"b"}}', "more than once"),
        (b'{"session":"s1"}', "names no"),
        (b'{"model":1}', "must be"),
        (b'{"model":"%s"}' % (b"x" * 5000), "must be"),
        (b'{"model":"a"} {"model":"b"}', "not valid JSON"),
        (b'{"model":"a","b":' + b"[" * 1_000_000, "nested too deeply"),
        (b'{"model":"a"' + b',"b":0' * 1000 + b"}", "more than 1000 fields"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_refusal_names_its_cause(data, cause):
    with pytest.raises(ApiError, match=cause):
        parse_body(data, b"application/json")


def test_half_a_surrogate_pair_in_a_prompt_is_valid_json():
    data = rb'{"prompt":"cut \ud83d","model":"a"}'

    assert edited(data, parse_body(data, b"").rename("b")) == data.replace(b'"a"', b'"b"')


@pytest.mark.parametrize("shift", range(4))
def test_half_a_surrogate_pair_is_found_where_two_pieces_of_the_body_meet(shift):
    start = b'{"model":"a","prompt":"'.ljust(PIECE_BYTES - shift)

    assert parse_body(start + rb'\uD83D"}', b"").model == "a"


def test_a_realtime_session_names_its_model_one_level_down():
    data = b'{"ttl": 1, "session": {"audio": {"model": "x"}, "model": "a"}}'

    assert edited(data, parse_body(data, b"").rename("b")) == data.replace(b'"a"', b'"b"')
    assert parse_body(b'{"session": {"model": "a"}, "model": "b"}', b"").model == "b"


def test_json_that_is_labelled_as_a_form_is_read_as_json():
    assert parse_body(b'{"model":"a"}', b"application/x-www-form-urlencoded").model == "a"
