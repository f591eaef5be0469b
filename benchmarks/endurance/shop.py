"""A project whose code keeps changing: a site with HTTPS, and a job on a schedule."""

import json
import os

import trustme

from tests.e2e.shipping.projects import SERVER, Project
from tests.harness import web
from tests.harness.cluster import Cluster
from tests.harness.daemons import Node
from tests.harness.pebble import Pebble
from tests.harness.traffic.calls import Calls

HOST = "shop.test"
FILES, CHANGED_FILES, FILE_BYTES = 20, 5, 10_000
CERTIFICATE_LIFETIME_S = 90
"""A certificate is renewed after two thirds of this."""
EVERY_TEN_SECONDS = "*/10 * * * * *"


class Shop:
    """Make it before the cluster starts, as it sets the controller's CA."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster, self._project = cluster, Project(cluster)
        self.ca = Pebble(cluster, lifetime_s=CERTIFICATE_LIFETIME_S)
        self.own_certificate = cluster.directory / "own.pem"
        """A node that is given this needs none from the CA."""
        own = trustme.CA().issue_cert(HOST)
        own.private_key_and_cert_chain_pem.write_to_path(self.own_certificate)
        self.deployments = 0
        self.succeeded_runs: set[str] = set()
        self.node_certificates: set[str] = set()

    def open(self, node: Node) -> Calls:
        """Deploy it, and return a load for this node's HTTPS port."""
        self.ca.point(HOST, node.address)
        site = SERVER | {"hosts": [HOST], "https": True, "replicas": 3}
        site |= {"prepare": "cp version built", "pre_deploy": "cat built"}
        job = {"kind": "job", "command": "cat version", "schedule": EVERY_TEN_SECONDS}
        self._project.define("shop", site=site, report=job)
        self.ship(FILES)
        url = f"https://{node.address}:8443"
        self._cluster.wait(lambda: web.accepts(node.address, 8443), "the first certificate")
        return Calls(url, _get, tls=web.UNVERIFIED, workers=2, pause_s=0.1)

    def ship(self, changed_files: int = CHANGED_FILES) -> None:
        self.deployments += 1
        texts = {f"part{n}": os.urandom(FILE_BYTES // 2).hex() for n in range(changed_files)}
        self._project.write(version=str(self.deployments), **texts)
        self._project.apply("--wait")

    def count(self, node: Node) -> None:
        """Note the runs and this node's certificate, of which only the latest are kept."""
        runs = self._cluster.call("GET", "/v1/runs?app=report")["runs"]
        self.succeeded_runs |= {run["id"] for run in runs if run["state"] == "SUCCEEDED"}
        saved = json.loads((node.state_dir / "credentials.json").read_text())
        self.node_certificates.add(saved["credentials"]["certificate"])


def _get(connection: web.Connection) -> str:
    reply = connection.request("GET", "/", headers={"Host": HOST})
    assert reply.status == 200, reply
    return reply.json["version"]
