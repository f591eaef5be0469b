"""The node's copy of what the controller has published."""

import ssl
from collections.abc import Mapping, Set
from typing import Any

from towpath.agent.link.membership import Membership
from towpath.agent.link.revocations import with_memory
from towpath.agent.proxy.routes import Routing
from towpath.config.settings import ClusterSettings
from towpath.system.tls import client_context
from towpath.wire.assignment import Assignment, ClusterKeys
from towpath.wire.gateway import KeyRing
from towpath.wire.security import Credentials, Encryption
from towpath.wire.targets import Peer, TargetGroup

Document = dict[str, Any]


class View:
    """Each `take_` method raises `ValidationError` for a bad document, and changes nothing."""

    def __init__(self, membership: Membership, routing: Routing) -> None:
        self.membership = membership
        self.routing = routing
        self.cursor: str | None = None
        """The cursor of the target groups. It is None while they are unknown, rather than empty."""
        self.behind = False
        """The groups were loaded from a file that may be older than the running proxy's routes."""
        self.groups_document: Document = {}
        self.nodes: dict[str, Peer] = {}
        self.assignment: Assignment | None = None
        self.credentials: Credentials | None = None
        self.guarded: dict[int, str] = {}
        """The group of each port on which one of this node's guarded replicas listens."""
        self.links: dict[str, tuple[str, int]] = {}
        """The address of the link to each app that a process here has ever linked to."""
        self.uses_links = False
        self.revoked_keys: list[str] | None = None
        """What the controller has forgotten of revocations; see `Report.revoked_keys`."""
        self._defaults = ClusterSettings()
        self._in_step = False
        """The last update was accepted, so the next one's `changed` names all that differs."""

    @property
    def settings(self) -> ClusterSettings:
        return self.assignment.settings if self.assignment else self._defaults

    @property
    def keys(self) -> ClusterKeys | None:
        return self.assignment.keys if self.assignment else None

    @property
    def encryption(self) -> Encryption:
        return self.assignment.encryption if self.assignment else "required"

    def tls_toward_nodes(self) -> ssl.SSLContext | None:
        own = self.credentials
        return client_context(own.ca, own.certificate) if own and self.encryption != "off" else None

    def is_down(self, ip: str) -> bool:
        """Whether probes fail for every node at this IP, which several nodes may share."""
        sharing = {name for name, peer in self.nodes.items() if peer.ip == ip}
        return sharing <= self.routing.outage.nodes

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
        published = Assignment.model_validate(document)
        earlier = self.assignment if self.keys == published.keys else None  # Same cluster only.
        ring, self.revoked_keys = with_memory(published.key_ring, (earlier or published).key_ring)
        self.assignment = published.model_copy(update={"key_ring": ring})

    def remember_keys(self, known: KeyRing) -> None:
        """Take in the keys that the gateway was sent while no agent ran."""
        if self.assignment:
            ring = self.assignment.key_ring.merged(known)
            self.assignment = self.assignment.model_copy(update={"key_ring": ring})

    def _parse(self, key: str, document: Any) -> TargetGroup:
        """Validate a group, reusing the parsed targets that the update has not touched."""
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
