"""How a worker relays and counts replies, and what it does when either side goes away."""

import http.client
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest

from tests.gateway.rig import USAGE, key_ring, model
from tests.harness.waiting import PATIENCE_S, wait_for
from towpath.gateway import files
from towpath.gateway.refusals import MAX_RESENDS

TEXT = b'data: {"choices":[{"delta":{"content":"Hi"}}]}\n\n'
USAGE_EVENT = b'data: {"choices":[],"usage":{"prompt_tokens":7,"completion_tokens":3}}\n\n'
DONE = b"data: [DONE]\n\n"


def sent(rig, key=None, **members):
    """A client, and the proxy that has received its request."""
    if key:
        rig.configure(keys=key_ring(**{key: {}}))
    client = rig.client().post(
        {"model": "plain", **members}, headers={"x-api-key": f"secret-{key}"}
    )
    proxy = rig.proxy()
    proxy.receive()
    return client, proxy


def streaming(rig, key=None, **members):
    """Like `sent`, after a first event has passed while the stream is still open."""
    client, proxy = sent(rig, key, stream=True, **members)
    proxy.start_stream()
    response = client.begin()
    proxy.chunk(TEXT)
    assert response.read(len(TEXT)) == TEXT
    return client, response, proxy


@pytest.mark.parametrize("asked", [True, False])
def test_a_stream_is_counted_and_has_its_usage_only_if_the_client_asked(rig, asked):
    _, response, proxy = streaming(rig, f"asked{asked}", stream_options={"include_usage": asked})

    for data in (USAGE_EVENT, DONE, b""):
        proxy.chunk(data)

    assert response.read() == USAGE_EVENT * asked + DONE
    row = rig.usage(f"asked{asked}", requests=1)
    assert (row.model, row.input_tokens, row.output_tokens, row.unmetered) == ("plain", 7, 3, 0)
    assert sum(rig.counter().first_token["plain"].counts) >= 1


def test_usage_is_found_in_the_middle_of_a_large_reply(rig):
    client, proxy = sent(rig, "large")
    document = {"data": [0.5] * 300_000, **USAGE, "more": [0.5] * 300_000}

    with ThreadPoolExecutor() as threads:
        threads.submit(proxy.answer, document)
        assert client.reply().json == document

    assert rig.usage("large", requests=1).input_tokens == 7


def test_a_reply_without_usage_is_unmetered_and_may_end_with_its_connection(rig):
    client, proxy = sent(rig, "none")

    proxy.send(b"HTTP/1.1 103 Early Hints\r\n\r\nHTTP/1.0 500 X\r\n\r\nbroken")
    proxy.close()

    reply = client.reply()
    assert (reply.status, reply.body) == (500, b"broken")
    row = rig.usage("none", requests=1)
    assert (row.unmetered, row.input_tokens) == (1, 0)


def test_a_client_that_leaves_has_its_request_closed(rig):
    waiting, proxy = sent(rig)
    waiting.close()
    assert proxy.file.read() == b""

    running, response, proxy = streaming(rig)
    response.close()
    running.close()
    assert proxy.file.read() == b""


def test_a_stream_that_is_cut_does_not_look_whole(rig):
    _, response, proxy = streaming(rig)

    proxy.close()

    with pytest.raises(http.client.IncompleteRead):
        response.read()


@pytest.mark.parametrize("last_words", [b"", b"not HTTP\r\n\r\n"])
def test_no_valid_answer_is_a_502(rig, last_words):
    client, proxy = sent(rig)

    proxy.send(last_words)
    proxy.close()

    assert client.reply().status == 502


def test_a_refusal_that_comes_before_the_body_has_been_sent_reaches_the_client(rig):
    client = rig.client().post({"model": "plain", "prompt": "x" * 5_000_000})
    proxy = rig.proxy()
    proxy.receive_head()

    proxy.answer(b"Too many requests are waiting.\n", 503, "x-towpath-error: proxy\r\n")
    proxy.close()

    reply = client.reply()
    assert (reply.status, reply.headers["retry-after"]) == (503, "1")
    assert reply.json["error"]["message"].startswith("Too many requests are waiting. Try again")


def test_a_request_for_a_renamed_model_is_sent_again_under_the_new_name(rig):
    client, proxy = sent(rig, "renamed")
    rig.configure(models={"plain": model("new")}, keys=key_ring(renamed={}))

    proxy.answer(b"Renamed.", 503, "x-towpath-error: renamed\r\nconnection: close\r\n")

    proxy = rig.proxy()
    assert json.loads(proxy.receive().body) == {"model": "new"}
    proxy.answer()
    assert client.reply().status == 200
    assert rig.usage("renamed", requests=1).unmetered == 0


