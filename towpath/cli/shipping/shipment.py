"""An app file, read together with the directories that it names."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from towpath.cli.shipping.directory import Source, git, read_source
from towpath.config.app import AppFile
from towpath.config.app_file import read_app_file
from towpath.config.errors import ConfigError
from towpath.config.reading.document import Document
from towpath.wire import sources
from towpath.wire.sources import BadSource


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
