import itertools
import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.gateway.body.fuzzing import damaged
from towpath.gateway.metering import JsonMeter, StreamMeter, Tokens
from towpath.gateway.spool import Spool, SpoolSpace

CHAT = {"prompt_tokens": 9, "completion_tokens": 3, "prompt_tokens_details": {"cached_tokens": 4}}
RESPONSES = {"input_tokens": 9, "output_tokens": 3, "input_tokens_details": {"cached_tokens": 4}}
MESSAGES = {"input_tokens": 3, "cache_read_input_tokens": 4, "cache_creation_input_tokens": 2}
DECOY = '\n\ndata: {"usage":{"prompt_tokens":99}}\n\n'
STREAMS = {
    "chat": [
        {"choices": [{"delta": {"role": "assistant", "content": ""}}], "usage": None},
        {"choices": [{"delta": {"content": DECOY}}], "usage": None},
        {"choices": [], "usage": CHAT},
    ],
    "usage beside text": [
        {"choices": [{"delta": {"content": ""}}], "usage": CHAT | {"completion_tokens": 0}},
        {"choices": [{"text": "Hi"}], "usage": CHAT},
    ],
    "responses": [
        {"type": "response.created", "response": {"usage": None, "text": {"format": {}}}},
        {"type": "response.output_text.delta", "delta": DECOY},
        {"type": "response.completed", "response": {"usage": RESPONSES}},
    ],
    "messages": [
        {
            "type": "message_start",
            "message": {"content": [], "usage": MESSAGES | {"output_tokens": 1}},
        },
        {"type": "content_block_delta", "delta": {"text": DECOY}},
        {"type": "message_delta", "usage": {"output_tokens": 3, "input_tokens": None}},
    ],
}


def wire(events, newline="\n") -> bytes:
    return "".join(f"event: e{newline}data: {json.dumps(e)}{newline * 2}" for e in events).encode()


def pieces(data, cuts):
    ends = [0, *sorted(cuts), len(data)]
    return [data[start:end] for start, end in itertools.pairwise(ends)]


cuts = st.lists(st.integers(0, 400), max_size=30)


@settings(derandomize=True, deadline=None)
@given(st.sampled_from(list(STREAMS)), st.sampled_from(["\n", "\r\n"]), cuts)
def test_a_stream_is_counted_and_passes_at_once_however_it_is_split(api, newline, cuts):
    meter = StreamMeter(False, lambda: None)

    for piece in pieces(wire(STREAMS[api], newline), cuts):
        assert meter.feed(piece) == piece

    assert (meter.rest(), meter.close()) == (b"", Tokens(9, 3, 4))


@settings(derandomize=True, deadline=None)
@given(st.sampled_from(["chat", "usage beside text"]), st.sampled_from(["\n", "\r\n"]), cuts)
def test_only_the_event_that_has_nothing_but_usage_is_hidden(api, newline, cuts):
    meter, events = StreamMeter(True, lambda: None), STREAMS[api]

    passed = b"".join(map(meter.feed, pieces(wire(events, newline) + b"data: [DONE]", cuts)))

    kept = [event for event in events if event["choices"]]
    assert passed + meter.rest() == wire(kept, newline) + b"data: [DONE]"
    assert meter.close() == Tokens(9, 3, 4)


@pytest.mark.parametrize("api", STREAMS)
def test_the_first_token_is_the_first_event_with_output(api):
    calls = []
    meter = StreamMeter(False, lambda: calls.append(number))

    for number, event in enumerate(STREAMS[api] * 2):  # noqa: B007
        meter.feed(wire([event]))

    assert calls == [1]


@settings(derandomize=True, deadline=None, max_examples=300)
@given(
    damaged(st.sampled_from(list(STREAMS.values())).map(wire), [b"\n", b"\n\n", b"-", b"\xff"]),
    cuts,
)
def test_a_damaged_stream_is_treated_alike_however_it_is_split(data, cuts):
    def outcome(split):
        meter = StreamMeter(True, lambda: None)
        return b"".join(map(meter.feed, split)) + meter.rest(), meter.close()

    assert outcome(pieces(data, cuts)) == outcome([data])


@pytest.mark.parametrize(
    ("usage", "tokens"),
    [
        (CHAT, (9, 3, 4)),
        (RESPONSES, (9, 3, 4)),
        (MESSAGES | {"output_tokens": 3}, (9, 3, 4)),
        ({"prompt_tokens": 5, "total_tokens": 5}, (5, 0, 0)),
        ({"total_tokens": 5}, (5, 0, 0)),
        ({"type": "duration", "seconds": 4}, None),
        ({"prompt_tokens": -1}, None),
        ({"prompt_tokens": "many"}, None),
        (None, None),
    ],
)
def test_a_plain_reply_is_counted_or_unmetered(usage, tokens):
    space = SpoolSpace(Path())
    meter = JsonMeter(Spool(space))

    meter.feed(json.dumps({"choices": [{"usage": CHAT}], "usage": usage}).encode())

    assert meter.close() == tokens
    assert space == SpoolSpace(Path())
