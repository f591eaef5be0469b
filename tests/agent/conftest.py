import secrets
from contextlib import closing

import pytest

from tests.agent.bench import Bench
from tests.harness.loopback import Loopback
from tests.harness.processes import MARKER, kill_marked


@pytest.fixture
async def bench(tmp_path, monkeypatch):
    owner = f"{secrets.token_hex(8)}/"
    monkeypatch.setenv(MARKER, owner)
    with closing(Loopback()) as loopback:
        bench = Bench(tmp_path / "state", loopback.ip(1), owner)
        await bench.open()
        yield bench
        await bench.replicas.close()
        kill_marked(owner)
