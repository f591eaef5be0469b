"""A selection that was passed on, against servers that stand where a proxy would."""

import asyncio
import json

import pytest
from aiohttp import web
from opentelemetry import trace

from towpath.client import ReplyLost, Selection, SelectionError, Unreachable
from towpath.wire.targets import GROUP_HEADER, PIN_HEADER, REFUSED_HEADER

PIN = "ab" * 16
PASSED_ON = f"00-{'1' * 32}-{'2' * 16}-01"


def ticket(*servers, **fields):
    return {
        "version": 1,
        "app": "chat",
        "protocol": "http",
        "replica": {"replica_id": "chat-1", "address": "127.0.0.1:1", "metadata": {"rank": 0}},
        "via": [f"127.0.0.1:{server.port}" for server in servers],
        "pin": PIN,
        **fields,
    }


async def echoes(request):
    return {name.lower(): value for name, value in request.headers.items()}


async def refuses(request):
    return web.Response(status=503, headers={REFUSED_HEADER: "1"})


async def sent_headers(data, /, **options):
    async with Selection.from_dict(data) as selection:
        return await (await selection.dispatch("GET", "/", **options)).json()


async def test_a_reply_may_have_a_header_as_long_as_a_proxy_passes(serve):
    async def answer(request):
        return web.Response(headers={"link": "x" * 15_000})

    async with Selection.from_dict(ticket(await serve(answer))) as selection:
        assert len((await selection.dispatch("GET", "/")).headers["link"]) == 15_000


async def test_a_dispatch_is_pinned_and_names_its_model_and_has_no_token(serve):
    data = ticket(await serve(echoes), model_id="org/m:1")
    headers = await sent_headers(data, headers={PIN_HEADER.upper(): "other", "x-own": "kept"})
    assert (headers[GROUP_HEADER], headers[PIN_HEADER]) == ("chat/http", PIN)
    assert headers["x-model-id"] == headers["serve_multiplexed_model_id"] == "org/m:1"
    assert headers["x-own"] == "kept"
    assert "authorization" not in headers


async def test_trace_context_comes_from_headers_then_the_current_span_then_the_chooser(serve):
    data = ticket(await serve(echoes), trace={"traceparent": PASSED_ON, "tracestate": "a=1"})
    headers = await sent_headers(data)
    assert (headers["traceparent"], headers["tracestate"]) == (PASSED_ON, "a=1")
    with trace.use_span(trace.NonRecordingSpan(trace.SpanContext(7, 9, is_remote=False))):
        headers = await sent_headers(data)
        assert headers["traceparent"] == f"00-{7:032x}-{9:016x}-00"
        assert "tracestate" not in headers
        assert (await sent_headers(data, headers={"TraceParent": "own"}))["traceparent"] == "own"


async def test_of_two_dispatches_at_once_one_is_sent(serve):
    server = await serve(echoes)
    async with Selection.from_dict(ticket(server)) as selection:
        both = [selection.dispatch("POST", "/") for _ in range(2)]
        first, second = await asyncio.gather(*both, return_exceptions=True)
        assert first.status == 200
        assert isinstance(second, SelectionError)
        with pytest.raises(SelectionError, match="already dispatched"):
            selection.to_dict()
    assert len(server.seen) == 1


@pytest.mark.parametrize("method", ["GET", "PUT", "POST"])
async def test_a_request_whose_reply_is_lost_is_not_repeated(serve, method):
    async def hangs_up(request):
        request.transport.close()
        return {}

    first, second = await serve(hangs_up), await serve(echoes)
    async with Selection.from_dict(ticket(first, second)) as selection:
        with pytest.raises(ReplyLost, match="may have run"):
            await selection.dispatch(method, "/")
    assert (len(first.seen), len(second.seen)) == (1, 0)


async def test_a_standing_pin_passes_dead_proxies_and_waits_for_one_that_lags(serve):
    answers = [refuses, refuses, echoes]
    dead, lagging = await serve(echoes), await serve(lambda request: answers.pop(0)(request))
    data, hopeless = ticket(dead, lagging), ticket(dead)
    await dead.close()
    async with Selection.from_dict(data) as selection:
        assert (await selection.dispatch("POST", "/", json={"n": 1})).status == 200
    assert [json.loads(body) for _, body in lagging.seen] == [{"n": 1}] * 3
    with pytest.raises(Unreachable, match="connection refused"):
        await sent_headers(hopeless)


async def test_a_refused_reservation_or_streamed_body_is_not_sent_again(serve):
    async def chunks():
        yield b"once"

    server = await serve(refuses)
    with pytest.raises(SelectionError, match="has expired, or was used"):
        await sent_headers(ticket(server, reserved=True))
    with pytest.raises(SelectionError, match="no longer served"):
        await sent_headers(ticket(server), data=chunks())
    assert len(server.seen) == 2


async def test_a_path_cannot_name_another_host(serve):
    server = await serve(echoes)
    async with Selection.from_dict(ticket(server)) as selection:
        with pytest.raises(SelectionError, match="does not start with '/'"):
            await selection.dispatch("GET", "@127.0.0.1:1/")
        assert (await selection.dispatch("GET", "/a b", params={"q": "1&2"})).status == 200
    assert (server.seen[0][0].path, dict(server.seen[0][0].query)) == ("/a b", {"q": "1&2"})


async def test_it_can_be_passed_on_again_as_json(serve):
    async with Selection.from_dict(ticket(await serve(echoes))) as first:
        data = json.loads(json.dumps(first.to_dict()))
    async with Selection.from_dict(data) as second:
        assert (second.replica_id, second.metadata) == ("chat-1", {"rank": 0})
        assert PIN not in repr(second)
        await second.release()
        await second.release()
        with pytest.raises(SelectionError, match="already released"):
            await second.dispatch("GET", "/")


@pytest.mark.parametrize(
    "fault", [{"version": 2}, {"via": []}, {"via": ["example.invalid:80"]}, {"pin": "a\r\nb"}]
)
async def test_a_malformed_or_newer_selection_is_refused(serve, fault):
    with pytest.raises(SelectionError, match="not a selection"):
        await sent_headers(ticket(await serve(echoes)) | fault)


async def test_a_grpc_selection_gives_metadata_and_no_dispatch(serve):
    server = await serve(echoes)
    async with Selection.from_dict(ticket(server, protocol="grpc")) as selection:
        assert selection.grpc_address == f"127.0.0.1:{server.port}"
        wanted = {"application": "chat", GROUP_HEADER: "chat/grpc", PIN_HEADER: PIN}
        assert dict(selection.grpc_metadata) == wanted
        with pytest.raises(SelectionError, match="is for grpc"):
            await selection.dispatch("GET", "/")
