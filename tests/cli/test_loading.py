import subprocess
import sys

import pytest

PROGRAM = """
import importlib, sys
from towpath.cli.loading import loading
with loading():
    for name in sys.argv[1:]:
        importlib.import_module(f"towpath.{name}")
print(*sys.modules)
import rich
"""
NEVER = "pathspec rich grpc ruamel.yaml acme towpath.gateway.server towpath.builtin"
# By what a process imports: the modules that it must not load before it needs them.
UNNEEDED = {
    "cli.commands.daemons controller.daemon": "towpath.client towpath.agent jinja2 pynvml",
    "cli.commands.daemons agent.daemon haproxy": (
        "towpath.client towpath.controller towpath.config.app cryptography prometheus_client"
    ),
    "cli.commands.status": "aiohttp.web towpath.config.app structlog uvloop psutil",
    "cli.commands.apps": "aiohttp.web structlog uvloop psutil",
}


@pytest.mark.parametrize("imported", UNNEEDED)
def test_a_process_loads_no_large_module_before_it_needs_it(tmp_path, imported):
    (tmp_path / "rich.py").write_text("")
    command = [sys.executable, "-c", PROGRAM, *imported.split()]
    loaded = set(subprocess.check_output(command, cwd=tmp_path, text=True).split())
    assert "aiohttp" in loaded
    assert not loaded & {*NEVER.split(), *UNNEEDED[imported].split()}
