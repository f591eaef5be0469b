"""Far more models than fit on eight fake GPUs, and clients with keys that ask for them."""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate

from tests.harness import web
from tests.harness.chats import CHAT, chat_body
from tests.harness.cluster import Cluster
from tests.harness.gpus import GIB, SLEEP, FakeGpus
from tests.harness.traffic.load import Background

MODELS = KEYS = 300
"""Ten times the 30 models of the scheduler's benchmark, and a key for each."""
KEYS_PER_MODEL = 3
CLIENTS, PAUSE_S = 4, 0.25
DEVICES_BY_NODE = ("0,1,2,3", "4,5", "6,7")
SIZES_GIB = (4, 6, 8, 12, 16, 20)


class ModelLoad(Background):
    """The n-th model gets a share of 1/n of the requests. Nothing is retried."""

    def __init__(self, cluster: Cluster) -> None:
        super().__init__(*(lambda seed=seed: self._ask(seed) for seed in range(CLIENTS)))
        self.cluster = cluster
        self.gpus = FakeGpus(cluster.directory / "gpus", {str(n): 24 * GIB for n in range(8)})
        self.took_s: list[float] = []
        """For each request that was answered."""
        self.failures: list[tuple[float, str]] = []
        """Each with the time of its end."""
        self.proxy_kills: list[float] = []
        self._secrets: list[str] = []

    def node_settings(self) -> list[dict]:
        return [{"env": self.gpus.env | {"CUDA_VISIBLE_DEVICES": ids}} for ids in DEVICES_BY_NODE]

    def spec(self, number: int, version: int = 0) -> dict:
        """Every tenth model can sleep."""
        sleep = {"sleep": SLEEP | {"gpu_memory": GIB}} if number % 10 == 9 else {}
        return self.gpus.app(
            SIZES_GIB[number % len(SIZES_GIB)] * GIB,
            env={"VERSION": version, "ASLEEP_SIZE": GIB},
            models=[f"model{number}"],
            replicas={"min": 0, "max": 1},
            min_healthy="200ms",
            min_uptime="2s",
            **sleep,
        )

    def deploy(self) -> None:
        for first in range(0, MODELS, 20):
            self.cluster.apply({f"m{n}": self.spec(n) for n in range(first, first + 20)})
        self._secrets = [self._create_key(f"key{number}") for number in range(KEYS)]
        self._wait_for_key(self._secrets[-1], 200)
        # The first use of a key or a model adds a file or a row of usage. Rare ones would add
        # theirs all through the run, and look like a leak.
        pairs = [(model, key) for model in range(MODELS) for key in range(KEYS_PER_MODEL)]
        with ThreadPoolExecutor(3 * KEYS_PER_MODEL) as clients:
            list(clients.map(lambda pair: self._chat(*pair), pairs))

    def create_and_revoke_a_key(self, name: str) -> None:
        secret = self._create_key(name)
        self._wait_for_key(secret, 200)
        self.cluster.call("DELETE", f"/v1/keys/{name}")
        self._wait_for_key(secret, 401)

    def failures_by_cause(self) -> tuple[int, int]:
        """Those that ended as a node's HAProxy was killed under them, and the others."""
        cut = sum(any(abs(at - kill) < 0.5 for kill in self.proxy_kills) for at, _ in self.failures)
        return cut, len(self.failures) - cut

    def metered(self) -> int:
        """The requests whose tokens the controller has counted."""
        rows = self.cluster.call("GET", "/v1/usage")["usage"]
        return sum(row["requests"] - row["unmetered"] - row["estimated"] for row in rows)

    def _create_key(self, name: str) -> str:
        limits = {"requests_per_minute": 10_000, "tokens_per_day": 10**9}
        return self.cluster.call("POST", "/v1/keys", {"name": name, **limits})["secret"]

    def _wait_for_key(self, secret: str, status: int) -> None:
        node, headers = self.cluster.node, {"x-api-key": secret}
        self.cluster.wait(lambda: node.get("/v1/models", headers=headers).status == status)

    def _ask(self, seed: int) -> None:
        chance = random.Random(seed)
        shares = list(accumulate(1 / (rank + 1) for rank in range(MODELS)))
        while self._rest(PAUSE_S):
            (model,) = chance.choices(range(MODELS), cum_weights=shares)
            self._chat(model, chance.randrange(KEYS_PER_MODEL))

    def _chat(self, model: int, nth_key: int) -> None:
        body = chat_body(f"model{model}")
        headers = {"x-api-key": self._secrets[(model + nth_key) % KEYS]}
        try:
            url, began = self.cluster.node.url + CHAT, time.monotonic()
            reply = web.request("POST", url, json=body, headers=headers)
            assert reply.status == 200 and reply.json["app"] == f"m{model}", reply
            self.took_s.append(time.monotonic() - began)
        except (AssertionError, OSError) as error:
            self.failures.append((time.time(), f"model{model}: {error!r}"))