def test_a_servers_404_is_tried_under_another_name_only_while_the_model_has_one(rig):
    client, proxy = sent(rig)
    proxy.answer({"from": "server"}, 404)
    assert client.reply().json == {"from": "server"}

    client, proxy = sent(rig)
    names = [*model("plain").served_as, *model("new").served_as]
    rig.configure(models={"plain": files.Model(served_as=names)})
    tried = []
    for _ in range(MAX_RESENDS):
        proxy.answer({"from": "server"}, 404)
        proxy = rig.proxy()
        tried.append(json.loads(proxy.receive().body)["model"])
    proxy.answer({"from": "last server"}, 404)

    assert tried == ["new", "plain"] * (MAX_RESENDS // 2)
    assert client.reply().json == {"from": "last server"}


def test_a_websocket_goes_to_the_model_in_its_query(rig):
    upgrade = {"connection": "Upgrade", "upgrade": "websocket"}
    client = rig.client().send_head("GET", "/v1/realtime?a=1&model=alias&b=2", upgrade)
    proxy = rig.proxy()
    got = proxy.receive()
    assert got.line == "GET /v1/realtime?a=1&model=org%2Fr%C3%A9al&b=2 HTTP/1.1"
    assert got.headers["upgrade"] == "websocket"

    proxy.send(b"HTTP/1.1 101 X\r\nconnection: upgrade\r\nupgrade: websocket\r\n\r\nhello")

    assert client.file.readline().startswith(b"HTTP/1.1 101 ")
    assert http.client.parse_headers(client.file)["upgrade"] == "websocket"
    assert client.file.read(5) == b"hello"
    client.send(b"back")
    assert proxy.file.read(4) == b"back"
    proxy.close()
    assert client.file.read() == b""


def test_a_websocket_that_was_not_accepted_carries_no_bytes_to_the_proxy(rig):
    path, upgrade = "/v1/realtime?model=plain", {"upgrade": "websocket"}
    with_body = rig.client().send_head("GET", path, upgrade | {"content-length": 4})
    with_body.send(b"POST")
    assert with_body.reply().status == 400

    client = rig.client().send_head("GET", path, upgrade | {"connection": "upgrade"})
    proxy = rig.proxy()
    proxy.receive()
    proxy.start_stream()
    assert client.begin().status == 200
    client.send(b"POST")
    assert proxy.file.read() == b""


def test_a_client_that_does_not_read_slows_its_stream_down(rig):
    _, response, proxy = streaming(rig)
    proxy.socket.settimeout(0.5)
    passed = 0

    with suppress(TimeoutError):
        while passed < 2**26:
            proxy.chunk(TEXT * 1000)
            passed += len(TEXT) * 1000

    assert passed < 2**23
    assert response.read(passed) == TEXT * (passed // len(TEXT))


def test_400_mb_of_uploads_at_once_take_under_150_mib(own_rig):
    rig, size = own_rig, 8_000_000
    form = b'--b\r\ncontent-disposition: form-data; name="file"\r\n\r\n' + bytes(size)
    form += b'\r\n--b\r\ncontent-disposition: form-data; name="model"\r\n\r\nplain\r\n--b--\r\n'
    headers = {"content-type": "multipart/form-data; boundary=b"}
    clients = [rig.client().post(form, "/v1/audio/transcriptions", headers) for _ in range(50)]
    proxies = [rig.proxy() for _ in clients]

    for proxy in proxies:
        assert proxy.receive().body == form
        proxy.answer()

    assert [client.reply().status for client in clients] == [200] * 50
    worker = psutil.Process(rig.workers["first"].pid)
    with open(f"/proc/{worker.pid}/status") as status:  # noqa: PTH123
        peak_kib = next(int(line.split()[1]) for line in status if line.startswith("VmHWM"))
    assert peak_kib < 150 * 1024
    wait_for(lambda: worker.num_fds() < 100, "the spooled bodies to be freed")


def test_a_retired_worker_finishes_its_stream_saves_its_totals_and_exits(own_rig):
    rig = own_rig
    client, response, proxy = streaming(rig)
    idle = rig.client()

    (rig.directory / files.socket_name("first")).unlink()

    wait_for(lambda: idle.send_head("GET", "/v1/models").reply().headers["connection"] == "close")
    for data in (USAGE_EVENT, DONE, b""):
        proxy.chunk(data)
    assert response.read() == DONE
    client.close()
    assert rig.workers["first"].wait(PATIENCE_S) == 0
    assert [row.output_tokens for row in rig.counter().rows] == [3]


@pytest.mark.parametrize(
    ("route", "location", "expected"),
    [
        ("/v1", "http://example/v1/embeddings", "http://example/v1/embeddings"),
        ("/llm/v1", "http://example/v1/embeddings", "http://example/llm/v1/embeddings"),
        ("/", "/v1/embeddings?a=1", "/embeddings?a=1"),
        ("/llm", "https://other.example/v1/embeddings", "https://other.example/v1/embeddings"),
    ],
)
def test_a_redirect_within_the_endpoint_follows_its_route(rig, route, location, expected):
    rig.configure(route=route)
    client, proxy = sent(rig)

    proxy.answer(b"", 307, f"location: {location}\r\nconnection: close\r\n")

    assert client.reply().headers["location"] == expected
