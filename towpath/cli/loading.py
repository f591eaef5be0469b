"""Speeds up imports, which are most of a command's start-up time."""

import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_AUTHORITIES = "SSL_CERT_FILE"


@contextmanager
def loading() -> Iterator[None]:
    """Objects made by an import are never freed, so the garbage collector is told to skip them.

    Importing aiohttp would also read the system's CA certificates, which costs 0.1 s and 2 MiB.
    Most clusters need none; `ControllerConnector` reads them for those that do.
    Importing structlog would load rich wherever that is installed, which costs 3.6 MiB. No log of
    ours uses it.
    """
    authorities = os.environ.get(_AUTHORITIES)
    os.environ[_AUTHORITIES] = os.devnull
    hides_rich = "rich" not in sys.modules
    if hides_rich:
        sys.modules["rich"] = None  # type: ignore[assignment]  # None makes its import fail.
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
        if hides_rich:
            del sys.modules["rich"]
        del os.environ[_AUTHORITIES]
        if authorities is not None:
            os.environ[_AUTHORITIES] = authorities
