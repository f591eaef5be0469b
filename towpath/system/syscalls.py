"""Linux system calls that `os` and `signal` lack in some builds of Python.

Builds made for old C libraries, such as conda's, leave these out even where the kernel has them.
"""

import ctypes
import os

_libc = ctypes.CDLL(None, use_errno=True)

# The C library has wrapped these two only since glibc 2.36. x86, Arm, Power and RISC-V all give
# them the same numbers.
_PIDFD_SEND_SIGNAL = 424
_PIDFD_OPEN = 434
_MFD_CLOEXEC = 1


def pidfd_open(pid: int) -> int:
    return _checked(_libc.syscall(_PIDFD_OPEN, pid, 0))


def pidfd_send_signal(pidfd: int, number: int) -> None:
    _checked(_libc.syscall(_PIDFD_SEND_SIGNAL, pidfd, number, None, 0))


def memfd_create(name: str) -> int:
    return _checked(_libc.memfd_create(os.fsencode(name), _MFD_CLOEXEC))


def syncfs(directory: os.PathLike[str]) -> None:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        _checked(_libc.syncfs(descriptor))
    finally:
        os.close(descriptor)


def _checked(result: int) -> int:
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    return result
