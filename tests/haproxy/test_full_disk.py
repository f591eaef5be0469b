"""A node's full disk stops neither a restart nor a reload. Needs root, to mount a small disk."""

import errno
import os
import signal
import subprocess

import psutil
import pytest

from tests.haproxy.rig import route, until

pytestmark = pytest.mark.root


class Disk:
    def __init__(self, path):
        self.path, self._filler = path, path / "filler"

    def fill(self):
        with (
            self._filler.open("ab", buffering=0) as file,
            pytest.raises(OSError, match=os.strerror(errno.ENOSPC)),
        ):
            file.writelines(bytes(4096) for _ in range(4096))

    def empty(self):
        self._filler.unlink()


@pytest.fixture
def disk(tmp_path):
    path = tmp_path / "disk"
    path.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs", path], check=True)
    yield Disk(path)
    subprocess.run(["umount", "--lazy", path], check=True)


@pytest.fixture
def node(disk, new_node):
    return new_node(directory=disk.path / "proxy", spare_backends=2)


async def kill(node):
    master = psutil.Process(node.proxy.pid)
    for process in (*master.children(), master):
        process.send_signal(signal.SIGKILL)
    await until(lambda: node.proxy.pid is None)


async def test_a_killed_haproxy_returns_with_routes_that_could_not_be_written(disk, node, a, b):
    await node.serve(route("app", [a]))
    disk.fill()
    await node.serve(route("app", [b]), route("new", [a]))
    for restart_agent in (False, True):
        await kill(node)
        if restart_agent:
            await node.restart_agent()
        disk.fill()
        await node.serve()
        assert (await node.echo("/app"))["replica"] == "b"
        assert (await node.echo("/new"))["replica"] == "a"
        assert "disk is full" in node.proxy.warning

    disk.empty()
    await node.proxy.maintain()
    assert node.proxy.warning is None
    assert not any(entry.is_symlink() for entry in node.directory.iterdir())
    assert b.address in (node.directory / "haproxy.cfg").read_text()


async def test_the_pool_grows_and_targets_go_on_changing(disk, node, a, b):
    await node.serve(route("app", [a]))
    for count in (3, 6):
        disk.fill()
        await node.serve(*(route(f"more{n}", [a]) for n in range(count)))
    assert node.proxy.reloads == {"pool": 2}
    await node.serve(route("app", [b]))
    assert (await node.echo("/app"))["replica"] == "b"
    assert (await node.echo("/more5"))["replica"] == "a"
