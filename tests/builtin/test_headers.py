import gzip
import hashlib

from aiohttp import web

from tests.builtin.rig import until

CLAIMS = {
    "X-Forwarded-For": "192.0.2.1",
    "X-Forwarded-Proto": "https",
    "X-Forwarded-Host": "public.example.com",
    "X-Forwarded-Prefix": "/outer",
    "Forwarded": "for=192.0.2.1",
    "X-Real-IP": "192.0.2.1",
    "X-Towpath-Pin": "0" * 32,
}


async def claims_seen(rig):
    replica = await rig.replica()
    await rig.serve(replica)
    await rig.ask(headers=CLAIMS | {"Host": "inner"})
    assert replica.seen[0].headers["host"] == "inner"
    return [replica.seen[0].headers.get(name) for name in CLAIMS]


async def test_an_outsiders_forwarded_and_internal_headers_are_dropped(rig):
    await rig.configure(trusted_proxies=["192.0.2.0/24", "::1/128"])
    assert await claims_seen(rig) == ["127.0.0.1", "http", "inner", "/app", None, None, None]


async def test_a_trusted_proxys_forwarded_headers_are_believed(rig):
    await rig.configure(trusted_proxies=["127.0.0.0/8"])
    assert await claims_seen(rig) == [
        *("192.0.2.1, 127.0.0.1", "https", "public.example.com", "/outer/app"),
        *("for=192.0.2.1", "192.0.2.1", None),
    ]


async def test_a_request_id_is_kept_or_made_and_returned(rig):
    replica = await rig.replica()
    await rig.serve(replica)
    responses = [await rig.ask(headers={"x-request-id": "mine"}), await rig.ask()]
    responses.append(await rig.ask(headers={"x-request-id": "x" * 513}))
    returned = [response.headers["x-request-id"] for response in responses]
    assert returned == [request.headers["x-request-id"] for request in replica.seen]
    assert returned[0] == "mine"
    assert [len(made) for made in set(returned[1:])] == [36, 36]
    assert (await rig.ask("/none", headers={"x-request-id": "4"})).headers["x-request-id"] == "4"


async def test_no_header_is_invented_and_hop_headers_stay_behind(rig):
    replica = await rig.replica()
    await rig.serve(replica)
    request = (
        b"POST /app HTTP/1.1\r\nHost: h\r\nConnection: hop, x-forwarded-for\r\nHop: 1\r\n"
        b"Upgrade: h2c\r\nTwice: 1\r\ntwice: 2\r\nContent-Length: 1\r\n\r\nx"
    )
    async with rig.raw(request) as (reader, _):
        assert b"200" in await reader.readline()
    headers = replica.seen[0].headers
    assert headers.getall("twice") == ["1", "2"]
    assert {name.lower() for name in headers} == {
        *("host", "twice", "content-length", "x-request-id", "cdn-loop", "connection"),
        *(f"x-forwarded-{name}" for name in ("for", "proto", "host", "prefix")),
    }


async def test_redirects_cookies_and_compressed_bodies_pass_untouched(rig):
    packed = gzip.compress(b"text" * 100)

    async def answer(request):
        headers = [("location", "/elsewhere"), ("content-encoding", "gzip")]
        cookies = [("set-cookie", "a=1"), ("set-cookie", "b=2")]
        return web.Response(status=302, reason="Over There", headers=headers + cookies, body=packed)

    replica = await rig.replica()
    await rig.serve(replica)
    upload = await rig.echo(method="POST", data=packed, headers={"content-encoding": "gzip"})
    assert upload["sha256"] == hashlib.sha256(packed).hexdigest()

    replica.answer = answer
    for _ in range(2):
        response = await rig.ask(auto_decompress=False)
        assert (response.status, response.reason) == (302, "Over There")
        assert response.headers.getall("set-cookie") == ["a=1", "b=2"]
        assert await response.read() == packed
    assert len(replica.seen) == 3
    assert "cookie" not in replica.seen[-1].headers


async def test_head_keeps_the_length_of_the_body_that_it_lacks(rig):
    await rig.serve(await rig.replica())
    head, get = await rig.ask(method="HEAD"), await rig.ask()
    assert head.content_length == get.content_length > 0


async def test_a_malformed_request_gets_400_and_no_traceback(rig, caplog):
    replica = await rig.replica()
    await rig.serve(replica)
    for header in (b"Content-Length: 1\r\nTransfer-Encoding: chunked", b"No colon"):
        async with rig.raw(b"POST /app HTTP/1.1\r\nHost: h\r\n%b\r\n\r\n" % header) as (reader, _):
            assert b" 400 " in await reader.readline()
    assert not replica.seen
    assert not caplog.records


async def test_the_access_log_has_one_line_of_text_for_each_request(rig):
    replica = await rig.replica("app-1")
    await rig.serve(replica)
    await rig.ask("/-/healthz")
    await rig.ask("/app/x?secret=1", headers={"x-request-id": 'a" status=1 \\c'})
    await rig.ask("/none")
    abandoned = rig.begin("/app/wait")
    await until(lambda: len(replica.seen) == 2)
    abandoned.cancel()
    await until(lambda: len(rig.log()) == 3)
    assert [(line["path"], line["status"], line["app"], line["replica"]) for line in rig.log()] == [
        ("/app/x", "200", "app", "app-1"),
        ("/none", "404", "-", "-"),
        ("/app/wait", "-1", "app", "app-1"),
    ]
    first = rig.log()[0]
    assert first["request_id"] == 'a" status=1 \\c'
    assert 0 <= int(first["reply_ms"]) <= int(first["total_ms"])


async def test_the_access_log_is_bounded_and_can_be_turned_off(rig):
    await rig.configure(log_file_size=4096)
    for _ in range(50):
        await rig.ask()
    await rig.proxy.maintain()
    await rig.ask()
    await rig.configure(access_log=False)
    await rig.ask()
    assert len(rig.log()) == 1
    assert (rig.directory / "access.log.1").stat().st_size == 4096


async def test_a_log_that_cannot_be_written_costs_no_request(rig):
    (rig.directory / "access.log").mkdir(parents=True)
    await rig.serve(await rig.replica())
    assert (await rig.ask()).status == 200
    assert "access log" in rig.proxy.warning
