"""The proxy's certificates. HAProxy reads only checked copies, so a bad file never stops it."""

import hashlib
import os
import re
import ssl
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

from towpath.haproxy.admin import Admin
from towpath.haproxy.directory import Directory
from towpath.system.tls import load_certificate
from towpath.wire.proxy import ProxyError

MAX_BYTES = 2**18
_COMMAND_BYTES = 15_000
_BLOCK = re.compile(r"-----BEGIN ([A-Z0-9 ]+)-----[A-Za-z0-9+/=\s]+-----END \1-----")


class Certificate:
    def __init__(self, source: Path, directory: Directory) -> None:
        self.name = f"cert-{hashlib.sha256(os.fsencode(source)).hexdigest()[:12]}.pem"
        self.fault: str | None = None
        self._source, self._copy = source, directory.path / self.name
        self._directory = directory
        self._seen: bytes | None = None

    @property
    def ends(self) -> dict[str, float]:
        """By each host name in the copy that HAProxy has: when it ends."""
        try:
            return _ends(self._copy.read_bytes())
        except (OSError, ValueError):
            return {}

    def prepare(self) -> None:
        """Copy the file for a worker that is about to start. If it is bad, keep the last copy."""
        self._seen = None
        if pem := self._changed():
            self._directory.write(self.name, pem.encode())
        if self.fault and not self._copy.exists():
            raise ProxyError(self.fault)

    async def renew(self, admin: Admin) -> bool:
        """Give the worker the file if it has changed. True if only a reload can do that."""
        if not (pem := self._changed()):
            return False
        if len(pem) > _COMMAND_BYTES:
            return True
        seen, self._seen = self._seen, None
        reply = await admin.upload(f"set ssl cert {self.name}", pem)
        if reply.startswith("Transaction"):
            (reply,) = await admin.ask([f"commit ssl cert {self.name}"])
        if "Success!" in reply:
            self._directory.write(self.name, pem.encode())
        else:
            await admin.ask([f"abort ssl cert {self.name}"])
            self._refuse(" ".join(reply.split())[:200])
        self._seen = seen
        return False

    def _changed(self) -> str | None:
        """The file as HAProxy should get it, if it is good and differs from the copy."""
        try:
            with self._source.open("rb") as file:
                data = file.read(MAX_BYTES + 1)
        except OSError as error:
            self._seen = None
            self._refuse(str(error.strerror))
            return None
        if data == self._seen:
            return None
        self.fault = None
        # A blank line would end an admin command's payload, and the rest would run as commands.
        blocks = "\n".join(block[0] for block in _BLOCK.finditer(data.decode("ascii", "replace")))
        pem = "".join(f"{line.strip()}\n" for line in blocks.splitlines() if line.strip())
        if len(data) > MAX_BYTES:
            self._refuse(f"it is larger than {MAX_BYTES // 1024} KiB")
        else:
            self._check(pem)
        self._seen = data
        same = self._copy.exists() and self._copy.read_text() == pem
        return None if self.fault or same else pem

    def _check(self, pem: str) -> None:
        try:
            load_certificate(ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), pem)
        except ssl.SSLError as error:
            self._refuse((error.reason or "no usable PEM").lower().replace("_", " "))

    def _refuse(self, cause: str) -> None:
        self.fault = (
            f"Cannot use the certificate {self._source} ({cause}); "
            "give a PEM file that contains a chain and its unencrypted key."
        )


@lru_cache(maxsize=64)
def _ends(pem: bytes) -> dict[str, float]:
    from cryptography import x509  # Most agents have no certificate to read, and save its memory.

    leaf = x509.load_pem_x509_certificate(pem)
    lists = (e.value for e in leaf.extensions if isinstance(e.value, x509.SubjectAlternativeName))
    names = (name.lower() for each in lists for name in each.get_values_for_type(x509.DNSName))
    return dict.fromkeys(names, leaf.not_valid_after_utc.timestamp())


def certificates(sources: Sequence[Path], directory: Directory) -> list[Certificate]:
    return [Certificate(source, directory) for source in dict.fromkeys(sources)]
