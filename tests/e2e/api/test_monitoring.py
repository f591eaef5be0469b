"""Metrics as a real Prometheus sees them with the shipped files, and logs."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlencode

import pytest
import trustme
from ruamel.yaml import YAML

from tests.harness import web
from tests.harness.apps import http_app
from tests.harness.chats import ChatLoad, model_app
from tests.harness.gpus import GIB, FakeGpus
from tests.harness.traffic.load import Load

SHIPPED = Path(__file__).parents[3] / "deploy" / "monitoring"


def promtool(*arguments, text=None):
    done = subprocess.run(["promtool", *arguments], input=text, capture_output=True, text=True)
    assert done.returncode == 0, done


def shipped_queries():
    """Alerts lose their final comparison or `absent`, which a healthy cluster does not meet."""
    rules = YAML(typ="safe").load(SHIPPED / "alerts.yaml")["groups"][0]["rules"]
    panels = json.loads((SHIPPED / "grafana.json").read_text())["panels"]
    queries = [re.sub(r"^absent| (<|>|==) [\d.]+$", "", rule["expr"]) for rule in rules]
    queries += [target["expr"] for panel in panels for target in panel["targets"]]
    return [each.replace("$__rate_interval", "1m").replace("$app", ".*") for each in queries]


def start_prometheus(cluster, token=None, ca=None):
    directory = shutil.copytree(SHIPPED, cluster.directory / "monitoring")
    token = token or cluster.cli("token", "create", "--role", "reader").stdout
    (directory / "towpath.token").write_text(token)
    (directory / "ca.pem").write_text(ca or cluster.cli("ca").stdout)
    config, url = directory / "prometheus.yaml", cluster.controller.url
    url = url.replace("http:", "https:") if cluster.network else url
    text = config.read_text().replace("http://127.0.0.1:7400", url)
    config.write_text(re.sub(r"interval: \d+s", "interval: 2s", text))
    promtool("check", "config", config)
    listen = f"{cluster.new_address()}:9090"
    flags = [f"--config.file={config}", f"--web.listen-address={listen}"]
    cluster.spawn("prometheus", "prometheus", *flags, f"--storage.tsdb.path={directory}/data")

    def query(expression):
        reply = web.request(
            "GET", f"http://{listen}/api/v1/query?{urlencode({'query': expression})}"
        )
        return reply.json["data"]["result"] if reply.status == 200 else []

    return query


def test_the_shipped_config_scrapes_an_encrypted_cluster(cluster, network):
    cluster.start(encrypt="all")
    cluster.deploy("a", http_app(metrics="/metrics?size=0"))
    query = start_prometheus(cluster)
    cluster.wait(lambda: len(query("up == 1")) == 3, "the controller, the agent and the replica")


def test_every_shipped_query_finds_its_series_and_removed_things_lose_theirs(cluster):
    gpus = FakeGpus(cluster.directory / "gpus", {"0": 24 * GIB})
    pem = cluster.directory / "site.pem"
    trustme.CA().issue_cert("a.test").private_key_and_cert_chain_pem.write_to_path(pem)
    cluster.start(nodes=[{"tls_cert": [pem]}, {"env": gpus.env}])
    query = start_prometheus(cluster)
    cluster.apply(
        {
            "a": http_app(replicas=2),
            "chat": model_app("m"),
            "job": {"kind": "job", "command": "true"},
        }
    )
    with Load(cluster.urls, "/a", pause_s=0.1), ChatLoad([cluster.node], "m"):
        cluster.wait(lambda: len(query("up == 1")) == 3, "the controller and both agents")
        for expression in shipped_queries():
            cluster.wait(lambda e=expression: query(e), expression)
    for url in (cluster.controller.url, cluster.node.agent_url):
        headers = {"Authorization": f"Bearer {cluster.token}"}
        promtool(
            "check", "metrics", text=web.request("GET", f"{url}/metrics", headers=headers).text
        )
    cluster.wait(lambda: len(query("towpath_proxy_status == 2")) == 2, "both proxies")
    cluster.wait(lambda: query('towpath_app_responses_total{app="a", class="2xx"} > 0'), "answers")
    cluster.wait(lambda: len(query("towpath_gateway_workers == 1")) == 2, "both gateways")
    cluster.wait(lambda: not query('ALERTS{alertname!~".*CertificateMissing"}'), "no other alert")

    cluster.put("a", http_app(command="exit 1"))
    cluster.wait(lambda: query('ALERTS{alertname="TowpathAppRolledBack", app="a"}'), "an alert")
    cluster.delete("a", "chat")
    cluster.nodes["n2"].drain()
    cluster.wait(lambda: query('towpath_proxy_status{node="n2"} == 5'), "DRAINED")
    cluster.wait(lambda: query("towpath_proxy_shutdown_seconds_count == 1"), "the shutdown's time")
    cluster.nodes["n2"].stop()
    cluster.wait(lambda: cluster.api("DELETE", "/v1/nodes/n2").status == 200, "n2 to be forgotten")
    for label in ('app="a"', 'node="n2"'):
        left = f'{{__name__=~"towpath_.*", {label}}}'
        cluster.wait(lambda left=left: not query(left), f"the series with {label} to end")


def test_gpu_memory_evictions_and_the_wait_for_room_are_measured(cluster):
    gpus = FakeGpus(cluster.directory / "gpus", {"0": 24 * GIB})
    gpus.foreign("0", 8 * GIB)
    cluster.start(nodes=[{"env": gpus.env}])
    query = start_prometheus(cluster)
    cluster.deploy("old", gpus.app(12 * GIB, replicas={"min": 0, "max": 1}, min_uptime=0))
    cluster.deploy("new", gpus.app(10 * GIB))
    cluster.put("late", gpus.app(10 * GIB))
    for expression in (
        f'towpath_gpu_memory_bytes{{node="n1", gpu="0"}} == {24 * GIB}',
        f"towpath_gpu_used_bytes == {18 * GIB}",
        f"towpath_gpu_foreign_bytes == {8 * GIB}",
        'towpath_app_evictions_total{app="old"} == 1',
        'towpath_app_evictions_total{app="new"} == 0',
        'towpath_app_waiting_for_room{app="new"} == 0',
        'ALERTS{alertname="TowpathAppWaitsForRoom", app="late"}',
        'ALERTS{alertname="TowpathGpuUsedByOthers", node="n1"}',
    ):
        cluster.wait(lambda e=expression: query(e), expression)


@pytest.mark.extended
def test_a_prometheus_that_starts_while_no_controller_runs_raises_the_alert(cluster):
    cluster.start(nodes=0)
    ca = cluster.cli("ca").stdout
    cluster.controller.stop()
    query = start_prometheus(cluster, cluster.token, ca)
    alert = 'ALERTS{alertname="TowpathControllerDown"}'
    cluster.wait(lambda: query(alert), "the alert")
    cluster.controller.start()
    cluster.wait(lambda: not query(alert), "the alert to end")
    cluster.controller.kill()
    cluster.wait(lambda: query(alert), "the alert to return")


@pytest.mark.extended
def test_the_first_reload_for_a_reason_shows_as_an_increase(cluster):
    cluster.start()
    query = start_prometheus(cluster)
    cluster.wait(lambda: query("towpath_proxy_reloads_total"), "a scrape of the agent")
    cluster.controller.restart(keep_alive_timeout=77)
    increase = 'increase(towpath_proxy_reloads_total{reason="settings"}[5m]) > 0'
    cluster.wait(lambda: query(increase), "the reload to show")


def test_access_logs_name_the_request_and_log_settings_change_while_running(cluster):
    cluster.start()
    cluster.deploy("a", http_app())
    replica = cluster.node.get("/a/x", headers={"x-request-id": "traced-1"}).json["replica"]
    access_log = cluster.node.state_dir / "proxy" / "access.log"
    line = cluster.wait(lambda: re.search(".*traced-1.*", access_log.read_text()), "a log line")[0]
    assert f" app=a replica={replica} " in line and " total_ms=" in line

    def is_json(daemon):
        return daemon.log.splitlines()[-1].startswith("{")

    daemons = (cluster.controller, cluster.node)
    assert all(map(is_json, daemons))
    cluster.call("PUT", "/v1/logging", {"format": "text"})
    cluster.scale("a", 2)
    cluster.wait(lambda: not any(map(is_json, daemons)), "readable logs")
    cluster.call("PUT", "/v1/logging", {"level": "error"})
    cluster.scale("a", 3)
    before = [daemon.log for daemon in daemons]
    cluster.scale("a", 4)
    assert [daemon.log for daemon in daemons] == before


def test_prometheus_finds_and_scrapes_the_replicas_of_an_app_with_metrics(cluster, tmp_path):
    (tmp_path / "figures.txt").write_text("answers_total 7\n")
    command = [sys.executable, "-m", "http.server", "$PORT", "--bind", "$HOST"]
    spec = {"command": command, "cwd": str(tmp_path), "replicas": 2, "metrics": "/figures.txt"}
    cluster.start().deploy("site", spec)
    query = start_prometheus(cluster)
    cluster.wait(lambda: len(query('answers_total{app="site"} == 7')) == 2, "both replicas")
    scraped = {series["metric"]["replica"] for series in query("answers_total")}
    assert scraped == {replica.id for replica in cluster.replicas("site")}
