"""How a worker relays and counts replies, and what it does when either side goes away."""

import http.client
import json
import resource
import select
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest

from tests.gateway.rig import USAGE, key_ring, model
from tests.harness.waiting import PATIENCE_S, wait_for
from towpath.gateway import files
from towpath.gateway.refusals import MAX_NOT_FOUND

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


def names_tried_until_a_404_passes(rig, *names):
    client, proxy = sent(rig)
    served_as = [model(name).served_as[0] for name in names]
    rig.configure(models={"plain": files.Model(served_as=served_as)})
    tried = []
    while True:
        proxy.answer({"from": "server"}, 404)
        if select.select([client.socket, rig.returns], [], [], PATIENCE_S)[0] == [client.socket]:
            assert client.reply().json == {"from": "server"}
            return tried
        proxy = rig.proxy()
        tried.append(json.loads(proxy.receive().body)["model"])


def test_a_servers_404_is_tried_again_only_if_the_name_may_have_been_wrong(rig):
    assert names_tried_until_a_404_passes(rig, "plain") == []
    assert names_tried_until_a_404_passes(rig, "plain", "new") == ["new"]
    assert names_tried_until_a_404_passes(rig, "plain", "new") == []
    assert len(names_tried_until_a_404_passes(rig, "plain", "new", "third")) == MAX_NOT_FOUND


@pytest.mark.parametrize("status", [400, 422])
def test_a_server_that_refuses_stream_options_gets_the_request_as_it_was_sent(rig, status):
    client, proxy = sent(rig, f"picky{status}", stream=True)
    proxy.answer({"error": "unknown field"}, status)

    proxy = rig.proxy()
    assert json.loads(proxy.receive().body) == {"model": "plain", "stream": True}
    proxy.start_stream()
    for data in (TEXT, TEXT, DONE, b""):
        proxy.chunk(data)

    assert client.reply().body == TEXT + TEXT + DONE
    row = rig.usage(f"picky{status}", requests=1)
    assert (row.output_tokens, row.estimated) == (2, 1)


def test_a_client_that_leaves_before_the_usage_pays_for_what_it_got(rig):
    client, response, proxy = streaming(rig, "leaver", prompt="word" * 100)
    proxy.chunk(TEXT * 9)
    response.read(len(TEXT) * 9)
    response.close()
    client.close()

    row = rig.usage("leaver", requests=1)
    assert (row.input_tokens, row.output_tokens, row.estimated, row.unmetered) == (100, 10, 1, 0)


def test_counting_tokens_and_reading_a_stored_reply_cost_none(rig):
    rig.configure(keys=key_ring(reader={}))
    key = {"x-api-key": "secret-reader"}
    rig.exchange({"model": "plain"}, path="/v1/messages/count_tokens", headers=key)
    rig.exchange(b"", method="GET", path="/v1/videos/v1?model=plain", headers=key)

    assert rig.usage("reader", requests=2).input_tokens == 0


def test_streams_that_never_end_an_event_stay_within_the_workers_memory(own_rig):
    streams = [streaming(own_rig)[1:] for _ in range(30)]
    worker = psutil.Process(own_rig.workers["first"].pid)
    allowed = worker.memory_info().data + 96 * 2**20
    worker.rlimit(resource.RLIMIT_DATA, (allowed, allowed))

    with ThreadPoolExecutor(1) as thread:
        for response, proxy in streams:
            thread.submit(proxy.chunk, bytes(15_000_000))
            assert len(response.read(15_000_000)) == 15_000_000


def test_a_websocket_is_counted_and_closed_when_its_key_has_no_tokens_left(rig):
    rig.configure(keys=key_ring(talker={"tokens_per_day": 15}))
    offered = {"sec-websocket-protocol": "realtime, openai-insecure-api-key.secret-talker"}
    upgrade = {"connection": "upgrade", "upgrade": "websocket", "sec-websocket-extensions": "x"}
    client = rig.client().send_head("GET", "/v1/realtime?model=plain", upgrade | offered)
    proxy = rig.proxy()
    got = proxy.receive().headers
    assert (got["sec-websocket-protocol"], got["sec-websocket-extensions"]) == ("realtime", None)

    proxy.send(b"HTTP/1.1 101 X\r\nconnection: upgrade\r\nupgrade: websocket\r\n\r\n")
    client.file.readline()
    assert http.client.parse_headers(client.file)["sec-websocket-protocol"] == "realtime"
    done = json.dumps({"response": USAGE}).encode()
    for _ in range(2):
        proxy.send(bytes([0x81, len(done)]) + done)
        assert client.file.read(2 + len(done))[2:] == done

    assert client.file.read() == b""
    row = rig.usage("talker", requests=1)
    assert (row.input_tokens, row.output_tokens, row.estimated) == (14, 6, 0)


@pytest.mark.parametrize("later", [{}, {"a": {"expires_at": 1}}, {"a": {"models": ["alias"]}}])
def test_a_websocket_takes_no_message_once_its_key_no_longer_opens_the_model(rig, later):
    rig.configure(keys=key_ring(a={}))
    headers = {"connection": "upgrade", "upgrade": "websocket", "x-api-key": "secret-a"}
    client, proxy = rig.client().send_head("GET", "/v1/realtime?model=plain", headers), rig.proxy()
    proxy.receive()
    proxy.send(b"HTTP/1.1 101 X\r\nconnection: upgrade\r\nupgrade: websocket\r\n\r\n")
    assert client.file.readline().startswith(b"HTTP/1.1 101 ")
    client.send(b"first")
    assert proxy.file.read(5) == b"first"

    rig.configure(keys=key_ring(**later))
    client.send(b"second")

    assert proxy.file.read() == b""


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
