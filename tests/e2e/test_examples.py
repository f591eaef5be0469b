"""The examples, as they are shipped, under `towpath up`."""

import http.client
import os
import re
import signal
import subprocess
import sys
from contextlib import closing, contextmanager
from pathlib import Path

from tests.harness import web
from tests.harness.waiting import PATIENCE_S, wait_for

EXAMPLES = Path(__file__).parents[2] / "examples"
ACTIVATED = {
    "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    "PYTHONDONTWRITEBYTECODE": "1",
}


@contextmanager
def up(cluster, example):
    """Gives the address that it serves on. Ctrl-C must then leave nothing."""
    ip = cluster.new_address()
    place = ("--listen", f"{ip}:7400", "--address", ip)
    daemon = cluster.spawn_cli("up", EXAMPLES / example / "apps.yaml", *place, env=ACTIVATED)
    wait_for(lambda: "Ready." in daemon.log or not daemon.running, explain=lambda: daemon.log)
    assert daemon.running, daemon.log
    yield ip
    assert daemon.stop(signal.SIGINT) == 0, daemon.log
    assert cluster.leftovers() == []


def test_grpc_example_answers_its_client(cluster):
    with up(cluster, "grpc") as ip:
        client = [sys.executable, EXAMPLES / "grpc/client.py", f"{ip}:9000"]
        output = subprocess.check_output(client, text=True, timeout=PATIENCE_S)
    assert re.fullmatch(r"Hello, Ada, from greeter-\w+\nt o w p a t h \n", output)


def test_fastapi_example_answers_streams_and_links_to_its_own_pages(cluster):
    with up(cluster, "fastapi") as ip:
        url = f"http://{ip}:8000/words"
        assert web.request("POST", f"{url}/count", json={"text": "a b A"}).json == {"a": 2, "b": 1}
        assert "/words/openapi.json" in web.request("GET", f"{url}/docs").text
        assert "/count" in web.request("GET", f"{url}/openapi.json").json["paths"]
        with closing(http.client.HTTPConnection(ip, 8000, timeout=PATIENCE_S)) as connection:
            # The whole stream would take far longer than the connection's timeout.
            connection.request("GET", "/words/stream?text=first" + "+more" * 1000)
            assert connection.getresponse().readline() == b"data: first\n"
