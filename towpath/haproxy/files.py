"""HAProxy's directory: what a worker starts from, and its logs."""

import asyncio
import os
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from towpath.haproxy.admin import Admin
from towpath.haproxy.certificates import certificates
from towpath.haproxy.directory import Directory
from towpath.haproxy.processes.process import ACCESS_LOG, OWN_LOG
from towpath.haproxy.render import CONFIG, ISSUED_PREFIX, BaseConfig
from towpath.system.logfile import exceeds, rotate
from towpath.wire.proxy import ProxyError, ProxyOptions, ProxySetup

CANDIDATE = "candidate.cfg"


class Files:
    def __init__(self, setup: ProxySetup) -> None:
        self.directory = setup.directory.resolve()
        self._setup = setup
        self._writer = Directory(self.directory)
        self._certificates = certificates(setup.agent.tls_cert, self._writer)
        self._base_config: tuple[ProxyOptions, dict[str, float], BaseConfig] | None = None
        self.own_ends: dict[str, float] = {}
        self._read_ends()

    @property
    def faults(self) -> list[str]:
        faults = [each.fault for each in self._certificates if each.fault]
        if self._writer.overflowing:
            faults.append(
                f"The disk is full, so some files of {self.directory} are kept in memory; "
                "free some space there."
            )
        return faults

    def base_config(self, options: ProxyOptions) -> BaseConfig:
        last = self._base_config
        if not last or last[0] != options or last[1] != self.own_ends:
            threads = self._setup.agent.threads or min(len(os.sched_getaffinity(0)), 8)
            names = [certificate.name for certificate in self._certificates]
            config = BaseConfig.of(self._setup, options, names, self.own_ends, threads)
            last = self._base_config = options, self.own_ends, config
        return last[2]

    def remove_unused_certificates(self, config: BaseConfig) -> None:
        with self.writing():
            for path in self.directory.glob(f"{ISSUED_PREFIX}*.pem"):
                if path.name not in config.files:
                    path.unlink()

    def _read_ends(self) -> None:
        """Of two certificates for one name, HAProxy serves the first."""
        self.own_ends = {
            n: end for each in self._certificates[::-1] for n, end in each.ends.items()
        }

    def write(self, contents: Mapping[str, str]) -> None:
        with self.writing():
            for name, text in contents.items():
                self._writer.write(name, text.encode())

    def move_to_disk(self) -> None:
        with self.writing():
            self._writer.move_to_disk()

    def close(self) -> None:
        self._writer.close()

    async def write_checked(
        self, contents: Mapping[str, str], check: Callable[[str], Awaitable[None]]
    ) -> None:
        """Write the files, but replace the config only if `check` accepts the new one's file."""
        self.write({CANDIDATE if name == CONFIG else name: text for name, text in contents.items()})
        await check(CANDIDATE)
        with self.writing():
            self._writer.rename(CANDIDATE, CONFIG)

    def prepare_certificates(self) -> None:
        for certificate in self._certificates:
            with self.writing():
                certificate.prepare()
        self._read_ends()

    async def renew_certificates(self, admin: Admin) -> bool:
        """Give the worker the certificates that have changed. True if one needs a reload."""
        with self.writing():
            needs_reload = any([await each.renew(admin) for each in self._certificates])
        self._read_ends()
        return needs_reload

    async def rotate_logs(self, limit: int) -> bool:
        """Whether the access log was rotated, in which case HAProxy must be told to rewind it."""
        with self.writing():
            await _rotate(self.directory / OWN_LOG, limit)
            return await _rotate(self.directory / ACCESS_LOG, limit)

    @contextmanager
    def writing(self) -> Iterator[None]:
        try:
            self.directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            yield
        except OSError as error:
            raise ProxyError(
                f"Cannot use HAProxy's directory {self.directory} ({error.strerror}); "
                "free space there, or fix its permissions."
            ) from error


async def _rotate(path: Path, limit: int) -> bool:
    """A turn in a thread costs more than the check, which comes every second."""
    return exceeds(path, limit) and await asyncio.to_thread(rotate, path, limit)
