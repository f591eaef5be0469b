"""Half an hour of changes and faults under load, watching for anything that grows.

A restart would hide a leak, so n3 takes the faults, and the controller, n1 and n2 are measured.
Each renewal of a certificate replaces HAProxy's worker. So n2 goes through the renewals, while n1,
which takes most of the load, has a certificate of its own, and renews its node's only once.
"""

import os
import random
import signal
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from statistics import median

import psutil

from benchmarks.endurance.model_load import KEYS, MODELS, ModelLoad
from benchmarks.endurance.shop import Shop
from benchmarks.figure import Figure
from benchmarks.support.measure import MIB, memory_mib
from tests.harness.apps import http_app
from tests.harness.chats import gateways
from tests.harness.cluster import Cluster
from tests.harness.netns import Network
from tests.harness.traffic.load import Load, Outcome

MINUTES = float(os.environ.get("ENDURANCE_MINUTES", 30))
HURRIED = [sys.executable, str(Path(__file__).with_name("hurried.py"))]
LEVEL = 1.01
"""The most that a figure may gain between the fourth sixth of the run and the last."""

FULL_WAL_BYTES = 1000 * (4096 + 24)
"""SQLite empties its write-ahead log at 1,000 pages."""

Sample = dict[tuple[str, str], float]


def _change(
    models: ModelLoad, shop: Shop, generator: random.Random, turn: int, kills: list[float]
) -> None:
    cluster = models.cluster
    other = cluster.nodes["n3"]
    print(f"{time.time():.0f} change {turn % 12}", file=sys.stderr)
    match turn % 12:
        case 0:
            cluster.deploy("a", http_app(turn, replicas=3))
        case 1:
            cluster.scale("a", generator.choice([2, 4, 6]))
            cluster.scale("a", 3)
        case 2:
            cluster.deploy(f"brief{turn}", http_app(max_ongoing_requests=2))
            assert cluster.node.get(f"/brief{turn}").status == 200
            cluster.delete(f"brief{turn}")
        case 3:
            generator.choice(cluster.replicas("a")).signal(signal.SIGKILL)
            kills.append(time.time())
        case 4:
            other.restart(kill=True)
        case 5:
            other.signal_haproxy(signal.SIGKILL)
            models.proxy_kills.append(time.time())
        case 6:
            other.drain()
            other.undrain()
        case 7:
            other.reload()
        case 8:
            cluster.controller.pause()
            time.sleep(1)
            cluster.controller.resume()
        case 9:
            number = generator.randrange(10)
            cluster.deploy(f"m{number}", models.spec(number, version=turn))
        case 10:
            models.create_and_revoke_a_key(f"brief{turn}")
        case 11:
            shop.ship()


def _sample(cluster: Cluster) -> Sample:
    daemons = (cluster.controller, cluster.node, cluster.nodes["n2"])
    controller, agent, renewing = (psutil.Process(each.pid) for each in daemons)
    haproxy, gateway = cluster.node.haproxy(), gateways(cluster.node)
    master, *workers = cluster.nodes["n2"].haproxy()
    # Old workers end with their last connection, and are counted among the other processes.
    reloading = [master, max(workers, key=psutil.Process.create_time)]
    measured = [controller, agent, renewing, *haproxy, *reloading, *gateway]
    processes = cluster.leftovers()
    model_servers = sum("gpu_replica.py" in process for process in processes)
    files = [size for daemon in daemons for size in _sizes(daemon.state_dir)]
    return {
        ("The controller's memory", "MiB"): memory_mib([controller]),
        ("An agent's memory", "MiB"): memory_mib([agent]),
        ("HAProxy's memory", "MiB"): memory_mib(haproxy),
        ("A gateway's memory", "MiB"): memory_mib(gateway),
        ("An agent and its HAProxy, with renewals", "MiB"): memory_mib([renewing, *reloading]),
        ("Their open files", ""): sum(process.num_fds() for process in measured),
        ("Model servers, awake or asleep", ""): model_servers,
        ("Other processes of all nodes", ""): len(processes) - model_servers,
        ("HAProxy's servers", ""): _servers(cluster),
        ("Files and folders on disk", ""): len(files),
        ("Disk", "MiB"): sum(files) / MIB,
    }


def _sample_unless_one_ends(cluster: Cluster) -> Sample | None:
    with suppress(psutil.NoSuchProcess):
        return _sample(cluster)
    return None


def _sizes(directory: Path) -> list[int]:
    sizes = []
    for folder, folders, names in os.walk(directory):
        if Path(folder) == directory / "data":  # Each app's own directory is never deleted.
            folders.clear()
        for name in folders + names:
            with suppress(FileNotFoundError):  # Replicas come and go meanwhile.
                size = Path(folder, name).stat().st_size
                # SQLite fills and empties its log all the time, so that counts as full.
                sizes.append(max(size, FULL_WAL_BYTES) if name == "state.db-wal" else size)
    return sizes


def _servers(cluster: Cluster) -> int:
    with socket.socket(socket.AF_UNIX) as admin:
        admin.connect(str(cluster.node.state_dir / "proxy" / "admin.sock"))
        admin.sendall(b"show servers state\n")
        return sum(line[:1].isdigit() and " " in line for line in admin.makefile())


