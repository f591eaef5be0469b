import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.gateway.rig import Rig
from towpath.gateway import files


@contextmanager
def started():
    # pytest's own directories have names too long for a socket's path.
    with tempfile.TemporaryDirectory() as directory, Rig(Path(directory)) as rig:
        rig.start()
        yield rig


@pytest.fixture(scope="module")
def module_rig():
    with started() as rig:
        yield rig


@pytest.fixture
def rig(module_rig):
    """A worker that the file's tests share. It must never log, since it logs only its bugs."""
    module_rig.configure()
    yield module_rig
    assert (module_rig.directory / files.LOG).read_text() == ""


@pytest.fixture
def own_rig():
    with started() as rig:
        yield rig
        assert (rig.directory / files.LOG).read_text() == ""
