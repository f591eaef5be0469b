"""What an agent makes of its probes of another node."""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Self

CUT_AFTER_S = 10.0
"""A short outage is left to TCP, which may still deliver the reply."""


class Verdict(StrEnum):
    ALIVE = "alive"
    MUTE = "mute"
    """It accepts connections and answers nothing, as when frozen. Its requests may yet end."""
    GONE = "gone"


@dataclass(frozen=True)
class ProbeResult:
    """One probe of a node. Bare connections are tried only on a node that has missed a probe."""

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
        # Replicas outlive their agent, also on a node without a proxy.
        return Verdict.ALIVE if self.replica_accepted else Verdict.GONE


@dataclass(frozen=True)
class Silence:
    heard_at: float
    misses: int = 0
    lasting: bool = False

    def after(self, heard: bool, now: float, timeout_s: float) -> "Silence":
        if heard:
            return Silence(now)
        # One miss proves nothing however long it took: this agent may be the one that was paused.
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
        """A node that the controller has just named."""
        return cls(Silence(now), Silence(now))

    @classmethod
    def doubted(cls, now: float) -> Self:
        """A node from saved state. It may have been gone for long, so one probe decides."""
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
        """Requests that still wait for this node will get no answer."""
        return self.verdict is Verdict.GONE and now - self.node.heard_at >= CUT_AFTER_S


@dataclass(frozen=True)
class Outage:
    """What this node knows to be broken, without any controller."""

    replicas: frozenset[str] = frozenset()
    """Those that their own agents call down."""
    nodes: frozenset[str] = frozenset()
    proxies: frozenset[str] = frozenset()
    """Nodes whose proxy is silent."""


def may_depose(peers: Collection[PeerHealth], now: float, timeout_s: float) -> bool:
    """Whether this node's word on a silent home should bind the others.

    It must hear half of the cluster, itself included. When its own network fails or heals, its
    peers go or return one by one, and what it sees in between counts for nothing.
    """
    heard = sum(peer.last.verdict is Verdict.ALIVE for peer in peers)
    steady = all(now - peer.returned_at >= timeout_s for peer in peers)
    return steady and 2 * (1 + heard) >= 1 + len(peers)
