"""Checks that each app with static targets has one that accepts connections.

Agents do this because only they see a target as their proxy does: `localhost` is the node's own,
and the controller may be on another network.
"""

import asyncio

from towpath.agent.link.view import View
from towpath.agent.wakeup import Wakeup
from towpath.config.units import split_address
from towpath.system.network import accepts

MOST_AT_ONCE = 100
MOST_CHECKS_PER_S = 100
"""Limits both what one agent sends, and what one target gets from all agents."""
TRIED_TOGETHER = 10
SCAN_PAUSE_S = 0.05
"""A scan reads every group, so changes that come quickly share one."""

Addresses = tuple[str, ...]


class StaticTargetChecks:
    def __init__(self, view: View, report_due: Wakeup) -> None:
        self.wakeup = Wakeup()
        """Set this when the groups or the assignment have changed."""
        self._view, self._report_due = view, report_due
        self._apps: dict[str, Addresses] = {}
        # Apps that have the same targets share a task and its result.
        self._tasks: dict[Addresses, asyncio.Task[None]] = {}
        self._accepting: dict[Addresses, str | None] = {}
        self._connections = asyncio.Semaphore(MOST_AT_ONCE)

    def report(self) -> dict[str, str | None]:
        found = self._accepting
        return {app: found[targets] for app, targets in self._apps.items() if targets in found}

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            while True:
                before, self._apps = self._apps, self._scan()
                wanted = set(self._apps.values())
                for targets in self._tasks.keys() - wanted:
                    self._tasks.pop(targets).cancel()
                    self._accepting.pop(targets, None)
                for targets in wanted - self._tasks.keys():
                    self._tasks[targets] = group.create_task(self._watch(targets))
                if self._apps != before:
                    self._report_due.set()
                await asyncio.sleep(SCAN_PAUSE_S)
                await self.wakeup.rest()

    def _scan(self) -> dict[str, Addresses]:
        assignment, apps = self._view.assignment, {}
        if assignment and assignment.proxy != "off":
            for group in self._view.routing.groups.values():
                if static := [each.address for each in group.targets.values() if not each.node]:
                    apps[group.app_name] = tuple(sorted(static))
        return apps

    async def _watch(self, targets: Addresses) -> None:
        while True:
            address = self._accepting.get(targets)
            if not (address and await self._accepts(address)):
                address = await self._first_accepting(targets)
            if (targets, address) not in self._accepting.items():
                self._accepting[targets] = address
                self._report_due.set()
            least_s = max(len(self._tasks), len(self._view.nodes)) / MOST_CHECKS_PER_S
            await asyncio.sleep(max(self._view.settings.health_interval, least_s))

    async def _first_accepting(self, targets: Addresses) -> str | None:
        for start in range(0, len(targets), TRIED_TOGETHER):
            some = targets[start : start + TRIED_TOGETHER]
            if True in (results := await asyncio.gather(*map(self._accepts, some))):
                return some[results.index(True)]
        return None

    async def _accepts(self, address: str) -> bool:
        async with self._connections:
            return await accepts(*split_address(address), self._view.settings.connect_timeout)
