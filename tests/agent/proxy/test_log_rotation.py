"""Both kinds of proxy rotate their logs in a thread, so that the agent stays responsive."""

import threading

import pytest

from tests.agent.bench import eventually
from towpath.agent.daemon import run_agent
from towpath.config.settings import AgentSettings
from towpath.system import logfile


@pytest.mark.parametrize("kind", ["haproxy", "builtin"])
async def test_the_access_log_is_rotated_off_the_event_loop(cluster, monkeypatch, kind):
    cluster.start(nodes=0, log_file_size=4096)
    threads = []
    monkeypatch.setattr(
        logfile, "write_private", lambda *_, **__: threads.append(threading.current_thread())
    )
    settings = AgentSettings(
        node="n1",
        address=cluster.new_address(),
        controller=[cluster.controller.url],
        token=cluster.token,
        state_dir=cluster.directory / "n1",
        proxy=kind,
    )
    log = settings.state_dir / "proxy" / "access.log"
    log.parent.mkdir(parents=True)
    log.write_bytes(b"line\n" * 1000)
    async with run_agent(settings) as agent:
        try:
            await eventually(lambda: threads)
        finally:
            await agent.stop_node()
    assert threading.current_thread() not in threads
