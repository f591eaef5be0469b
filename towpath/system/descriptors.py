"""The limit on open files, and what a daemon does when it has reached it."""

import asyncio
import errno
import functools
import resource
from collections.abc import Awaitable, Callable, Coroutine
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

MAX_FILE_LIMIT = 2**20
"""The limit is raised no further. Children inherit it, and some programs start by closing every
possible descriptor, one by one."""
RETRY_S = 0.1


def file_limit() -> int:
    """How many files this process may have open now."""
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def raise_file_limit() -> None:
    """Raise the soft limit, which is usually 1,024, as far as the hard limit allows."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, MAX_FILE_LIMIT)), hard))


def lacks_descriptors(error: BaseException) -> bool:
    """Whether the error only says that this process, or this machine, has too many open files."""
    return isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE)


def waits_for_descriptors(
    function: Callable[P, Awaitable[T]],
) -> Callable[P, Coroutine[None, None, T]]:
    """Have a function called again for as long as it fails for lack of descriptors.

    A probe that could not open its socket has learned nothing. Counting it as failed would have
    a healthy process killed for the fault of the daemon that checks it.
    """

    @functools.wraps(function)
    async def patiently(*arguments: P.args, **options: P.kwargs) -> T:
        while True:
            try:
                return await function(*arguments, **options)
            except OSError as error:
                if not lacks_descriptors(error):
                    raise
            await asyncio.sleep(RETRY_S)

    return patiently
