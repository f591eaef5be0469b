"""One controller process: it waits to lead, recovers, leads, and waits again."""

import asyncio
import secrets
import time
from contextlib import suppress
from dataclasses import dataclass

import aiohttp
import structlog

from towpath.config.settings import ControllerSettings
from towpath.controller import backup, tokens
from towpath.controller.deployments.history import kept_sources
from towpath.controller.garbage import Collector
from towpath.controller.loop.checks import Checks
from towpath.controller.loop.editor import Editor
from towpath.controller.loop.key_delivery import KeyDelivery
from towpath.controller.loop.leader import RETRY_S, Leader
from towpath.controller.loop.metrics import Metrics
from towpath.controller.loop.resolver import follow_addresses
from towpath.controller.loop.sampled import SampledFeeds
from towpath.controller.nodes.shutdown import resume
from towpath.controller.security.authority import new_authority
from towpath.controller.security.identity import Identity, Shared
from towpath.controller.security.orders import keep_certificates
from towpath.controller.state.cluster_state import ClusterState
from towpath.controller.state.effects import AddEvent
from towpath.controller.state.formats import FORMAT, UnreadableRecords, parse_records
from towpath.controller.state.records import ClusterRecord
from towpath.controller.state.refusals import Refusal
from towpath.controller.store import LeadershipLost, Store, StoredTexts, StoreError, WriteRefused
from towpath.controller.store.sources import SPARED_S, Sources
from towpath.system.errors import DaemonError
from towpath.system.logs import configure_logging
from towpath.wire.assignment import ClusterKeys, Logging
from towpath.wire.gateway import DAY_S

log = structlog.get_logger(__name__)

BACKUP_BEFORE_UPGRADE = "before-upgrade.backup"


@dataclass(frozen=True)
class Leadership:
    leader: Leader
    sampled: SampledFeeds
    keys: KeyDelivery
    sources: Sources


