import itertools
import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.gateway.body.fuzzing import damaged
from towpath.gateway.body import measure
from towpath.gateway.counting.estimates import RequestSize
from towpath.gateway.counting.meters import JsonMeter, StreamMeter
from towpath.gateway.counting.reported import Tokens
from towpath.gateway.counting.websocket import WebSocketMeter
from towpath.gateway.spool import SpoolSpace

CHAT = {"prompt_tokens": 9, "completion_tokens": 3, "prompt_tokens_details": {"cached_tokens": 4}}
RESPONSES = {"input_tokens": 9, "output_tokens": 3, "input_tokens_details": {"cached_tokens": 4}}
MESSAGES = {"input_tokens": 3, "cache_read_input_tokens": 4, "cache_creation_input_tokens": 2}
ONE_PROMPT = RequestSize((20,))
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


def stream_meter(hide_usage=False, on_first_token=lambda: None, size=ONE_PROMPT):
    return StreamMeter(lambda: size, SpoolSpace(Path()), hide_usage, on_first_token)


def streamed(events, *, whole=True, size=ONE_PROMPT):
    meter = stream_meter(size=size)
    meter.feed(wire(events))
    if whole:
        meter.rest()
    return meter.close()


def plain(reply, size=ONE_PROMPT):
    space = SpoolSpace(Path())
    meter = JsonMeter(lambda: size, space)
    meter.feed(reply if isinstance(reply, bytes) else json.dumps(reply).encode())
    tokens = meter.close()
    assert space == SpoolSpace(Path())
    return tokens


def chunk(text=None, finish=None, index=0, **members):
    return {
        "choices": [{"index": index, "delta": {"content": text}, "finish_reason": finish}],
        **members,
    }


def usage(sent, made):
    return {"prompt_tokens": sent, "completion_tokens": made}


def pieces(data, cuts):
    ends = [0, *sorted(cuts), len(data)]
    return [data[start:end] for start, end in itertools.pairwise(ends)]


cuts = st.lists(st.integers(0, 400), max_size=30)


@settings(derandomize=True, deadline=None)
@given(st.sampled_from(list(STREAMS)), st.sampled_from(["\n", "\r\n", "\r"]), cuts)
def test_a_stream_is_counted_and_passes_at_once_however_it_is_split(api, newline, cuts):
    meter = stream_meter()

    for piece in pieces(wire(STREAMS[api], newline), cuts):
        assert meter.feed(piece) == piece

    assert (meter.rest(), meter.close()) == (b"", Tokens(9, 3, 4))


@settings(derandomize=True, deadline=None)
@given(st.sampled_from(["chat", "usage beside text"]), st.sampled_from(["\n", "\r\n", "\r"]), cuts)
def test_only_the_event_that_has_nothing_but_usage_is_hidden(api, newline, cuts):
    meter, events = stream_meter(True), STREAMS[api]

    passed = b"".join(map(meter.feed, pieces(wire(events, newline) + b"data: [DONE]", cuts)))

    kept = [event for event in events if event["choices"]]
    assert passed + meter.rest() == wire(kept, newline) + b"data: [DONE]"
    assert meter.close() == Tokens(9, 3, 4)


@pytest.mark.parametrize("api", STREAMS)
def test_the_first_token_is_the_first_event_with_output(api):
    calls = []
    meter = stream_meter(False, lambda: calls.append(number))

    for number, event in enumerate(STREAMS[api] * 2):  # noqa: B007
        meter.feed(wire([event]))

    assert calls == [1]


@settings(derandomize=True, deadline=None, max_examples=300)
@given(
    damaged(
        st.sampled_from(list(STREAMS.values())).map(wire), [b"\n", b"\r", b"\n\n", b"-", b"\xff"]
    ),
    cuts,
)
def test_a_damaged_stream_is_treated_alike_however_it_is_split(data, cuts):
    def outcome(split):
        meter = stream_meter(True)
        return b"".join(map(meter.feed, split)) + meter.rest(), meter.close()

    assert outcome(pieces(data, cuts)) == outcome([data])


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_an_event_passes_as_soon_as_it_has_ended(newline):
    meter, event = stream_meter(True), wire([chunk("Hi")], newline)
    assert [meter.feed(event) for _ in range(3)] == [event] * 3


@pytest.mark.parametrize(
    ("told", "tokens"),
    [
        (CHAT, Tokens(9, 3, 4)),
        (RESPONSES, Tokens(9, 3, 4)),
        (MESSAGES | {"output_tokens": 3}, Tokens(9, 3, 4)),
        ({"prompt_tokens": 5, "total_tokens": 5}, Tokens(5, 0)),
        ({"total_tokens": 5}, Tokens(5, 0)),
        (usage(9.0, 3) | {"prompt_tokens_details": {"cached_tokens": -1}}, Tokens(9, 3)),
        (usage(9, 3) | {"prompt_tokens_details": [], "speed": float("inf")}, Tokens(9, 3)),
        ({"type": "duration", "seconds": 4}, Tokens(20, 3, estimated=True)),
        (usage(-1, "many"), Tokens(20, 3, estimated=True)),
        (usage(0, 0), Tokens(20, 3, estimated=True)),
        (None, Tokens(20, 3, estimated=True)),
    ],
)
def test_a_plain_reply_is_counted_or_estimated(told, tokens):
    assert plain({"choices": [{"text": "twelve bytes", "usage": CHAT}], "usage": told}) == tokens


