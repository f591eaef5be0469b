"""A simulated cluster whose nodes have GPUs, hold requests and put replicas to sleep."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from tests.controller.fake_nodes import FakeNode, Process
from tests.controller.world import TICK_S, World, require, spec
from towpath.wire.gpus import Gpu, GpuUse
from towpath.wire.report import AppTraffic, Counts, Failure

GIB = 2**30
SLEEP = {"request": "POST /sleep", "wake": "POST /wake_up", "gpu_memory": "1GiB"}
HOOK_S = 0.5


def model(gib=20, version=1, *, least=0, most=1, idle_after="1h", **fields):
    """An app that scales to zero. In its `env`, SLEEP_FAILS and WAKE_FAILS break a hook."""
    replicas = {"min": least, "max": most, "idle_after": idle_after}
    sized = {"gpu_memory": f"{gib}GiB"} if gib else {}
    return spec(version, **{"replicas": replicas, "min_uptime": 10, **sized, **fields})


def gpus(*sizes_gib, **facts):
    """The facts of a node with devices of these sizes."""
    devices = {str(index): Gpu(memory=gib * GIB) for index, gib in enumerate(sizes_gib)}
    return {"gpus": list(devices), "gpu_devices": devices, "memory": 256 * GIB, **facts}


@dataclass
class Request:
    app: str
    sent_at: float
    length_s: float
    answered_at: float | None = None
    """When it reached a replica, or was refused."""
    replica: str | None = None
    refusal: str | None = None

    @property
    def waited_s(self):
        return self.answered_at - self.sent_at

    def over(self, now):
        return bool(self.refusal) or bool(self.replica and now >= self.answered_at + self.length_s)


@dataclass
class SleepyProcess(Process):
    asleep_at: float | None = None
    awake_at: float = 0
    failure: Failure | None = None
    waits: bool = False
    """A neighbour on its GPU is loading, and the agent lets one load at a time."""

    def loading(self, now):
        return self.ends_at is None and Process.report(self, now).phase == "starting"

    def follow(self, now, *, sleep):
        hook = None
        if sleep and self.asleep_at is None:
            self.asleep_at, hook = now + HOOK_S, "sleep"
        elif not sleep and self.asleep_at is not None:
            self.asleep_at, self.awake_at, hook = None, now + HOOK_S, "wake"
        if hook and f"{hook.upper()}_FAILS" in self.order["run"]["env"]:
            self.asleep_at, self.ends_at = None, now + HOOK_S
            self.failure = Failure(cause=f"failed to {hook}")

    def asleep(self, now):
        return self.asleep_at is not None and now >= self.asleep_at

    def alive(self, now):
        return self.ends_at is None or now < self.ends_at

    def report(self, now):
        report = super().report(now)
        if self.waits:
            return report.model_copy(update={"waiting_for": "its turn on the GPU"})
        if self.ends_at is None and (self.asleep(now) or now < self.awake_at):
            return report.model_copy(update={"phase": "sleeping"})
        return report.model_copy(update={"failure": self.failure}) if self.failure else report


@dataclass
class ModelNode(FakeNode):
    process_type = SleepyProcess

    held: list = field(default_factory=list)
    running: list = field(default_factory=list)
    unreported: dict = field(default_factory=lambda: defaultdict(Counter))
    """By app and revision, the requests since the last report. Refusals have revision None."""
    foreign: dict = field(default_factory=dict)

    def advance(self, now):
        super().advance(now)
        if self.on and self.agent_runs and self.assignment:
            for name, process in self.processes.items():
                sleep = name in self.assignment["sleep"]
                if process.ends_at is None and (sleep or name in self.assignment["run"]):
                    process.follow(now, sleep=sleep)
            self.load_in_turn(now)
        self.running = [each for each in self.running if self.proxy_runs and not each.over(now)]
        for request in self.held:
            self.route(request, now)
        self.held = [request for request in self.held if request.answered_at is None]

    def load_in_turn(self, now):
        taken = set()
        for process in sorted(self.processes.values(), key=lambda p: (p.waits, p.started_at)):
            loads = bool(process.order["run"]["gpu_memory"]) and process.loading(now)
            process.waits = loads and not taken.isdisjoint(process.order["gpus"])
            if process.waits:
                process.started_at = now + TICK_S + 0.01
            elif loads:
                taken.update(process.order["gpus"])

    def route(self, request, now):
        group = self.groups.get(f"{request.app}/http") if self.proxy_runs else None
        if group and group["targets"]:
            load = Counter(each.replica for each in self.running)
            name, target = min(group["targets"].items(), key=lambda item: load[item[0]])
            request.answered_at, request.replica = now, name
            self.running.append(request)
            address = f"{target['ip']}:{target['port']}"
            self.requests.append((address, request.app, now + request.length_s))
            self.last_request_at[address] = now
            self.unreported[request.app][target["revision"]] += 1
        elif not group or now >= request.sent_at + group.get("hold_s", 0):
            request.answered_at = now
            request.refusal = group["unavailable"] if group else "no route"
            self.unreported[request.app][None] += 1

    def report(self, now):
        unreported, self.unreported = self.unreported, defaultdict(Counter)
        traffic = {
            app: AppTraffic(
                waiting=sum(each.app == app for each in self.held),
                running=Counter(each.replica for each in self.running if each.app == app),
                total=Counts(requests=unreported[app].total()),
                revisions={r: Counts(requests=n) for r, n in unreported[app].items() if r},
            )
            for app in sorted({*unreported, *(each.app for each in self.held + self.running)})
        }
        use = {gpu: GpuUse(foreign=size) for gpu, size in self.foreign.items()}
        return super().report(now).model_copy(update={"traffic": traffic, "gpu_use": use})

    def check_nothing_is_overbooked(self, now):
        """Add up what the processes use, by their orders and not by the controller's records."""
        used = Counter()
        for process in self.processes.values():
            run, asleep = process.order["run"], process.asleep(now)
            if not process.alive(now):
                continue
            used["memory"] += run["memory"]
            used["cpus"] += 0 if asleep else run["cpus"]
            for gpu in process.order["gpus"]:
                # The server keeps to TOWPATH_GPU_SHARE, which leaves a tenth to sleepers.
                share = min(run["gpus"], 0.9 if "sleep" in run else 1)
                awake = run.get("gpu_memory") or share * self.facts.gpu_devices[gpu].memory
                used[gpu] += run["sleep"]["gpu_memory"] if asleep else awake
        limits = {gpu: device.memory for gpu, device in self.facts.gpu_devices.items()}
        for name, limit in (
            limits | {"memory": self.facts.memory, "cpus": self.facts.cpus}
        ).items():
            require(used[name] <= limit, "never overbooked", f"{name} of {self.name}: {used}")


