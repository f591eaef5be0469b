"""The largest apply that is allowed, on a real etcd."""

from concurrent.futures import ThreadPoolExecutor, wait

from tests.harness.etcd import Etcd
from towpath.config.app import MAX_APPS


def test_the_leader_answers_and_stays_while_it_applies_the_most_apps(cluster, tmp_path):
    apps = {f"app{n}": {"targets": ["127.0.0.1:9"]} for n in range(MAX_APPS - 1)}

    def shown():
        names = ("probe", "app0", f"app{MAX_APPS - 2}")
        return len(cluster.call("GET", f"/v1/status?app={'&app='.join(names)}")["apps"])

    with Etcd(tmp_path / "etcd") as etcd, ThreadPoolExecutor(1) as thread:
        cluster.start(nodes=0, store=etcd.store(), lease_ttl=4)
        cluster.put("probe", {"targets": ["127.0.0.1:9"]})
        term = cluster.watch("NODES")["term"]
        applying = thread.submit(cluster.call, "POST", "/v1/apply", {"apps": apps}, timeout_s=600)
        counts = []
        # A 503, which a leader without a lease would send, ends the test here.
        while not applying.done():
            counts.append(shown())
            wait([applying], timeout=0.2)
        assert len(applying.result()["apps"]) == len(apps)
        assert counts == sorted(counts) and 1 in counts and 2 not in counts
        assert shown() == 3
        assert cluster.watch("NODES")["term"] == term
