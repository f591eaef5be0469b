"""The examples, as they are shipped, under `towpath up`."""

import http.client
import re
import subprocess
import sys
from contextlib import closing

from tests.harness import web
from tests.harness.examples import EXAMPLES, up
from tests.harness.waiting import PATIENCE_S


def test_grpc_example_answers_its_client(cluster):
    with up(cluster, EXAMPLES / "grpc") as ip:
        client = [sys.executable, EXAMPLES / "grpc/client.py", f"{ip}:9000"]
        output = subprocess.check_output(client, text=True, timeout=PATIENCE_S)
    assert re.fullmatch(r"Hello, Ada, from greeter-\w+\nt o w p a t h \n", output)


def test_fastapi_example_answers_streams_and_links_to_its_own_pages(cluster):
    with up(cluster, EXAMPLES / "fastapi") as ip:
        url = f"http://{ip}:8000/words"
        assert web.request("POST", f"{url}/count", json={"text": "a b A"}).json == {"a": 2, "b": 1}
        assert "/words/openapi.json" in web.request("GET", f"{url}/docs").text
        assert "/count" in web.request("GET", f"{url}/openapi.json").json["paths"]
        with closing(http.client.HTTPConnection(ip, 8000, timeout=PATIENCE_S)) as connection:
            # The whole stream would take far longer than the connection's timeout.
            connection.request("GET", "/words/stream?text=first" + "+more" * 1000)
            assert connection.getresponse().readline() == b"data: first\n"
