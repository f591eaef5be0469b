"""The admin socket's client."""

import asyncio
import time

import pytest

from tests.haproxy.rig import route
from towpath.haproxy.admin import SILENCE_S


@pytest.mark.parametrize("turns", [1, 5], ids=["connecting", "reading"])
async def test_a_stall_of_the_agent_is_not_taken_for_haproxys_silence(node, a, turns):
    await node.serve(route("app", [a]))
    asked = asyncio.create_task(node.admin.ask(["show info"]))
    for _ in range(turns):
        await asyncio.sleep(0)
    time.sleep(SILENCE_S)  # This is the stall.
    assert "Name: HAProxy" in (await asked)[0]
