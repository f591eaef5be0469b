"""A copy of the state, to read while the state itself goes on changing.

Records and reports never change, so only what holds them is copied. That takes a few microseconds
for each app, replica and node.
"""

from collections import defaultdict
from copy import copy
from typing import Any, TypeVar

from towpath.controller.state.agenda import Agenda
from towpath.controller.state.cluster_state import ClusterState

T = TypeVar("T")
_CONTAINERS = (dict, set, list)


def snapshot(state: ClusterState) -> ClusterState:
    """The copy's records may be edited too. No decision can be made on it."""
    found = _with_own_containers(state)
    # Each table is also an attribute, and the two must stay one object.
    own_tables = {id(state._tables[table]): records for table, records in found._tables.items()}
    for name, value in vars(state).items():
        if id(value) in own_tables:
            setattr(found, name, own_tables[id(value)])
    found.agenda = Agenda()
    found.scheduling = _with_own_containers(state.scheduling)
    found.gateways = _with_own_containers(state.gateways)
    found.gateways.limits = _shallow(state.gateways.limits)
    found.gateways.limits.unstored = state.gateways.limits.unstored.copy()
    found.gateways.first_token = _with_own_containers(state.gateways.first_token)
    found.departures = {key: _shallow(each) for key, each in state.departures.items()}
    found.node_views.update({name: _shallow(view) for name, view in found.node_views.items()})
    # Most apps have no traffic and no failures, and only reports and decisions add any.
    empty: dict[Any, Any] = {}
    unread: set[str] = set()
    for name, view in found.app_views.items():
        own = found.app_views[name] = _shallow(view)
        own.traffic = view.traffic.copy() if view.traffic else empty
        own.failed_nodes = view.failed_nodes.copy() if view.failed_nodes else empty
        own.changed_replicas = unread
        own.rollout = view.rollout and _shallow(view.rollout)
        own.compared = view.compared and _with_own_containers(view.compared)
    return found


def _shallow(original: T) -> T:
    """Like `copy.copy`, in a fifth of the time."""
    found = object.__new__(type(original))
    found.__dict__ = original.__dict__.copy()
    return found


def _with_own_containers(original: T) -> T:
    found = _shallow(original)
    for name, value in vars(original).items():
        if isinstance(value, dict):
            setattr(found, name, _mapping(value))
        elif isinstance(value, set | list):
            setattr(found, name, copy(value))
    return found


def _mapping(original: dict[Any, Any]) -> dict[Any, Any]:
    """An index has a container under each key, and these are copied as well."""
    found = type(original)()
    if isinstance(original, defaultdict) and isinstance(found, defaultdict):
        found.default_factory = original.default_factory
    found.update(original)
    if type(next(iter(original.values()), None)) in _CONTAINERS:
        found.update({key: v.copy() for key, v in original.items() if type(v) in _CONTAINERS})
    return found
