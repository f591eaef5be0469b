"""What a decision returns.

A *decision* is a generator that reads the state and yields effects. They are applied once it has
ended, so it never sees its own, and one that raises changes nothing. To store a record, yield it.
"""

from collections.abc import Generator, Mapping
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

from towpath.controller.state.cluster_state import ClusterState
from towpath.controller.state.records import Record, ReplicaRecord

T = TypeVar("T")

ROOM = "/room"
PUBLICATION = "/publication"
_NOTHING: Mapping[str, Any] = {}


class Drop(NamedTuple):
    record: Record


class AddEvent(NamedTuple):
    action: str
    reason: str
    replica: ReplicaRecord | None = None
    app: str | None = None
    node: str | None = None


class Remember(NamedTuple):
    memory: "Memory[Any]"
    key: str
    value: object


class AwaitTime(NamedTuple):
    """Run this decision again at that time."""

    time: float


class Await(NamedTuple):
    """Run this decision again at the next news of a node, change of `ROOM`, or `PUBLICATION`."""

    what: str


Effect = Record | Drop | AddEvent | Remember | AwaitTime | Await
Outcome = Generator[Effect, None, T]
"""The effects of a decision that also has a result."""
Effects = Outcome[None]


@dataclass(frozen=True, eq=False)
class Memory(Generic[T]):
    """A table of immutable values that are not stored. The module that writes it declares it.

    An entry has the key of a record of the kind `about`, and is forgotten with that record.
    """

    about: type[Record] | None
    default: T

    def of(self, state: ClusterState, key: str = "") -> T:
        value: T = state.memory.get(self, _NOTHING).get(key, self.default)
        return value

    def all(self, state: ClusterState) -> Mapping[str, T]:
        return state.memory.get(self, _NOTHING)

    def set(self, key: str, value: T) -> Remember:
        return Remember(self, key, value)

    def forget(self, key: str) -> Remember:
        return Remember(self, key, self.default)


def collect(decision: Outcome[T]) -> tuple[list[Effect], T]:
    """Run a decision to its end, and return its effects and its result."""
    effects = []
    while True:
        try:
            effects.append(next(decision))
        except StopIteration as end:
            return effects, end.value
