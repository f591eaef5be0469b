"""Towpath's public Python API: the names in `__all__`. The modules beneath are private.

async with Client() as client:
    async with client.app("chat").choose_replica(model_id="m") as selection:
        response = await selection.dispatch("POST", "/generate", json={"prompt": "Hi"})
        print(await response.text())
"""

from towpath.client.app import App
from towpath.client.client import Client
from towpath.client.errors import (
    ApiError,
    ConfigError,
    NoReplica,
    ReplyLost,
    SelectionError,
    TowpathError,
    Unreachable,
)
from towpath.client.policy import Policy, Replica, less_loaded_of_two
from towpath.client.selection import Selection
from towpath.wire.status import Change, Status

__all__ = [
    "ApiError",
    "App",
    "Change",
    "Client",
    "ConfigError",
    "NoReplica",
    "Policy",
    "Replica",
    "ReplyLost",
    "Selection",
    "SelectionError",
    "Status",
    "TowpathError",
    "Unreachable",
    "less_loaded_of_two",
]
