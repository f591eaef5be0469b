"""Where the controller keeps its state: SQLite for one controller, etcd for several."""

from towpath.config.settings import ControllerSettings
from towpath.controller.store.base import (
    LeadershipLost,
    Store,
    StoredTexts,
    StoreError,
    WriteRefused,
    Writes,
)
from towpath.controller.store.sqlite import SqliteStore

__all__ = [
    "LeadershipLost",
    "Store",
    "StoreError",
    "StoredTexts",
    "WriteRefused",
    "Writes",
    "open_store",
]


def open_store(settings: ControllerSettings, url: str) -> Store:
    """`url` is how other controllers reach this one. Nothing is read before `lead()`."""
    if settings.store.startswith("etcd://"):
        from towpath.controller.store.etcd import EtcdStore

        return EtcdStore(settings, url)
    if settings.store != "sqlite":
        raise StoreError("The store is not a known one; give --store sqlite or etcd://HOST:PORT.")
    if settings.state_dir is None:
        raise StoreError("The SQLite store needs a directory; give --state-dir.")
    return SqliteStore(settings.state_dir / "state.db")