def _at_rest(cluster: Cluster) -> bool:
    app = cluster.call("GET", "/v1/status?app=a")["apps"]["a"]
    return (
        app["settled"] and [each["state"] for each in app["replicas"].values()] == ["RUNNING"] * 3
    )


def _met_a_kill(outcome: Outcome, kills: list[float]) -> bool:
    """A killed process takes a moment to close its sockets."""
    return outcome.method == "POST" and any(
        outcome.started - 0.1 <= moment <= outcome.started + outcome.seconds + 0.1
        for moment in kills
    )


def _model_figures(models: ModelLoad, starts_before: int) -> list[Figure]:
    time.sleep(10)  # The last totals of usage take a few seconds to reach the controller.
    journal, answered = models.gpus.journal, len(models.took_s)
    faults = journal("out of memory", "request while asleep")
    cut, others = models.failures_by_cause()
    for problem in [*models.failures, *faults]:
        print(problem, file=sys.stderr)
    return [
        Figure(f"Requests for {MODELS} models with {KEYS} keys", "", [answered]),
        Figure("Time to answer one", "s", models.took_s),
        Figure("Starts of models", "", [len(journal("start")) - starts_before]),
        Figure("Wakes of models", "", [len(journal("awake"))]),
        Figure("Requests for models lost with a killed HAProxy", "", [cut]),
        Figure("Other failed requests for models", "", [others], at_most=0),
        Figure("Overbooked GPUs, or requests to a sleeper", "", [len(faults)], at_most=0),
        Figure("Requests miscounted in usage", "", [abs(models.metered() - answered)], at_most=0),
    ]


def _growth_figures(samples: list[tuple[float, Sample]]) -> Iterator[Figure]:
    """Whatever has grown is also set against a later time, to tell a leak from warming up."""
    growths = []
    for key in samples[0][1]:
        sixths = [
            median(sample[key] for minutes, sample in samples if minutes * 6 // MINUTES == sixth)
            for sixth in range(6)
        ]
        print(f"{key[0]}, in each sixth:", *(f"{each:.5g}" for each in sixths), file=sys.stderr)
        first, middle, last = ([sixths[sixth]] for sixth in (0, 3, 5))
        yield Figure(*key, last, f"First {MINUTES / 6:g} minutes", first)
        growths.append(last[0] / first[0])
        if last > first:
            halfway = f"Minutes {MINUTES / 2:g} to {MINUTES * 2 / 3:g}"
            yield Figure(*key, last, halfway, middle, at_most=LEVEL)
    yield Figure("The largest growth since the first minutes", "times", [max(growths)], at_most=1)


def _start(cluster: Cluster, models: ModelLoad, shop: Shop) -> None:
    steady, *renewing = models.node_settings()
    nodes = [steady | {"tls_cert": [shop.own_certificate]}]
    nodes += [{"env": each["env"] | {"RENEW_OFTEN": "1"}} for each in renewing]
    cluster.program = HURRIED
    # Small logs reach their bound within the first minutes.
    cluster.start(nodes=nodes, min_drain_period=1, log_file_size="64KiB")
    models.deploy()
    cluster.deploy("a", http_app(replicas=3))


def run() -> Iterator[Figure]:
    generator, samples, kills = random.Random(1), [], []
    with Network() as network, Cluster(network=network, quick=False) as cluster:
        models, shop = ModelLoad(cluster), Shop(cluster)
        _start(cluster, models, shop)
        renewing, starts_before = cluster.nodes["n2"], len(models.gpus.journal("start"))
        with shop.open(renewing) as secure, Load(cluster.node.url, "/a", app="a") as load, models:
            began, turn = time.monotonic(), 0
            while (minutes := (time.monotonic() - began) / 60) < MINUTES:
                _change(models, shop, generator, turn := turn + 1, kills)
                time.sleep(1)
                cluster.wait(partial(_at_rest, cluster), "the app to settle")
                samples.append((minutes, cluster.wait(partial(_sample_unless_one_ends, cluster))))
                shop.count(renewing)
        model_figures = _model_figures(models, starts_before)
        ordered, reloads = shop.ca.issued, cluster.node.status()["proxy"]["reloads"]
    yield from _growth_figures(samples)
    yield Figure(f"Changes and faults in {MINUTES:g} minutes", "", [turn])
    yield Figure("Deployments of code", "", [shop.deployments])
    yield Figure("Scheduled runs that succeeded", "", [len(shop.succeeded_runs)])
    yield Figure("Renewals of a node's certificate", "", [len(shop.node_certificates) - 1])
    yield Figure("Renewals by ACME", "", [ordered - 1])
    yield Figure("Reloads of the HAProxy without renewals", "", [reloads])
    yield Figure("Requests", "", [len(load.outcomes) + len(secure.outcomes)])
    others = [outcome for outcome in load.failures if not _met_a_kill(outcome, kills)]
    yield Figure("POSTs lost with a killed replica", "", [len(load.failures) - len(others)])
    yield Figure("Other failed requests", "", [len(others + secure.failures)], at_most=0)
    for outcome in others + secure.failures:
        print(outcome, file=sys.stderr)
    yield from model_figures
