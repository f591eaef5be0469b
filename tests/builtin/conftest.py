from contextlib import closing

import pytest

from tests.builtin.rig import rigged
from tests.harness.loopback import Loopback


@pytest.fixture
async def rig(tmp_path):
    with closing(Loopback()) as loopback:
        async with rigged(loopback, tmp_path / "proxy") as rig:
            yield rig
