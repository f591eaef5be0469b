"""gRPC through a real HAProxy, with a real client and server."""

import asyncio

import grpc
import pytest
import trustme

from tests.haproxy.rig import KEYS, private_ip, route, until
from tests.harness.servers.relay import Relay
from towpath.wire.endpoint import KEYS_PATH
from towpath.wire.targets import GROUP_HEADER, KEY_HEADER, PIN_HEADER, Target, standing_pin

Code = grpc.StatusCode
LARGE = [("grpc.max_receive_message_length", 2**23), ("grpc.use_local_subchannel_pool", 1)]


class Service:
    def __init__(self, id_):
        self.id, self.gate = id_, asyncio.Event()
        self.running, self.peers = 0, set()

    async def start(self):
        methods = {
            "Say": grpc.unary_unary_rpc_method_handler(self.say),
            "Chat": grpc.stream_stream_rpc_method_handler(self.chat),
        }
        handler = grpc.method_handlers_generic_handler("test.Echo", methods)
        self.server = grpc.aio.server(handlers=[handler], options=LARGE)
        ip = private_ip()
        self.target = Target(ip=ip, port=self.server.add_insecure_port(f"{ip}:0"))
        self.address = self.target.address
        await self.server.start()
        return self

    async def say(self, message, context):
        self.peers.add(context.peer())
        if message == b"wait":
            self.running += 1
            await self.gate.wait()
            self.running -= 1
        if message == b"fail":
            await context.abort(Code.INVALID_ARGUMENT, "as asked")
        if message == b"crash":
            raise RuntimeError("as asked")
        return message if len(message) > 100 else self.id.encode()

    async def chat(self, messages, context):
        async for message in messages:
            yield message


@pytest.fixture
async def services():
    started = [await Service(id_).start() for id_ in "ab"]
    yield started
    for service in started:
        await service.server.stop(None)


@pytest.fixture
async def connect():
    channels = {}

    def channel(address):
        if address not in channels:
            options = [*LARGE, ("grpc.enable_http_proxy", 0), ("grpc.enable_retries", 0)]
            channels[address] = grpc.aio.insecure_channel(address, options)
        return channels[address]

    yield channel
    for each in channels.values():
        await each.close()


def app(replicas=(), name="app", **fields):
    return route(name, replicas, protocol="grpc", **fields)


def say(channel, message=b"hello", **metadata):
    return channel.unary_unary("/test.Echo/Say")(
        message, metadata=tuple(metadata.items()), timeout=30
    )


async def failure(call):
    with pytest.raises(grpc.aio.AioRpcError) as caught:
        await call
    return caught.value.code(), caught.value.details()


async def test_calls_are_routed_by_metadata_which_one_app_does_not_need(node, services, connect):
    a, b = services
    await node.serve(app([a]))
    channel = connect(node.grpc)
    assert await say(channel) == b"a"
    assert (await failure(say(channel, application="other")))[0] == Code.NOT_FOUND
    await node.serve(app([b], "other"))
    assert await say(channel, application="other") == b"b"
    assert await say(channel, application="app") == b"a"
    assert (await failure(say(channel)))[0] == Code.NOT_FOUND
    await node.serve(without=["app/grpc"])
    assert await say(channel) == b"b"
    assert await failure(say(channel, b"fail")) == (Code.INVALID_ARGUMENT, "as asked")
    assert "app=other replica=b " in (node.directory / "access.log").read_text()


async def test_calls_pass_over_tls(new_node, services, tmp_path):
    authority, path = trustme.CA(), tmp_path / "site.pem"
    node = new_node(tls_cert=[path])
    authority.issue_cert(node.ip).private_key_and_cert_chain_pem.write_to_path(path)
    await node.serve(app(services[:1]))
    credentials = grpc.ssl_channel_credentials(authority.cert_pem.bytes())
    direct = [("grpc.enable_http_proxy", 0)]
    async with grpc.aio.secure_channel(f"{node.ip}:19443", credentials, direct) as channel:
        assert await say(channel) == b"a"


async def test_calls_share_connections_and_may_be_large(node, services, connect):
    a, _ = services
    await node.serve()
    await node.serve(app([a]))
    channel, message = connect(node.grpc), b"x" * 2**22
    for _ in range(30):
        await say(channel)
    assert len(a.peers) < 10
    assert await asyncio.gather(*(say(channel, message) for _ in range(3))) == [message] * 3


async def test_the_proxys_own_errors_are_statuses(new_node, services, connect):
    a, b = services
    node = new_node({"request_timeout": 1, "retries": 0})
    await node.serve(synced=False)
    channel = connect(node.grpc)
    assert (await failure(say(channel)))[0] == Code.UNAVAILABLE
    await b.server.stop(None)
    await node.serve(
        app([a]), app([b], "dead"), app(name="none", unavailable="100% gone."), synced=True
    )
    assert await failure(say(channel, application="none")) == (Code.UNAVAILABLE, "100% gone.")
    code, details = await failure(say(channel, application="dead"))
    assert code == Code.UNAVAILABLE and "replica" in details
    assert await failure(say(channel, b"wait", application="app")) == (
        Code.DEADLINE_EXCEEDED,
        "The replica did not answer within request_timeout.",
    )


async def test_dead_targets_fail_no_call_while_one_is_alive(node, services, connect):
    dead = [await Service(f"dead{number}").start() for number in range(3)]
    await node.serve(app([services[0], *dead]))
    for service in dead:
        await service.server.stop(None)
    assert set(await asyncio.gather(*(say(connect(node.grpc)) for _ in range(40)))) == {b"a"}


