"""A replica that tells what its unit lets it do, and leaves a file in /models when it is stopped.

It is non-dumpable, as a program that guards its secrets is. A POST waits until /tmp/go exists.
"""

import ctypes
import errno
import grp
import json
import os
import signal
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

PR_SET_DUMPABLE = 4
# CUDA, NCCL, PyTorch and the loaders of models use these, beyond what any program does.
CALLS = """
    pidfd_open pidfd_getfd process_vm_readv memfd_create shmget mlock mincore madvise mbind
    get_mempolicy set_mempolicy move_pages sched_setaffinity io_setup pkey_free
    membarrier migrate_pages process_vm_writev
""".split()  # noqa: SIM905

libc = ctypes.CDLL(None, use_errno=True)
seccomp = ctypes.CDLL("libseccomp.so.2")


def is_filtered(name):
    """The arguments are invalid, so the kernel's own answer is some other error than EPERM."""
    number = seccomp.seccomp_syscall_resolve_name(name.encode())
    assert number >= 0, name
    return libc.syscall(number, *[ctypes.c_long(-1)] * 6) < 0 and ctypes.get_errno() == errno.EPERM


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        places = ["/etc", "/opt", "/tmp", "/dev/shm", "/models", "/var/lib/towpath"]
        self.answer(
            pid=os.getpid(),
            env=dict(os.environ),
            groups=[grp.getgrgid(each).gr_name for each in os.getgroups()],
            filtered=[name for name in [*CALLS, "ptrace"] if is_filtered(name)],
            writable=[p for p in [*places, os.environ["XDG_CACHE_HOME"]] if os.access(p, os.W_OK)],
        )

    def do_POST(self):
        Path("/tmp/waiting").touch()
        while not Path("/tmp/go").exists():
            time.sleep(0.05)
        self.answer()

    def answer(self, **members):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(members).encode())


def stop(*_):
    if Path("/models").exists():
        time.sleep(0.5)
        Path("/models/stopped").touch()
    sys.exit()


libc.prctl(PR_SET_DUMPABLE, 0, 0, 0, 0)
signal.signal(signal.SIGTERM, stop)
ThreadingHTTPServer((os.environ["HOST"], int(os.environ["PORT"])), Handler).serve_forever()
