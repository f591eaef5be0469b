"""What HAProxy needs of this machine: a fit program, and free ports."""

import os
import re
import shutil
import subprocess
from collections.abc import Mapping
from pathlib import Path

from towpath.config.units import join_address
from towpath.model.proxy import ProxyError
from towpath.system.network import try_bind

OLDEST = (2, 6)

_PORT_FLAGS = {"grpcs": "grpc-tls"}
_REMEDY = "install HAProxy 2.6 or later (apt install haproxy), or name it with --haproxy-binary"


def find_program(binary: str) -> str:
    """The full path of an HAProxy that can do the job."""
    # Distributions put it in sbin, which is not on an ordinary user's path.
    search = os.pathsep.join([*os.get_exec_path(), "/usr/local/sbin", "/usr/sbin"])
    if not (path := shutil.which(binary, path=search)):
        raise ProxyError(f"Cannot find the program {binary}; {_REMEDY}.")
    try:
        output = subprocess.run(
            [path, "-vv"], capture_output=True, text=True, errors="replace", timeout=10
        ).stdout
    except (OSError, subprocess.TimeoutExpired) as error:
        raise ProxyError(f"Cannot run {path} ({error}); {_REMEDY}.") from error
    version = re.match(r"HA-?Proxy version (\d+)\.(\d+)", output)
    if not version:
        raise ProxyError(f"{path} is not HAProxy; {_REMEDY}.")
    if (int(version[1]), int(version[2])) < OLDEST:
        raise ProxyError(f"{path} is HAProxy {version[1]}.{version[2]}, too old; {_REMEDY}.")
    for feature in ("LUA", "OPENSSL"):
        if not re.search(rf"\+{feature}\b", output):
            raise ProxyError(f"{path} was built without USE_{feature}; {_REMEDY}.")
    return str(Path(path).absolute())


def check_ports(listeners: Mapping[str, tuple[str, int]]) -> None:
    for name, (ip, port) in listeners.items():
        try:
            try_bind(ip, port)
        except OSError as error:
            raise ProxyError(
                f"Cannot listen on {join_address(ip, port)} ({error.strerror}); "
                f"free that port, or choose another with --{_PORT_FLAGS.get(name, name)}-port."
            ) from error
