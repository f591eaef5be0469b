"""The node's copy of what the controller has published."""

from collections.abc import Mapping, Set
from typing import Any

from towpath.agent.link.membership import Membership
from towpath.agent.proxy.routes import Routing
from towpath.config.settings import ClusterSettings
from towpath.wire.assignment import Assignment, ClusterKeys
from towpath.wire.targets import Peer, TargetGroup

Document = dict[str, Any]


class View:
    """A document that does not validate raises, and changes nothing."""

    def __init__(self, membership: Membership, routing: Routing) -> None:
        self.membership = membership
        self.routing = routing
        self.cursor: str | None = None
        """Of the target groups. None while they are unknown, which is not the same as empty."""
        self.behind = False
        """The groups come from a file that the last agent had no time or room to update."""
        self.groups_document: Document = {}
        self.nodes: dict[str, Peer] = {}
        self.assignment: Assignment | None = None
        self._defaults = ClusterSettings()
        self._in_step = False

    @property
    def settings(self) -> ClusterSettings:
        return self.assignment.settings if self.assignment else self._defaults

    @property
    def keys(self) -> ClusterKeys | None:
        return self.assignment.keys if self.assignment else None

    def take_groups(self, document: Document, changed: Set[str] | None, cursor: str) -> None:
        before = self.groups_document
        if changed is None or not self._in_step:
            changed = {
                k for k in before.keys() | document.keys() if before.get(k) != document.get(k)
            }
        self._in_step = False
        changes = {
            key: self._parse(key, document[key]) if key in document else None for key in changed
        }
        self.routing.publish(changes)
        self.groups_document, self.cursor, self._in_step = document, cursor, True
        self.behind = False

    def take_nodes(self, document: Mapping[str, Any]) -> None:
        self.nodes = {name: Peer.model_validate(peer) for name, peer in document.items()}

    def take_assignment(self, document: Mapping[str, Any]) -> None:
        self.assignment = Assignment.model_validate(document)

    def _parse(self, key: str, document: Any) -> TargetGroup:
        """A patch leaves the targets that it does not name as they are, so those are reused."""
        if old := self.routing.groups.get(key):
            match document:
                case {"targets": dict(targets)}:
                    sources = self.groups_document[key]["targets"]
                    reused = {
                        name: old.targets[name] if sources.get(name) is source else source
                        for name, source in targets.items()
                    }
                    document = document | {"targets": reused}
        return TargetGroup.model_validate(document)
