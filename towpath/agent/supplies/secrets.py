"""The secrets that this node's assignment names, kept for a start with no controller."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Literal

import structlog

from towpath.agent.supplies.downloads import Ask, patiently
from towpath.system.files import write_private
from towpath.wire.deployments import SecretValues, secret_key

log = structlog.get_logger(__name__)


class SavedSecrets(SecretValues):
    format: Literal[1]


class Secrets:
    def __init__(self, path: Path, ask: Ask) -> None:
        self._path, self._ask = path, ask
        self._values: dict[str, str] = {}
        with suppress(OSError, ValueError):  # The controller has them too.
            self._values = SavedSecrets.model_validate_json(path.read_bytes()).values

    def known(self, versions: Mapping[str, int]) -> dict[str, str]:
        keys = {name: secret_key(name, version) for name, version in versions.items()}
        return {name: self._values[key] for name, key in keys.items() if key in self._values}

    def newest(self) -> dict[str, str]:
        by_version = sorted(self._values, key=lambda key: int(key.rpartition("@")[2]))
        return {key.rpartition("@")[0]: self._values[key] for key in by_version}

    async def fetch(self, versions: Mapping[str, int]) -> None:
        """Return once all of these are known."""
        async for _ in patiently(until=lambda: self.known(versions).keys() == versions.keys()):
            if reply := await self._ask("secrets", None):
                self._save(self._values | SecretValues.model_validate_json(reply).values)

    def keep_only(self, wanted: Iterable[Mapping[str, int]]) -> None:
        keys = {secret_key(*each) for versions in wanted for each in versions.items()}
        self._save({key: value for key, value in self._values.items() if key in keys})

    def _save(self, values: dict[str, str]) -> None:
        if values != self._values:
            self._values, saved = values, SavedSecrets(format=1, values=values)
            try:
                write_private(self._path, saved.model_dump_json().encode())
            except OSError as error:
                log.warning("secrets not saved", reason=error.strerror)
