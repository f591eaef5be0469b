"""HAProxy's directory: what a worker starts from, and its logs."""

import os
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager

from towpath.config.settings import ClusterSettings
from towpath.haproxy.admin import Admin
from towpath.haproxy.certificates import certificates
from towpath.haproxy.directory import Directory
from towpath.haproxy.processes.process import ACCESS_LOG, OWN_LOG
from towpath.haproxy.render import CONFIG, BaseConfig
from towpath.system.logfile import rotate
from towpath.wire.proxy import ProxyError, ProxySetup

CANDIDATE = "candidate.cfg"


class Files:
    def __init__(self, setup: ProxySetup) -> None:
        self.directory = setup.directory.resolve()
        self._setup = setup
        self._writer = Directory(self.directory)
        self._certificates = certificates(setup.agent.tls_cert, self._writer)
        self._base_config: tuple[ClusterSettings, BaseConfig] | None = None

    @property
    def faults(self) -> list[str]:
        faults = [each.fault for each in self._certificates if each.fault]
        if self._writer.overflowing:
            faults.append(
                f"The disk is full, so some files of {self.directory} are kept in memory; "
                "free some space there."
            )
        return faults

    def base_config(self, settings: ClusterSettings) -> BaseConfig:
        if not self._base_config or (
            self._base_config[0] is not settings and self._base_config[0] != settings
        ):
            threads = self._setup.agent.threads or min(len(os.sched_getaffinity(0)), 8)
            names = [certificate.name for certificate in self._certificates]
            self._base_config = settings, BaseConfig.of(self._setup, settings, names, threads)
        return self._base_config[1]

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

    async def renew_certificates(self, admin: Admin) -> bool:
        """Give the worker the certificates that have changed. True if one needs a reload."""
        with self.writing():
            return any([await certificate.renew(admin) for certificate in self._certificates])

    def rotate_logs(self, limit: int) -> bool:
        """Whether the access log was rotated, in which case HAProxy must be told to rewind it."""
        with self.writing():
            rotate(self.directory / OWN_LOG, limit)
            return rotate(self.directory / ACCESS_LOG, limit)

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
