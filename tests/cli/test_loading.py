import subprocess
import sys

PROGRAM = """
import sys
from towpath.cli import main
from towpath.cli.loading import loading
with loading():
    import towpath.cli.commands.daemons, towpath.controller.daemon, towpath.agent.daemon
print(*sys.modules)
import rich
"""


def test_the_daemons_load_no_large_library_before_they_need_it(tmp_path):
    (tmp_path / "rich.py").write_text("")
    command = [sys.executable, "-c", PROGRAM]
    loaded = subprocess.check_output(command, cwd=tmp_path, text=True).split()
    assert "structlog" in loaded
    assert not {"rich", "grpc", "ruamel.yaml", "towpath.gateway.server"} & set(loaded)
