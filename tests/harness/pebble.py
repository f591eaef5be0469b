"""Let's Encrypt's own test CA, with a DNS server that a test fills, on a network of namespaces."""

import json
import ssl

import trustme

from tests.harness import web
from tests.harness.waiting import wait_for


class Pebble:
    """It checks hosts on port 8000. Start it before the controllers, which it sets up."""

    def __init__(self, cluster, *, lifetime_s=86400):
        self.ip, directory = cluster.network.hub.address, cluster.directory
        authority, own = trustme.CA(), directory / "pebble.pem"
        authority.issue_cert(self.ip).private_key_and_cert_chain_pem.write_to_path(own)
        authority.cert_pem.write_to_path(ca_file := directory / "pebble-ca.pem")
        config = {"listenAddress": f"{self.ip}:14000", "certificate": own, "privateKey": own}
        config |= {"managementListenAddress": f"{self.ip}:15000", "httpPort": 8000, "tlsPort": 1}
        config |= {"certificateValidityPeriod": lifetime_s}
        (directory / "pebble.json").write_text(json.dumps({"pebble": config}, default=str))
        unused = ["-http01=", "-https01=", "-tlsalpn01=", "-defaultIPv6="]
        cluster.spawn("dns", "pebble-challtestsrv", *unused, "-defaultIPv4=")
        # By default it refuses one nonce in twenty, and the library repeats a call only once.
        env = {"PEBBLE_WFE_NONCEREJECT": "0", "PEBBLE_VA_NOSLEEP": "1"}
        command = ["pebble", "-config=pebble.json", "-dnsserver=127.0.0.1:8053"]
        self.process = cluster.spawn("pebble", *command, env=env)
        wait_for(lambda: web.accepts(self.ip, 8055), "the DNS server")
        url = f"https://{self.ip}:15000/roots/0"
        root = wait_for(lambda: web.request("GET", url, tls=web.UNVERIFIED).text, "the CA")
        self.tls = ssl.create_default_context(cadata=root)
        cluster.settings |= {"acme_directory": f"https://{self.ip}:14000/dir"}
        cluster.settings |= {"acme_ca_file": ca_file}
        del cluster.env["TOWPATH_ACME_DIRECTORY"]

    def point(self, host, ip) -> None:
        for action in ("clear-a", "add-a"):
            body = {"host": host, "addresses": [ip]}
            assert web.request("POST", f"http://{self.ip}:8055/{action}", json=body).status == 200

    @property
    def orders(self) -> int:
        return self.process.log.count("POST /order-plz")

    @property
    def issued(self) -> int:
        return self.process.log.count("Issued certificate serial")
