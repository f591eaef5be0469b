"""The leader's task that orders and renews the certificates of users' hosts, one at a time."""

import asyncio
import importlib
import time
from contextlib import suppress
from functools import partial
from typing import Any

from towpath.config.settings import ControllerSettings
from towpath.controller.loop.leader import Leader
from towpath.controller.serving import certificates
from towpath.controller.state.cluster_state import ClusterState
from towpath.controller.state.effects import AddEvent, Drop, Effects
from towpath.controller.state.records import CertificateRecord
from towpath.controller.state.refusals import TryAgain
from towpath.system.tasks import in_daemon_thread

LOOK_EVERY_S = 1.0
CONFIRM_S = 30.0
"""The longest wait for every proxy to be ready for the CA's check, which may reach any of them."""
_MAX_ERROR = 400


async def keep_certificates(leader: Leader, settings: ControllerSettings) -> None:
    due = partial(certificates.hosts_to_order, directory=settings.acme_directory)
    while True:
        with suppress(TryAgain):  # The store is refusing writes, or the term has ended.
            while hosts := await leader.read(due):
                await _order(leader, settings, hosts[0])
            if await leader.read(lambda state: list(_drop_unused(state))):
                await leader.command(_drop_unused)
        await asyncio.sleep(LOOK_EVERY_S)


async def _order(leader: Leader, settings: ControllerSettings, host: str) -> None:
    await asyncio.to_thread(importlib.import_module, "towpath.controller.security.acme")
    from towpath.controller.security import acme

    account = leader.state.cluster.acme or acme.new_account()

    def store_account(state: ClusterState) -> Effects:
        yield state.cluster.but(acme=account)

    def all_answer(state: ClusterState) -> bool:
        return all(host in report.challenges for report in certificates.proxies(state).values())

    await leader.command(store_account)
    deadline = time.monotonic() + CONFIRM_S
    while not await leader.read(all_answer) and time.monotonic() < deadline:
        await asyncio.sleep(LOOK_EVERY_S / 10)
    # The try is stored first, so that no crash or change of leader can exceed the CA's limits.
    await leader.command(partial(_count_try, host=host, directory=settings.acme_directory))
    try:
        issued = await in_daemon_thread(partial(acme.order, settings, account, host))
    except Exception as failure:
        error = " ".join(str(failure).split())[:_MAX_ERROR] or type(failure).__name__
        event = AddEvent("order failed", f"{host} has no new certificate: {error}")
        await leader.command(partial(_update, host=host, event=event, error=error))
    else:
        event = AddEvent("get certificate", f"the CA has issued one for {host}")
        fields: dict[str, Any] = issued._asdict() | {"tries": 0, "error": None}
        await leader.command(partial(_update, host=host, event=event, **fields))


def _count_try(state: ClusterState, host: str, directory: str) -> Effects:
    record = state.certificates.get(host) or CertificateRecord(host=host)
    tries = record.tries if record.directory == directory else 0
    yield record.but(directory=directory, tries=tries + 1, tried_at=state.wall, hurried=False)


def _update(state: ClusterState, host: str, event: AddEvent, **fields: object) -> Effects:
    yield from (state.certificates[host].but(**fields), event)


def _drop_unused(state: ClusterState) -> Effects:
    """A certificate is kept until it ends, in case its host returns: CAs limit repeated orders.

    Failures are kept for an hour, which is as long as a CA counts them.
    """
    for host, record in state.certificates.items():
        if host not in state.https_hosts and state.wall > max(
            record.ends_at, record.tried_at + 3600
        ):
            yield Drop(record)
