"""Imports are most of a command's start-up time."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager

_AUTHORITIES = "SSL_CERT_FILE"


@contextmanager
def loading() -> Iterator[None]:
    """What an import makes lives for good, so the collector need not search it, now or later.

    Importing aiohttp would also read the system's authorities, for 0.1 s and 2 MiB, though most
    clusters have no use for them. `towpath.system.http.client_tls` reads them where they have.
    """
    authorities = os.environ.get(_AUTHORITIES)
    os.environ[_AUTHORITIES] = os.devnull
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
        del os.environ[_AUTHORITIES]
        if authorities is not None:
            os.environ[_AUTHORITIES] = authorities
