"""The loop that keeps the gateway's files and workers in step with the node's view."""

import asyncio
import os
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from towpath.agent.gateway.config import (
    gateway_config,
    merge_limit_use,
    secrets_needed,
    secrets_of_moved,
)
from towpath.agent.gateway.delivery import Delivery
from towpath.agent.gateway.generations import Generations
from towpath.agent.gateway.limit_use import LimitWatch
from towpath.agent.gateway.workers import SCAN_S, Workers
from towpath.agent.link.view import View
from towpath.agent.processes.run import Launcher
from towpath.agent.supplies.downloads import Ask
from towpath.agent.supplies.secrets import Secrets
from towpath.agent.wakeup import Trouble, Wakeup
from towpath.gateway import files
from towpath.gateway.counting.limit_files import CHANGED, LimitFiles
from towpath.system.files import write_private
from towpath.system.logfile import rotate
from towpath.wire.base import Wire
from towpath.wire.endpoint import GATEWAY_SOCKET, RETURN_SOCKET
from towpath.wire.gateway import DAY_S, GatewayReport, KeyRing, LimitUse, key_hash
from towpath.wire.report import Receipt, Report
from towpath.wire.targets import TargetGroup

UPGRADE_WAIT_S = 10.0
LAST_REPORT_S = 2.0
RETIRE_AFTER_S = 2.0
"""When the last app loses its models, its route leads to the gateway until the proxy has heard."""