class ModelWorld(World):
    node_type = ModelNode

    def __init__(self, *nodes, **settings):
        self.sent, self.clients = [], []
        self.facts_of_nodes = list(nodes)
        super().__init__(len(nodes), **settings)

    def add_node(self, **facts):
        return super().add_node(**(facts or self.facts_of_nodes[len(self.nodes)]))

    def deploy(self, **specs):
        self.apply(**specs)
        self.settle()

    def send(self, app, length_s=0.5, node="n1"):
        self.sent.append(request := Request(app, self.now, length_s))
        self.nodes[node].held.append(request)
        return request

    def ask(self, app, length_s=0.5):
        """Send a request, and wait until it has reached a replica or been refused."""
        return self.answer(self.send(app, length_s))

    def answer(self, request):
        while request.answered_at is None:
            self.tick()
        return request

    def use(self, *apps):
        """Serve one request of each app in turn, and let all fall idle."""
        for app in apps:
            assert self.ask(app).replica
            self.run(3)

    def keep_busy(self, app, clients=3, length_s=2):
        """Each client sends its next request when the last is over. Their requests overlap."""
        self.clients += [self.send(app, length_s + index / 2) for index in range(clients)]

    def tick(self):
        for index, request in enumerate(self.clients):
            if request.over(self.now):
                self.clients[index] = self.send(request.app, request.length_s)
        super().tick()
        for node in self.nodes.values():
            node.check_nothing_is_overbooked(self.now)
        self.check_no_request_is_cut()

    def check_no_request_is_cut(self):
        processes = {name: p for node in self.nodes.values() for name, p in node.processes.items()}
        for request in (each for node in self.nodes.values() for each in node.running):
            process = processes.get(request.replica)
            serves = process and process.ends_at is None and process.asleep_at is None
            require(serves and self.now >= process.awake_at, "no request is cut", request)

    def states(self, app):
        return sorted(replica.state for replica in self.app(app).replicas.values())

    def loaded(self):
        return sorted(replica.app for replica in self.state.replicas.values() if replica.ready)

    def evicted(self):
        return [event.app for event in self.events("evict replica")]

    def starts(self, app):
        return sum(event.app == app for event in self.events("start replica"))
