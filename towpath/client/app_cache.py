"""A client's copy of one app: its target groups, its load, and its recent failures."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping
from typing import Any

from pydantic import TypeAdapter

from towpath.client.policy import Replica, describe
from towpath.spec.run import Protocol
from towpath.wire.targets import Peer, TargetGroup

AVOID_AFTER_FAILURE_S = 5.0
"""How long a replica is avoided after a failed dispatch. While the controller is down, that
failure is the only sign that the replica has died."""


class AppCache:
    def __init__(self, clock: Callable[[], float]) -> None:
        self.groups: dict[Protocol, TargetGroup] | None = None
        """None until the controller has first answered."""
        self._clock = clock
        self._mine: Counter[str] = Counter()
        self._others: dict[str, int] = {}
        self._appeared: dict[str, float] = {}
        self._failed: dict[str, float] = {}
        self._found_home: tuple[int | None, str] | None = None

    def take_groups(self, document: Mapping[str, Any]) -> None:
        groups = [TargetGroup.model_validate(group) for group in document.values()]
        now = float("-inf") if self.groups is None else self._clock()
        ids = {target_id for group in groups for target_id in group.targets}
        self._appeared = {target_id: self._appeared.get(target_id, now) for target_id in ids}
        self._failed = {target_id: at for target_id, at in self._failed.items() if target_id in ids}
        self.groups = {group.protocol: group for group in groups}

    def take_load(self, document: Mapping[str, Any]) -> None:
        load = TypeAdapter(dict[str, int]).validate_python(document)
        self._others = {key: max(0, running - self._mine[key]) for key, running in load.items()}

    def group(self, protocol: Protocol | None) -> TargetGroup | None:
        groups = self.groups or {}
        return groups.get(protocol) if protocol else groups.get("http") or groups.get("grpc")

    def count_selection(self, target_id: str) -> None:
        self._mine[target_id] += 1

    def uncount_selection(self, target_id: str, *, failed: bool = False) -> None:
        self._mine -= Counter([target_id])
        if failed:
            self._failed[target_id] = self._clock()

    def replicas(
        self, group: TargetGroup, *, draw: float, skip: Collection[str] = (), min_age_s: float = 0
    ) -> list[Replica]:
        """The replicas to offer a policy. `draw`, from 0 to 100, picks canary or stable."""
        now = self._clock()
        ids = [key for key in group.targets if now - self._appeared[key] >= min_age_s]
        ids = [
            key
            for key in ids
            if now - self._failed.get(key, now - AVOID_AFTER_FAILURE_S * 2) > AVOID_AFTER_FAILURE_S
        ] or ids
        if canary := group.canary:
            side = draw < canary.percent
            on_side = [k for k in ids if (group.targets[k].revision == canary.revision) == side]
            ids = on_side or ids
        return [
            describe(key, group.targets[key], self._others.get(key, 0) + self._mine[key])
            for key in ids
            if key not in skip
        ]

    def homes(self, group: TargetGroup) -> list[Peer]:
        """The proxies that may be the app's home, the likeliest first.

        While the controller is down, agents move the home down the published list.
        """
        homes = [home for home in group.homes or [] if home.peer_port]
        for index, home in enumerate(homes):
            if (group.home_term, home.node) == self._found_home:
                return homes[index:] + homes[:index]
        return homes

    def found_home(self, group: TargetGroup, home: Peer) -> None:
        self._found_home = group.home_term, home.node
