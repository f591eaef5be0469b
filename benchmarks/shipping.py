"""A one-line change to a tree of 5,000 files and 50 MB, from `apply` to three nodes."""

import json
import os
import subprocess
import sys
import threading
import time
from collections.abc import Iterator

import psutil

from benchmarks.figure import Figure
from benchmarks.support.measure import memory_mib, seconds_of
from tests.e2e.shipping.projects import SERVER, Project
from tests.harness.cluster import Cluster
from tests.harness.netns import Network

ROUNDS, FILES, FILE_BYTES = 5, 5000, 10_000


def run() -> Iterator[Figure]:
    with Network() as network, Cluster(network=network, quick=False) as cluster:
        cluster.start(nodes=3)
        project, controller = Project(cluster), psutil.Process(cluster.controller.pid)
        for number in range(FILES):
            (folder := project.directory / f"package{number % 100}").mkdir(exist_ok=True)
            (folder / f"module{number}.py").write_text(os.urandom(FILE_BYTES // 2).hex())
        project.define(web=SERVER | {"replicas": 3})
        laptop, ended = network.add_host("laptop"), threading.Event()
        answers_ms, memory = [], []

        def watch() -> None:
            while not ended.wait(0.02):
                answers_ms.append(1000 * seconds_of(lambda: cluster.api("GET", "/healthz")))
                memory.append(memory_mib([controller]))

        def sent_kb() -> float:
            (link,) = json.loads(laptop.run("ip", "-json", "-statistics", "link", "show", "eth0"))
            return link["stats64"]["tx"]["bytes"] / 1000

        def ship(version: str) -> tuple[float, float]:
            project.write(version=version)
            before, began = sent_kb(), time.time()
            apply = laptop.command(sys.executable, "-m", "towpath", "apply", project.file)
            subprocess.run(apply, env=cluster.client_env, check=True, capture_output=True)
            cluster.settle()
            starts = [
                each["time"] for each in cluster.journal("start") if each["version"] == version
            ]
            return sent_kb() - before, min(starts) - began

        (watcher := threading.Thread(target=watch, daemon=True)).start()
        _, first_s = ship("first")
        sizes, times = zip(*(ship(str(number)) for number in range(ROUNDS)), strict=True)
        ended.set()
        watcher.join()
        yield Figure("The whole tree, from the command to the first start", "s", [first_s])
        yield Figure("One line, from the command to the first start", "s", list(times), at_most=1)
        yield Figure("Sent for one line", "KB", list(sizes), at_most=100)
        yield Figure("The controller's peak memory", "MiB", [max(memory)], at_most=250)
        yield Figure("Its slowest answer", "ms", [max(answers_ms)], at_most=250)
