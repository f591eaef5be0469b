"""Divides the memory in use on one device between this node's replicas and other programs."""

from collections.abc import Mapping, Set

from towpath.wire.gpus import STEP, GpuUse

RELEASE_S = 5.0
"""How long the driver may take to free the memory of a replica that has exited or gone to sleep."""


class Account:
    def __init__(self) -> None:
        self.use = GpuUse()
        self.free = 0
        self.releasing = False
        """Memory is still in use that probably belonged to a replica which has just left."""
        self._foreign = 0
        self._replicas: tuple[Set[str], ...] = set(), set(), set()
        self._release_ends_at = 0.0

    def update(
        self,
        *,
        total: int,
        offered: int,
        used: int,
        measured: Mapping[str, int],
        declared: Mapping[str, int | None],
        awake: Set[str],
        now: float,
    ) -> None:
        """Take in a reading of the driver.

        `declared` has every replica with a process on the device; None stands for one that gave
        no size. `measured` has those whose processes the driver names. `offered` is below `total`
        when the operator gave a smaller size.
        """
        replicas = set(declared), set(measured), set(awake)
        # A replica that drops out of any of these has exited or gone to sleep.
        if any(before - after for before, after in zip(self._replicas, replicas, strict=True)):
            self._release_ends_at = now + RELEASE_S
        self._replicas = replicas
        foreign = self._estimate_foreign(used, measured, declared)
        self.releasing = now < self._release_ends_at and foreign > self._foreign + STEP
        if now >= self._release_ends_at or foreign < self._foreign:
            self._foreign = foreign
        self.free = total - used
        # Other programs first fill the part of the device that is not offered to replicas.
        in_the_way = self._foreign - max(0, total - offered)
        rounded = -(-in_the_way // STEP) * STEP if in_the_way >= STEP else 0
        self.use = GpuUse(used=used, foreign=rounded, replicas=dict(measured))

    def _estimate_foreign(
        self, used: int, measured: Mapping[str, int], declared: Mapping[str, int | None]
    ) -> int:
        rest = max(0, used - sum(measured.values()))
        # The driver may not name a replica's process, as in WSL or where a container is involved.
        # Other programs are then taken to use what they did before, or more if the rest exceeds
        # what such replicas have declared.
        unmeasured = [size for name, size in declared.items() if name not in measured]
        excess = 0 if None in unmeasured else rest - sum(filter(None, unmeasured))
        return max(min(self._foreign, rest), excess)
