"""Routes that move while requests arrive."""

import pytest

from tests.haproxy.rig import route
from towpath.haproxy.admin import Admin


@pytest.fixture
def between_commands(monkeypatch):
    """Takes a check to run after every single command of a change."""

    def install(check):
        run = Admin.run

        async def run_slowly(admin, commands):
            for command in commands:
                await run(admin, [command])
                await check()

        monkeypatch.setattr(Admin, "run", run_slowly)

    return install


@pytest.mark.parametrize("strip_b", [True, False])
async def test_swapped_routes_strip_the_prefix_that_matched(node, a, b, between_commands, strip_b):
    def routes(of_a, of_b):
        other = route("b", [b], route_prefix=of_b, strip_prefix=strip_b)
        return route("a", [a], route_prefix=of_a), other

    async def check():
        for path in ("/r0/x", "/r1/x"):
            echo = await node.echo(path)
            assert echo["path"] == ("/x" if echo["replica"] == "a" or strip_b else path)

    await node.serve(*routes("/r0", "/r1"))
    between_commands(check)
    await node.serve(*routes("/r1", "/r0"))
    assert (await node.echo("/r0"))["replica"] == "b"
    assert len(a.seen + b.seen) > 4


async def test_a_path_goes_to_its_old_app_or_its_new_one_and_no_third(
    node, a, b, new_replica, between_commands
):
    third = await new_replica("third")
    outer = route("outer", [a], route_prefix="/")
    nested = [route("mid", [third], route_prefix="/x"), route("inner", [b], route_prefix="/x/y")]
    on_host = route("site", [b], route_prefix="/", hosts=["site.test"])

    async def check():
        await node.echo("/x/y/z")
        await node.echo("/x", headers={"host": "site.test"})

    await node.serve(outer)
    between_commands(check)
    await node.serve(*nested, on_host)
    await node.serve(without=["mid/http", "inner/http", "site/http"])
    assert a.seen and b.seen and not third.seen
