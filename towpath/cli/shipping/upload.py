"""Sends an app file, after whatever the cluster lacks of its sources."""

import sys

import click

from towpath.cli.shipping.directory import Source
from towpath.cli.shipping.shipment import Shipment
from towpath.client.api import Api
from towpath.client.errors import ApiError
from towpath.config.errors import ConfigError
from towpath.config.units import format_size
from towpath.wire import sources
from towpath.wire.sources import Digests, SourceLimits
from towpath.wire.status import Changes

_UPLOAD_TIMEOUT_S = 300


async def send(
    api: Api, shipment: Shipment, *, dry_run: bool = False, **query: bool | str | None
) -> Changes:
    apps = dict(shipment.file.apps)
    if shipment.directories:
        found = shipment.sources((await api.get(SourceLimits, "/v1/sources")).max_size)
        for name, source in {s.name: (name, s) for name, s in found.items()}.values():
            with shipment.blaming(name):
                await _upload(api, source, only_listing=dry_run)
        apps |= {n: apps[n].model_copy(update={"source": s.name}) for n, s in found.items()}
    file = shipment.file.model_copy(update={"apps": apps})
    try:
        return await api.apply(file, dry_run=dry_run, commit=shipment.commit(), **query)
    except ApiError as error:
        if not (error.field or "").startswith("apps."):
            raise
        # The field is `apps.NAME.FIELD`. NAME may contain dots, so take the longest that matches.
        rest = f"{error.field}.".removeprefix("apps.")
        name = max((n for n in apps if rest.startswith(f"{n}.")), key=len, default="")
        place = shipment.document.place(("apps", name, *rest.removeprefix(f"{name}.").split(".")))
        raise ConfigError(str(error), source=place) from None


async def _upload(api: Api, source: Source, *, only_listing: bool) -> None:
    """The root tells the cluster which pages it lacks, and those which other blobs."""
    while True:
        missing = (await api.get(Digests, f"/v1/sources/{source.name}")).digests
        of_listing = [digest for digest in missing if digest in source.listing]
        if not (wanted := of_listing if of_listing or only_listing else missing):
            return
        sizes = {digest: source.size_of(digest) for digest in wanted}
        total = sum(sizes.values())
        label = f"Sending {format_size(total)} of {source.directory}"
        bar = click.progressbar(length=total, label=label, file=sys.stderr, hidden=bool(of_listing))
        with bar:
            for batch in sources.batches(sizes, sources.BATCH_BYTES, sources.MAX_FILES):
                data = sources.pack(map(source.blob, batch))
                await api.read("POST", "/v1/blobs", data, timeout_s=_UPLOAD_TIMEOUT_S)
                bar.update(sum(sizes[digest] for digest in batch))