class Controller:
    def __init__(
        self,
        settings: ControllerSettings,
        store: Store,
        session: aiohttp.ClientSession,
        identity: Identity,
        token: str,
        url: str,
    ) -> None:
        self.settings, self.store, self.session = settings, store, session
        self.token, self.url, self._identity = token, url, identity
        self._shared_text: str | None = None
        self._must_share = asyncio.Event()
        self.metrics, self.collector = Metrics(), Collector()
        self.leadership: Leadership | None = None
        self.trouble: str | None = None
        self.settled = asyncio.Event()
        """Set while this controller leads, or has failed to store the start of its term."""
        self._logging = Logging()
        self._started_at = time.time()

    @property
    def identity(self) -> Identity:
        """While another controller leads, this follows what that one has shared."""
        text = self.store.shared if self.store.leader else None
        if text and text != self._shared_text:
            self._identity.shared, self._shared_text = Shared.model_validate_json(text), text
        return self._identity

    @property
    def requires_tls(self) -> bool:
        follows_last_release = self.store.leader is not None and self.store.shared is None
        return self.identity.requires_tls and not follows_last_release

    async def run(self) -> None:
        try:
            while True:
                try:
                    await self._lead(await self._recover(await self.store.lead()))
                except* (LeadershipLost, Refusal) as ended:
                    log.warning("stopped leading", cause=str(ended.exceptions[0]))
        except UnreadableRecords as error:
            raise DaemonError(f"The stored state cannot be used: {error}.") from error
        except StoreError as error:
            raise DaemonError(str(error)) from error

    async def led_after(self, ended: Leadership) -> None:
        """Wait until this or another controller leads in a later term."""
        while self.leadership in (None, ended) and not self.store.leader:
            await asyncio.sleep(0.01)

    async def _recover(self, texts: StoredTexts) -> Editor:
        """Load the stored state. Until then nothing is served, or agents would see no apps."""
        self.collector.collect_frozen()  # The last term's state is one large cycle.
        settings = self.settings.cluster_settings
        state = await asyncio.to_thread(
            lambda: ClusterState(parse_records(texts), settings, time.monotonic(), time.time())
        )
        editor = Editor(state)
        if texts:
            cluster = state.cluster
        else:
            keys = ClusterKeys(peer=secrets.token_hex(24), client=secrets.token_hex(24))
            cluster = ClusterRecord(format=FORMAT, id=secrets.token_hex(6), term=0, keys=keys)
        term = max(cluster.term + 1, int(state.wall * 1000))
        event = AddEvent("lead", f"the controller at {self.url} leads now")
        authority = cluster.authority or new_authority(cluster.id, state.wall)
        editor.apply([cluster.but(format=FORMAT, term=term, authority=authority), event])
        if (own := tokens.find(state, self.token)) is None or own.role != "admin":
            editor.apply(tokens.add(state, self.token, "admin", "admin"))
        if cluster.shutdown == "done" and cluster.shut_down_at < self._started_at:
            editor.apply(resume(state))
        writes = editor.writes()
        while True:
            try:
                if cluster.format < FORMAT:
                    assert self.settings.state_dir
                    path = self.settings.state_dir / BACKUP_BEFORE_UPGRADE
                    writes |= await asyncio.to_thread(backup.migrate, state, texts, path)
                    log.info("migrating the store", format=FORMAT, backup=str(path))
                await self.store.commit(writes)
            except WriteRefused as error:
                if self.trouble is None:
                    log.error("nothing can be stored", cause=str(error))
                self.trouble = str(error)
                self.settled.set()
                await asyncio.sleep(RETRY_S)
            else:
                self.trouble = None
                return editor

    async def _lead(self, editor: Editor) -> None:
        self.metrics.begin_leadership()
        leader, state = Leader(self.store, editor, self.metrics), editor.state
        await leader.begin()
        leadership = Leadership(
            leader,
            SampledFeeds(leader),
            KeyDelivery(leader, self.session),
            Sources(self.store.blobs),
        )
        log.info("leading", cluster=state.cluster.id, apps=len(state.apps), nodes=len(state.nodes))
        try:
            async with asyncio.TaskGroup() as tasks:
                leader.on_node = Checks(leader, self.session, tasks).check_soon
                leader.on_cluster = self._follow_cluster
                self._follow_cluster(state.cluster)
                tasks.create_task(self._share_with_followers())
                tasks.create_task(keep_certificates(leader, self.settings))
                for name in state.nodes:
                    leader.on_node(name)
                tasks.create_task(leadership.sampled.run())
                tasks.create_task(leadership.keys.run())
                tasks.create_task(follow_addresses(leader))
                tasks.create_task(self._until_deposed())
                tasks.create_task(self._collect_daily(leader))
                tasks.create_task(self._remove_unused_sources(leadership))
                self.leadership = leadership
                self.settled.set()
                await leader.run()
                raise LeadershipLost("Its records were replaced.")
        finally:
            self.leadership = None
            self.settled.clear()
            leader.end()

    async def _until_deposed(self) -> None:
        await self.store.deposed()
        raise LeadershipLost(self.store.trouble or "Its lease has ended.")

    async def _collect_daily(self, leader: Leader) -> None:
        while True:
            await asyncio.sleep(DAY_S)
            leader.observe(leader.intake.forget_departed)
            with suppress(Refusal):  # The term has ended.
                await leader.read_all(ClusterState.prune_cache)
            self.collector.collect_frozen()

    async def _remove_unused_sources(self, leadership: Leadership) -> None:
        while True:
            await asyncio.sleep(SPARED_S / 6)
            try:
                await leadership.sources.keep_only(await leadership.leader.read_all(kept_sources))
            except Refusal as refusal:
                log.warning("unused sources not removed", cause=str(refusal))

    async def _share_with_followers(self) -> None:
        while shared := self._identity.shared:
            self._must_share.clear()
            await self.store.share(shared.model_dump_json())
            await self._must_share.wait()

    def _follow_cluster(self, cluster: ClusterRecord) -> None:
        if (shared := Shared.of(cluster)) != self._identity.shared:
            self._identity.shared, self._shared_text = shared, None
            self._must_share.set()
        if cluster.logging != self._logging:
            self._logging = wanted = cluster.logging
            settings = self.settings
            configure_logging(
                wanted.level or settings.log_level, wanted.format or settings.log_format
            )