class Gateway:
    def __init__(
        self,
        state_dir: Path,
        view: View,
        size: int,
        launcher: Launcher,
        ask: Ask,
        report_due: Wakeup,
    ) -> None:
        self._directory, proxy_directory = state_dir / "gateway", state_dir / "proxy"
        self._return_socket = os.path.relpath(proxy_directory / RETURN_SOCKET, self._directory)
        self._view, self._report_due, self._wakeup = view, report_due, Wakeup()
        self._workers = Workers(self._directory, launcher, self._wakeup.set)
        self.socket = proxy_directory / GATEWAY_SOCKET
        self._generations = Generations(self._directory, self.socket, self._workers, size)
        self._limits = LimitWatch(LimitFiles(self._directory / files.LIMITS))
        self._secrets = Secrets(state_dir / "provider-secrets.json", ask)
        self._fetching: asyncio.Task[None] | None = None
        self.request_log = self._directory / files.REQUEST_LOG
        self._delivery = Delivery()
        self._config: files.Config | None = None
        self._other_nodes = files.OtherNodes()
        self._written: dict[str, Wire] = {}
        self._view_changed = True
        self._wanted_at = 0.0
        self._stopped = False
        self._trouble = Trouble("gateway not managed", "gateway managed again")

    def adopt(self) -> None:
        """Find the workers of an earlier agent. The first report must already list their totals."""
        self._workers.scan()
        with suppress(OSError, ValueError):
            data = (self._directory / files.OTHER_NODES).read_bytes()
            self._other_nodes = files.OtherNodes.model_validate_json(data)
        if (config := files.read_config(self._directory)) is None:
            return
        # The gateway's config may be newer than the agent's saved state.
        if self._view.keys and config.relay_hash == key_hash(self._view.keys.relay.encode()):
            self._view.remember_keys(config.keys)
        if self._workers.running(self._generations.current):
            self._config = self._written[files.CONFIG] = config
            self._view_changed = False
            with suppress(OSError):
                self._make_folders()
                self._limits.take_keys(config.keys, int(time.time()))

    async def upgraded(self) -> None:
        """Wait for this release's workers, since the proxy may send what older ones refuse."""
        deadline = time.monotonic() + UPGRADE_WAIT_S
        while self._generations.outdated and time.monotonic() < deadline:
            await asyncio.sleep(SCAN_S / 10)

    def view_changed(self) -> None:
        self._view_changed = True
        self._wakeup.set()

    async def run(self) -> None:
        try:
            while True:
                before = self._urgent_facts()
                self._step()
                if self._urgent_facts() != before:
                    self._report_due.set()
                if self._workers.by_id:
                    await self._rotate_log()
                await self._wakeup.rest(SCAN_S if self._wanted or self._workers.by_id else None)
        finally:
            if self._fetching:
                self._fetching.cancel()
            self._workers.detach()

    async def stop(self) -> None:
        self._stopped = True
        await self._workers.stop()
        # The machine may never start again, so its last usage is reported now.
        deadline = time.monotonic() + LAST_REPORT_S
        while self._workers.by_id and time.monotonic() < deadline:
            with suppress(OSError):
                self._workers.scan()
            self._report_due.set()
            await asyncio.sleep(SCAN_S / 10)

    def report(self) -> GatewayReport | None:
        if not self._wanted and not self._workers.by_id:
            return None
        counters = {
            name: worker.counter.model_copy(update={"ended": worker.ended})
            for name, worker in self._workers.by_id.items()
            if worker.counter
        }
        pids, limit_use, error = self._urgent_facts()
        news = self._delivery.undelivered(counters)
        return GatewayReport(pids=pids, counters=news, limit_use=limit_use, error=error)

    def reported(self, report: Report, receipt: Receipt | None) -> None:
        """Take the outcome of a report. There is no receipt if it failed."""
        if receipt is None:
            self._delivery.failed()
            return
        counters = report.gateway.counters if report.gateway else {}
        self._delivery.delivered(counters, receipt.cluster, receipt.term)
        for name, counter in counters.items():
            whole = self._workers.by_id[name].counter
            # Its other rows may have gone to a former leader, which did not store them.
            if counter.ended and whole and not self._delivery.lacking(name, whole):
                with suppress(OSError):  # The counter is then reported again.
                    self._workers.forget(name)
        known, today = self._other_nodes.limit_use, int(time.time()) // DAY_S
        keys = self._config.keys if self._config else KeyRing()
        if (merged := merge_limit_use(known, receipt.limit_use, keys, today)) != known:
            self._other_nodes = files.OtherNodes(limit_use=merged)
            self._wakeup.set()

    @property
    def _wanted(self) -> bool:
        assignment = self._view.assignment
        has_proxy = assignment is None or assignment.proxy != "off" or self._view.uses_links
        return has_proxy and self._config is not None and bool(self._config.models)

    def _urgent_facts(self) -> tuple[list[int], dict[str, LimitUse], str | None]:
        """The parts of the report whose change must not wait for the next heartbeat."""
        serving = self._workers.running(self._generations.current)
        pids = [worker.process.pid for worker in serving if worker.counter]
        trouble = self._trouble.sentence or self._generations.trouble.sentence
        return pids, self._limits.by_key, trouble

    def _step(self) -> None:
        view = self._view
        if self._view_changed and view.assignment is not None and view.cursor is not None:
            groups = view.routing.groups
            secrets = self._provider_keys(groups)
            self._config = gateway_config(groups, view.assignment, self._return_socket, secrets)
            self._view_changed = False
        if self._stopped or self._config is None or not (self._wanted or self._workers.by_id):
            return
        try:
            try:
                self._write_files(self._config)
            finally:  # A full disk must not keep a killed gateway from coming back.
                self._manage_workers()
        except OSError as error:
            self._trouble.note(
                f"Cannot manage the gateway in {self._directory} ({error.strerror}), so it may "
                "miss changes to models and keys; free some space or repair the disk."
            )
        else:
            self._trouble.clear()

    def _provider_keys(self, groups: Mapping[str, TargetGroup]) -> dict[str, str]:
        """Until a new value has come, the last one stays in use, but never with another URL."""
        needed = secrets_needed(groups)
        if self._fetching:
            self._fetching.cancel()
        if self._secrets.known(needed).keys() == needed.keys():
            self._secrets.keep_only([needed])
        else:
            self._fetching = asyncio.create_task(self._fetch(needed))
        moved = secrets_of_moved(groups, self._config)
        last = {name: key for name, key in self._secrets.newest().items() if name not in moved}
        return last | self._secrets.known(needed)

    async def _fetch(self, needed: dict[str, int]) -> None:
        await self._secrets.fetch(needed)
        self.view_changed()

    def _write_files(self, config: files.Config) -> None:
        for name, document in ((files.CONFIG, config), (files.OTHER_NODES, self._other_nodes)):
            if self._written.get(name) != document:
                self._make_folders()
                if document is config:
                    keys = files.save_config(self._directory, config)
                    self._limits.take_keys(keys, int(time.time()))
                else:
                    data = document.model_dump_json().encode()
                    write_private(self._directory / name, data, durable=False)
                self._written[name] = document

    def _make_folders(self) -> None:
        self._directory.mkdir(mode=0o700, exist_ok=True)
        for part in (files.WORKERS, files.LIMITS, f"{files.LIMITS}/{CHANGED}"):
            (self._directory / part).mkdir(exist_ok=True)

    def _manage_workers(self) -> None:
        self._workers.scan()
        if self._wanted:
            self._wanted_at = time.monotonic()
            self._generations.keep_serving()
        elif time.monotonic() > self._wanted_at + RETIRE_AFTER_S:
            self._generations.retire()
        self._limits.refresh(int(time.time()))

    async def _rotate_log(self) -> None:
        limit = self._view.settings.log_file_size
        with suppress(OSError):  # On a full disk the copy is lost, and the space is freed.
            await asyncio.to_thread(rotate, self._directory / files.LOG, limit)
