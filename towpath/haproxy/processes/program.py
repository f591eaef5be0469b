"""Checks that this machine has a suitable HAProxy program, and that its ports are free."""

import os
import re
import shutil
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from towpath.config.units import join_address
from towpath.system.network import try_bind
from towpath.wire.proxy import ProxyError

OLDEST = (2, 6)

_PORT_FLAGS = {"grpcs": "grpc-tls"}


class Unfit(ProxyError):
    remedy = "install HAProxy 2.6 or later (apt install haproxy), or name it with --haproxy-binary"

    def __init__(self, cause: str) -> None:
        super().__init__(f"{cause}; {self.remedy}.")
        self.cause = cause


class Program(NamedTuple):
    path: str
    version: str


def find_program(binary: str) -> Program:
    """Raises `Unfit` if the program is missing, too old, or built without Lua or OpenSSL."""
    # Distributions put it in sbin, which is not on an ordinary user's path.
    search = os.pathsep.join([*os.get_exec_path(), "/usr/local/sbin", "/usr/sbin"])
    if not (path := shutil.which(binary, path=search)):
        raise Unfit(f"Cannot find the program {binary}")
    try:
        output = subprocess.run(
            [path, "-vv"], capture_output=True, text=True, errors="replace", timeout=10
        ).stdout
    except (OSError, subprocess.TimeoutExpired) as error:
        raise Unfit(f"Cannot run {path} ({error})") from error
    version = re.match(r"HA-?Proxy version ((\d+)\.(\d+)[\w.]*)", output)
    if not version:
        raise Unfit(f"{path} is not HAProxy")
    if (int(version[2]), int(version[3])) < OLDEST:
        raise Unfit(f"{path} is HAProxy {version[1]}, too old")
    for feature in ("LUA", "OPENSSL"):
        if not re.search(rf"\+{feature}\b", output):
            raise Unfit(f"{path} was built without USE_{feature}")
    return Program(str(Path(path).absolute()), version[1])


def check_ports(listeners: Mapping[str, tuple[str, int]]) -> None:
    for name, (ip, port) in listeners.items():
        try:
            try_bind(ip, port)
        except OSError as error:
            other = f", or choose another with --{_PORT_FLAGS.get(name, name)}-port"
            raise ProxyError(
                f"Cannot listen on {join_address(ip, port)} ({error.strerror}); "
                f"free that port{f' for the {name}' if name.startswith('link') else other}."
            ) from error