@pytest.mark.parametrize("odd", [float("nan"), float("-inf"), "\ud83d", "text"])
@pytest.mark.parametrize("padding", [0, 300_000])
def test_an_odd_value_elsewhere_does_not_hide_the_usage(odd, padding, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    reply = {"x": "x" * padding, "message": odd, "choices": [{"logprobs": odd}], "usage": CHAT}
    assert plain(reply) == streamed([reply]) == Tokens(9, 3, 4)


def test_a_reply_that_is_cut_short_or_is_not_json_is_estimated():
    assert plain(b'{"choices":[{"text":"' + b"word" * 100) == Tokens(20, 100, estimated=True)
    assert plain(b"word" * 100) == Tokens(20, 100, estimated=True)


def test_a_stream_whose_client_leaves_before_the_usage_is_estimated():
    chat = [chunk("a"), chunk(" word"), chunk("twelve bytes"), chunk(finish="length")]
    assert streamed(chat, whole=False) == Tokens(20, 5, estimated=True)

    start = STREAMS["messages"][0]
    text = {"type": "content_block_delta", "delta": {"text": "word"}}
    assert streamed([start, *[text] * 6], whole=False) == Tokens(9, 6, 4, estimated=True)

    repeated = [{"delta": "word"}] * 6 + [{"text": "word" * 6}, {"part": {"text": "word" * 6}}]
    assert streamed(repeated, whole=False) == Tokens(20, 6, estimated=True)


def test_a_stream_whose_client_leaves_after_the_usage_is_exact():
    assert streamed(STREAMS["chat"], whole=False) == Tokens(9, 3, 4)


def test_usage_for_each_answer_is_added_and_running_totals_are_not():
    two_choices, two_prompts = RequestSize((20,), choices=2), RequestSize((20, 30))
    ends = [chunk("a", "length", index, usage=usage(5, 4)) for index in (0, 1)]
    total = {"choices": [], "usage": usage(5, 8)}

    assert streamed(ends, size=two_choices) == Tokens(5, 8)
    assert streamed(ends, size=two_prompts) == Tokens(10, 8)
    assert streamed([*ends, total], size=two_choices) == Tokens(5, 8)
    assert streamed([total], size=two_choices) == Tokens(5, 8)
    left = streamed(
        [chunk("a", index=1)] * 3 + [chunk("a")] * 3 + ends[:1], whole=False, size=two_choices
    )
    assert left == Tokens(5, 7, estimated=True)


def test_the_choices_that_llama_server_leaves_out_of_its_usage_are_estimated():
    choices = [{"text": "word" * 2, "finish_reason": end} for end in ("length", "length", "stop")]
    reply = {"choices": choices, "usage": usage(5, 4)}

    assert plain(reply) == Tokens(5, 4)
    counted = plain(reply | {"timings": {"predicted_n": 4}}, RequestSize((6, 20, 30)))
    assert counted == Tokens(55, 10, estimated=True)


@pytest.mark.parametrize(
    ("body", "size"),
    [
        ({"prompt": "word" * 10 + "..", "max_tokens": 5, "n": 2}, RequestSize((11,), 2, 5)),
        ({"prompt": ["word" * 10 + "..", "a"], "max_tokens": -1}, RequestSize((11, 1))),
        ({"input": "data:image/png;base64," + "A" * 102_399}, RequestSize((106,))),
    ],
)
def test_a_request_is_measured_by_its_text(body, size):
    assert measure(json.dumps({"model": "m", **body}).encode(), b"") == size


def frame(payload, flags=0x81):
    size = len(payload)
    if size < 126:
        return bytes([flags, size]) + payload
    code, width = (126, 2) if size < 2**16 else (127, 8)
    return bytes([flags, code]) + size.to_bytes(width) + payload


@settings(derandomize=True, deadline=None)
@given(cuts)
def test_a_websocket_counts_each_response_and_estimates_an_unfinished_one(cuts):
    done = json.dumps({"type": "response.done", "response": {"usage": RESPONSES}}).encode()
    data = frame(done[:9], 0x01) + frame(b"", 0x89) + frame(done[9:], 0x80)
    data += frame(done + b" " * 70_000) + frame(b'{"delta":"word"}') * 5 + frame(bytes(2048), 0x82)
    counted = []
    meter = WebSocketMeter(SpoolSpace(Path()), counted.append)

    for piece in pieces(data, cuts):
        assert meter.feed(piece) == piece

    assert counted == [Tokens(9, 3, 4)] * 2
    assert meter.close() == Tokens(0, 7, estimated=True)


@pytest.mark.parametrize(("visible", "total"), [(18, 1175), (1160, 1175), (1160, 0)])
def test_reasoning_counts_once_whether_or_not_the_completion_includes_it(visible, total):
    counts = usage(15, visible) | {"total_tokens": total}
    assert plain({"usage": counts}) == Tokens(15, 1160)
    assert streamed([chunk("Hi", "stop"), {"choices": [], "usage": counts}]) == Tokens(15, 1160)


@pytest.mark.parametrize("cached", [0, 5000])
def test_a_later_zero_replaces_the_input_only_if_the_cache_then_has_it(cached):
    start = {"message": {"usage": {"input_tokens": 5000, "output_tokens": 1}}}
    end = {"usage": {"input_tokens": 0, "cache_read_input_tokens": cached, "output_tokens": 9}}
    assert streamed([start, {"delta": {"text": "Hi"}}, end]) == Tokens(5000, 9, cached)


def test_input_that_only_the_total_has_is_not_taken_for_output():
    relayed = usage(10, 20) | {"cache_read_input_tokens": 5000, "total_tokens": 5030}
    assert plain({"usage": relayed}).output == 20
    assert plain({"usage": {"prompt_tokens": 0, "total_tokens": 500}}).output == 0