@pytest.mark.parametrize("calls_before", [0, 3], ids=["new connection", "kept connection"])
async def test_a_call_that_its_replica_has_received_is_not_retried(
    new_node, services, connect, calls_before
):
    a, b = services
    node = new_node(threads=1)
    ip = private_ip()
    with Relay(f"http://{a.address}", ip) as relay:
        a.target = Target(ip=ip, port=relay.port)
        await node.serve(app([a]))
        for _ in range(calls_before):
            await say(connect(node.grpc))
        call = say(connect(node.grpc), b"wait")
        await until(lambda: a.running)
        b.gate.set()
        await node.serve(app([a, b]))
    # The relay has closed its connections, as the death of the replica would.
    assert (await failure(call))[0] == Code.UNAVAILABLE
    assert not b.peers


async def test_changes_and_a_reload_fail_no_call_and_cut_no_stream(node, services, connect):
    a, b = services
    await node.serve(app([a]))
    channel = connect(node.grpc)
    chat = channel.stream_stream("/test.Echo/Chat")()
    await chat.write(b"first")
    assert await chat.read() == b"first"
    for number in range(20):
        serving = (b, a)[number % 2]
        await node.serve(app([serving]))
        await node.proxy.sample()
        assert await say(channel) == serving.id.encode()
    assert node.proxy.reloads == {}
    await node.proxy.reload("test")
    await node.serve(app([b]))
    assert await say(channel) == b"b"
    assert (await node.proxy.sample()).busy == {a.address}
    await chat.write(b"last")
    assert await chat.read() == b"last"
    await chat.done_writing()
    await node.sampled(lambda sample: not sample.known)


async def test_calls_that_are_sent_together_wait_for_a_dead_replicas_successor(
    new_node, services, connect
):
    a, b = services
    node = new_node({"retries": 10})
    await node.serve(app([a]))
    await a.server.stop(None)
    calls = [say(connect(node.grpc)) for _ in range(12)]
    await node.waiting("app/grpc", 12)
    await node.serve(app([b]))
    assert await asyncio.gather(*calls) == [b"b"] * 12


async def test_more_targets_than_slots_reload_once_and_are_adopted(node, services, connect):
    a, _ = services
    many = [Service(f"r{number}") for number in range(20)]
    for each in many:
        each.target = a.target
    await node.serve(app(many[:16]))
    await node.serve(app(many))
    assert node.proxy.reloads == {"pool": 1}
    await node.restart_agent()
    await node.serve(app(many[5:6]))
    await say(connect(node.grpc))
    assert (await node.proxy.sample()).groups["app/grpc"].targets.keys() == {"r5"}
    assert node.proxy.reloads == {}


async def test_a_limited_call_is_held_where_it_entered_and_never_queues(
    new_node, services, connect
):
    a, _ = services
    home, entry = new_node(), new_node(node="n2")
    limit = {"max_ongoing_requests": 1, "home": home.peer, "hold_s": 60}
    for node in (home, entry):
        await node.serve(app(**limit))
    held = say(connect(entry.grpc), b"wait")
    await entry.waiting("app/grpc", 1)
    await entry.proxy.reload("test")
    for node in (entry, home):
        await node.serve(app([a], **limit))
    await until(lambda: a.running)
    for node in (entry, home):
        assert (await failure(say(connect(node.grpc))))[0] == Code.RESOURCE_EXHAUSTED
    pin = {GROUP_HEADER: "app/grpc", PIN_HEADER: standing_pin(KEYS.client, "app/grpc", "a")}
    assert (await failure(say(connect(home.peer), **pin)))[0] == Code.RESOURCE_EXHAUSTED
    a.gate.set()
    assert await held == b"a"


async def test_a_reservation_admits_one_call(node, services, connect):
    a, _ = services
    await node.serve(app([a], max_ongoing_requests=1, home=node.peer, reservations={"f" * 32: "a"}))
    pin = {GROUP_HEADER: "app/grpc", PIN_HEADER: "f" * 32}
    assert (await failure(say(connect(node.grpc))))[0] == Code.RESOURCE_EXHAUSTED
    assert await say(connect(node.peer), **pin) == b"a"
    for each in (pin, pin | {PIN_HEADER: "0" * 32}):
        assert await failure(say(connect(node.peer), **each)) == (
            Code.UNAVAILABLE,
            "The pin is unknown or has been used.",
        )


async def test_an_app_with_models_takes_calls_only_until_a_key_exists(node, services, connect):
    async def code(name):
        call = connect(node.grpc).unary_unary("/test.Echo/Say")
        return await call(b"", metadata=[("application", name)], timeout=10).code()

    keyed = app(services, "keyed", route_needs_key=True, needs_key=True)
    unaware = app(services, "unaware", route_needs_key=True)
    await node.serve(keyed, unaware, app(services, "opened", needs_key=True))
    assert [await code("keyed"), await code("unaware")] == [Code.UNAUTHENTICATED, Code.OK]
    # The routes do not change while the agent is down, but the controller's keys still pass.
    await node.fetch(KEYS_PATH, "PUT", base=f"http://{node.peer}", headers={KEY_HEADER: KEYS.peer})
    assert [await code("unaware"), await code("opened")] == [Code.UNAUTHENTICATED, Code.OK]


async def test_a_status_that_blames_the_server_counts_as_its_error(node, services, connect):
    await node.serve(app(services[:1]))
    say = connect(node.grpc).unary_unary("/test.Echo/Say")
    for message in (b"crash", b"fail", b"hello", b"crash"):
        await say(message).code()

    tally = (await node.proxy.sample()).groups["app/grpc"].targets["a"]
    assert (tally.requests, tally.errors) == (4, 2)
