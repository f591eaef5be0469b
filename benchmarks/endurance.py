"""Half an hour of changes and faults under load, watching for anything that grows.

The controller, and n1's agent, HAProxy and gateway, are never restarted, as that would hide a leak.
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

from benchmarks.figure import Figure
from benchmarks.measure import MIB, memory_mib
from benchmarks.model_load import KEYS, MODELS, ModelLoad
from tests.harness.apps import http_app
from tests.harness.chats import gateways
from tests.harness.cluster import Cluster
from tests.harness.load import Load, Outcome

MINUTES = float(os.environ.get("ENDURANCE_MINUTES", 30))


def _change(models: ModelLoad, generator: random.Random, turn: int, kills: list[float]) -> None:
    cluster = models.cluster
    other = cluster.nodes[generator.choice(["n2", "n3"])]
    match turn % 11:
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


def _sample(cluster: Cluster) -> dict[tuple[str, str], float]:
    controller, agent = (psutil.Process(each.pid) for each in (cluster.controller, cluster.node))
    haproxy, gateway = cluster.node.haproxy(), gateways(cluster.node)
    processes = cluster.leftovers()
    model_servers = sum("gpu_replica.py" in process for process in processes)
    directories = (cluster.controller.state_dir, cluster.node.state_dir)
    files = [entry for directory in directories for entry in _sizes(directory)]
    return {
        ("The controller's memory", "MiB"): memory_mib([controller]),
        ("An agent's memory", "MiB"): memory_mib([agent]),
        ("HAProxy's memory", "MiB"): memory_mib(haproxy),
        ("A gateway's memory", "MiB"): memory_mib(gateway),
        ("Their open files", ""): sum(p.num_fds() for p in (controller, agent, *haproxy, *gateway)),
        ("Model servers, awake or asleep", ""): model_servers,
        ("Other processes of all nodes", ""): len(processes) - model_servers,
        ("HAProxy's servers", ""): _servers(cluster),
        ("Files on disk", ""): len(files),
        ("Disk", "MiB"): sum(files) / MIB,
    }


def _sizes(directory: Path) -> list[int]:
    sizes = []
    for folder, _, names in os.walk(directory):
        for name in names:
            with suppress(FileNotFoundError):  # Replicas come and go meanwhile.
                sizes.append(Path(folder, name).stat().st_size)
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
    for problem in [*models.failures, *faults]:
        print(problem, file=sys.stderr)
    return [
        Figure(f"Requests for {MODELS} models with {KEYS} keys", "", [answered]),
        Figure("Time to answer one", "s", models.took_s),
        Figure("Starts of models", "", [len(journal("start")) - starts_before]),
        Figure("Wakes of models", "", [len(journal("awake"))]),
        Figure("Failed requests for models", "", [len(models.failures)], at_most=0),
        Figure("Overbooked GPUs, or requests to a sleeper", "", [len(faults)], at_most=0),
        Figure("Requests miscounted in usage", "", [abs(models.metered() - answered)], at_most=0),
    ]


def run() -> Iterator[Figure]:
    generator, samples, kills = random.Random(1), [], []
    with Cluster(quick=False) as cluster:
        models = ModelLoad(cluster)
        # Small logs reach their bound within the first minutes.
        cluster.start(nodes=models.node_settings(), min_drain_period=1, log_file_size="64KiB")
        models.deploy()
        starts_before = len(models.gpus.journal("start"))
        cluster.deploy("a", http_app(replicas=3))
        began, turn = time.monotonic(), 0
        with Load(cluster.node.url, "/a", app="a") as load, models:
            while (minutes := (time.monotonic() - began) / 60) < MINUTES:
                _change(models, generator, turn := turn + 1, kills)
                time.sleep(1)
                cluster.wait(partial(_at_rest, cluster), "the app to settle")
                samples.append((minutes, cluster.wait(partial(_sample, cluster))))
        model_figures = _model_figures(models, starts_before)
    for key in samples[0][1]:
        first, middle, last = (
            [median(sample[key] for minutes, sample in samples if minutes * 6 // MINUTES == sixth)]
            for sixth in (0, 3, 5)
        )
        yield Figure(*key, last, f"First {MINUTES / 6:g} minutes", first, at_most=1)
        if last > first:
            halfway = f"Minutes {MINUTES / 2:g} to {MINUTES * 2 / 3:g}"
            yield Figure("The same, later", key[1], last, halfway, middle)
    yield Figure(f"Changes and faults in {MINUTES:g} minutes", "", [turn])
    yield Figure("Requests", "", [len(load.outcomes)])
    others = [outcome for outcome in load.failures if not _met_a_kill(outcome, kills)]
    yield Figure("POSTs lost with a killed replica", "", [len(load.failures) - len(others)])
    yield Figure("Other failed requests", "", [len(others)], at_most=0)
    for outcome in others:
        print(outcome, file=sys.stderr)
    yield from model_figures
