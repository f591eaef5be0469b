"""Judges another node's health from the results of this agent's probes."""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Self

CUT_AFTER_S = 10.0
"""How long a node must be gone before its requests are ended. TCP survives shorter outages."""


class Verdict(StrEnum):
    ALIVE = "alive"
    MUTE = "mute"
    """The node accepts connections and answers nothing, as when frozen. It may still recover."""
    GONE = "gone"


@dataclass(frozen=True)
class ProbeResult:
    """One probe of a node. The `accepted` fields are TCP connects, tried only after no answer."""

    agent_answered: bool = False
    proxy_answered: bool | None = None
    """None if the node runs no proxy."""
    agent_accepted: bool = False
    replica_accepted: bool = False

    @property
    def verdict(self) -> Verdict:
        if self.agent_answered or self.proxy_answered:
            return Verdict.ALIVE
        if self.agent_accepted:
            return Verdict.MUTE
        # On a node with no proxy and a dead agent, the replicas may still be serving.
        return Verdict.ALIVE if self.replica_accepted else Verdict.GONE


@dataclass(frozen=True)
class Silence:
    """How long something has not answered. It is `lasting` once the timeout has passed."""

    heard_at: float
    misses: int = 0
    lasting: bool = False

    def after(self, heard: bool, now: float, timeout_s: float) -> "Silence":
        if heard:
            return Silence(now)
        # Two misses are needed. One long miss may only mean that this agent was itself paused.
        lasting = self.lasting or (self.misses > 0 and now - self.heard_at >= timeout_s)
        return replace(self, misses=self.misses + 1, lasting=lasting)


@dataclass(frozen=True)
class PeerHealth:
    node: Silence
    proxy: Silence
    last: ProbeResult = ProbeResult(agent_answered=True)
    returned_at: float = -math.inf

    @classmethod
    def trusted(cls, now: float) -> Self:
        """The health of a node that the controller has just published."""
        return cls(Silence(now), Silence(now))

    @classmethod
    def doubted(cls, now: float) -> Self:
        """The health of a node from saved state. It may be long gone, so one probe decides."""
        return cls(Silence(now, lasting=True), Silence(now, lasting=True), ProbeResult())

    def after(self, probe: ProbeResult, now: float, timeout_s: float) -> "PeerHealth":
        alive = probe.verdict is Verdict.ALIVE
        return PeerHealth(
            self.node.after(alive, now, timeout_s),
            self.proxy.after(probe.proxy_answered is not False, now, timeout_s),
            probe,
            now if alive and self.node.lasting and self.node.misses else self.returned_at,
        )

    @property
    def suspect(self) -> bool:
        return not (self.last.agent_answered or self.last.proxy_answered)

    @property
    def verdict(self) -> Verdict:
        return self.last.verdict if self.node.lasting else Verdict.ALIVE

    def abandoned(self, now: float) -> bool:
        """Whether the node has been gone so long that its requests should be ended."""
        return self.verdict is Verdict.GONE and now - self.node.heard_at >= CUT_AFTER_S


@dataclass(frozen=True)
class Outage:
    """What this node knows to be broken, without any controller."""

    replicas: frozenset[str] = frozenset()
    """Replicas that their own agents report as down."""
    nodes: frozenset[str] = frozenset()
    proxies: frozenset[str] = frozenset()
    """Nodes whose proxy is silent."""


def may_move_homes(peers: Collection[PeerHealth], now: float, timeout_s: float) -> bool:
    """Whether this node may move a silent home proxy on behalf of the whole cluster.

    It must reach half of the nodes, itself included, and none of them may have only just returned.
    When this node's own network heals, its peers return one by one, and a home that has not yet
    returned is not really silent.
    """
    heard = sum(peer.last.verdict is Verdict.ALIVE for peer in peers)
    steady = all(now - peer.returned_at >= timeout_s for peer in peers)
    return steady and 2 * (1 + heard) >= 1 + len(peers)
