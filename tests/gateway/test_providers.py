"""What may go to a provider, and how its replies are rewritten."""

import asyncio
import json
import random
import socket

import pytest

from tests.builtin.rig import until
from towpath.gateway.connection import Disconnected
from towpath.gateway.providers.allowed import problem_with
from towpath.gateway.providers.connections import ProviderPool
from towpath.gateway.request import Request
from towpath.gateway.rewriting import IdSealer, Replacer

FORM = b"multipart/form-data; boundary=b"


def problem(body, target=b"/v1/responses", content_type=b"application/json"):
    request = Request(b"POST", target, [(b"content-type", content_type)])
    return problem_with(request, body.encode(), is_follow_up=False)


@pytest.mark.parametrize(
    "members",
    [
        '"conversation": {"id": "c"}',
        '"Conversation": "c"',
        '"\\u0063onversation": "c"',
        '"conversation": "c", "conversation": null',
        '"input": [{"type": "item_reference", "id": "i"}]',
        '"input": [{"id": "i", "type": null}]',
        '"input": [{"role": "user", "content": [{"type": "input_file", "file_id": "f"}]}]',
        '"messages": [{"content": [{"source": {"type": "file", "file_id": "f"}}]}]',
        '"tools": [{"type": "file_search", "vector_store_ids": ["v"]}]',
        '"tools": [{"container": "cntr_1"}]',
        '"tools": [{"container": {"type": "auto", "file_ids": ["f"]}}]',
        '"prompt": {"id": "pmpt_1"}',
        '"previous_response_id": "theirs", "previous_response_id": "ours"',
        '"Previous_Response_Id": "theirs"',
    ],
)
def test_a_stored_thing_is_found_however_it_is_written(members):
    assert "provider's account" in str(problem(f'{{"model": "m", {members}}}'))


@pytest.mark.parametrize(
    "members",
    [
        '"conversation": null, "prompt": "about a \\"file_id\\": 1"',
        '"tools": [{"parameters": {"properties": {"file_id": {"type": "string"}}}}]',
        '"messages": [{"content": [{"type": "tool_use", "id": "t", "input": {"file_id": "x"}}]}]',
        '"input": [{"type": "function_call", "id": "fc_1"}], "metadata": {"conversation": "7"}',
        '"tools": [{"container": {"type": "auto"}}]',
    ],
)
def test_the_same_words_pass_where_they_are_the_clients_own(members):
    assert problem(f'{{"model": "m", {members}}}') is None


def test_forms_and_queries_are_checked_too():
    part = '--b\r\nContent-Disposition: form-data; name="{}"\r\n\r\nx\r\n--b--'
    assert (
        problem(part.format('file"; filename="conversation.mp3'), b"/v1/images/edits", FORM) is None
    )
    assert problem(part.format("image"), b"/v1/images/edits", FORM) is None
    assert problem(part.format("images[0][file_id]"), b"/v1/images/edits", FORM).status == 400
    assert problem("{}", b"/v1/responses?%63onversation=c").status == 400
    assert problem("model=m", content_type=b"application/x-www-form-urlencoded").status == 400


def in_pieces(rewriter, data, seed):
    cuts = sorted(random.Random(seed).sample(range(len(data)), len(data) // (1 + seed % 9)))
    pieces = (data[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True))
    return b"".join(map(rewriter.feed, pieces)) + rewriter.rest()


@pytest.mark.parametrize("seed", range(20))
def test_replies_are_rewritten_alike_however_they_are_cut(seed):
    assert in_pieces(Replacer({b"key": b"***"}), b"kekey kkeyke", seed) == b"ke*** k***ke"
    response = json.dumps({"metadata": {"id": "b"}, "previous_response_id": "p", "id": "a"})
    sealed = response.replace('"a"', '"A"').replace('"p"', '"P"')
    assert (
        in_pieces(IdSealer(str.upper, is_stream=False), response.encode(), seed) == sealed.encode()
    )
    stream = ": ping\r\n\r\n" + 'event: e\r\ndata: {"response": %s}\r\n\r\n' * 2
    passed = in_pieces(
        IdSealer(str.upper, is_stream=True), (stream % (response, response)).encode(), seed
    )
    assert passed.decode() == stream % (sealed, sealed)


async def test_a_connection_that_closed_before_its_first_request_fails_that_at_once():
    with socket.create_server(("127.0.0.1", 0)) as server:
        upstream = await ProviderPool(f"http://127.0.0.1:{server.getsockname()[1]}", 600).connect()
        server.accept()[0].close()
    await until(upstream.transport.is_closing)
    with pytest.raises(Disconnected):
        await asyncio.wait_for(upstream.send(b"GET / HTTP/1.1\r\n\r\n", iter([])), 30)
