import secrets

import pytest

from tests.harness.etcd import Etcd
from towpath.config.settings import ControllerSettings
from towpath.controller.store import open_store


@pytest.fixture(scope="package")
def etcd(tmp_path_factory):
    """Shared, for tests that do it no harm."""
    with Etcd(tmp_path_factory.mktemp("etcd")) as cluster:
        yield cluster


@pytest.fixture
def prefix():
    return secrets.token_hex(4)


@pytest.fixture
async def stores(tmp_path):
    """Opens stores, and closes them when the test ends."""
    opened = []

    def open_one(store="sqlite", url="http://a:7400", **settings):
        opened.append(
            open_store(ControllerSettings(store=store, state_dir=tmp_path, **settings), url)
        )
        return opened[-1]

    yield open_one
    for store in opened:
        await store.close()
