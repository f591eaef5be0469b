"""Sends an app file, after whatever the cluster lacks of its sources."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import click

from towpath.cli.shipping.directory import Source, git, read_source
from towpath.client.api import Api
from towpath.client.errors import ApiError
from towpath.config.app import AppFile
from towpath.config.app_file import read_app_file
from towpath.config.errors import ConfigError
from towpath.config.reading.document import Document
from towpath.config.units import format_size
from towpath.wire import sources
from towpath.wire.sources import BadSource, Digests, SourceLimits
from towpath.wire.status import Changes

_UPLOAD_TIMEOUT_S = 300


@dataclass(frozen=True)
class Shipment:
    path: Path
    file: AppFile
    document: Document

    @classmethod
    def read(cls, path: Path) -> "Shipment":
        return cls(path.absolute(), *read_app_file(path))

    @property
    def directories(self) -> dict[str, Path]:
        """By app. A digest in place of a directory names a source that the cluster has."""
        named = {name: app.source for name, app in self.file.apps.items() if app.source}
        return {
            name: self.path.parent / Path(source).expanduser()
            for name, source in named.items()
            if not sources.is_source(source)
        }

    def sources(self, max_size: int) -> dict[str, Source]:
        """By app."""
        by_directory: dict[Path, Source] = {}
        for name, directory in self.directories.items():
            if directory not in by_directory:
                with self.blaming(name):
                    by_directory[directory] = read_source(directory, self.path, max_size)
        return {name: by_directory[directory] for name, directory in self.directories.items()}

    @contextmanager
    def blaming(self, app: str) -> Iterator[None]:
        try:
            yield
        except BadSource as error:
            raise self.document.locate(ConfigError(str(error), ("apps", app, "source"))) from None

    def commit(self) -> str | None:
        if not (head := git(self.path.parent, "rev-parse", "HEAD")):
            return None
        is_dirty = git(self.path.parent, "status", "--porcelain", "--untracked-files=no")
        return head.strip() + ("-dirty" if is_dirty else "")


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
