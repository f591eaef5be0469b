"""Simulated nodes: an agent, a proxy with old workers, and replicas, all on a fake clock."""

from dataclasses import dataclass, field

from towpath.controller.loop.checks import RECENT_S
from towpath.wire.report import (
    PROTOCOL,
    AppTraffic,
    Counts,
    FailedCheck,
    Failure,
    NodeFacts,
    ProxyReport,
    ReplicaReport,
    Report,
)


def addresses(groups):
    """The app that each target's address should lead to."""
    return {
        f"{target['ip']}:{target['port']}": group["app_name"]
        for group in groups.values()
        for target in group["targets"].values()
    }


@dataclass
class Process:
    """Its order's `env` says how it behaves: START is seconds until healthy.

    BROKEN keeps crashing, and WRONG_PATH runs but answers its checks with 404.
    """

    order: dict
    started_at: float
    restarts: int = 0
    ends_at: float | None = None

    def restart(self, now):
        self.started_at, self.restarts = now + 1, self.restarts + 1

    def report(self, now):
        run = self.order["run"]
        env = run["env"]
        phase, failures, check, taken_port = "starting", 0, None, None
        if self.ends_at is not None:
            phase = "stopped" if now >= self.ends_at else "stopping"
        elif "BROKEN" in env:
            phase, failures = "backoff", int(now - self.started_at)
        elif "LEAVES_PORT" in env:
            phase, failures, taken_port = "port_taken", 1, self.order["ports"]["http"]
        elif "WRONG_PATH" in env:
            check = FailedCheck(reason="HTTP 404", remedy="check the health path", listening=True)
        elif now >= self.started_at + float(env.get("START", 0)):
            phase = "healthy"
        else:
            failures = max(int((now - self.started_at) // self.order["start_timeout_s"]), 0)
        return ReplicaReport(
            **{key: self.order[key] for key in ("app", "revision", "ports", "gpus")},
            **{key: run.get(key, 0) for key in ("gpu_memory", "cpus", "memory")},
            gpu_share=0 if run["gpu_memory"] else min(run["gpus"], 1),
            phase=phase,
            restarts=self.restarts,
            failures=failures,
            taken_port=taken_port,
            failed_check=check,
            misconfigured=bool(check) and now >= self.started_at + 10,
            failure=Failure(cause="exited with code 1", exit_code=1, timed_out="BROKEN" not in env)
            if failures
            else None,
        )


@dataclass
class FakeNode:
    process_type = Process

    name: str
    facts: NodeFacts
    on: bool = True
    agent_runs: bool = True
    reachable: bool = True
    groups: dict = field(default_factory=dict)
    applied: str | None = None
    saved: tuple = ({}, None)
    assignment: dict = field(default_factory=dict)
    processes: dict = field(default_factory=dict)
    requests: list = field(default_factory=list)
    """Each an address, its app, and when it ends."""
    websockets: set = field(default_factory=set)
    """Addresses that have one, which never closes."""
    old_workers: list = field(default_factory=list)
    """Each the addresses that it has, and when it exits."""
    last_request_at: dict = field(default_factory=dict)
    last_statistics: set = field(default_factory=set)
    sequence: int = 0
    boots: int = 0
    waiting: dict = field(default_factory=dict)
    refusing: set = field(default_factory=set)
    """The static targets that it cannot connect to."""

    @classmethod
    def numbered(cls, number, **facts):
        address = f"10.0.{number // 250}.{number % 250}"
        fixed = {"public_ports": {"http": 8000}, "agent_port": 7401, "peer_port": 7402}
        facts.setdefault("protocol", PROTOCOL)
        name = f"n{number}"
        return cls(
            name, NodeFacts(agent_id=name, address=address, public_ip=address, **fixed, **facts)
        )

    @property
    def proxy_runs(self):
        return self.on and self.assignment.get("proxy", "off") != "off"

    def answer(self):
        """What the controller's check of its proxy finds."""
        if not self.on or not self.reachable:
            return "silent"
        if not self.proxy_runs:
            return "refused"
        return "ready" if self.assignment["proxy"] == "serve" and self.applied else "answered"

    def statistics(self, now):
        """The addresses that its proxy tells the controller it is using."""
        recent = {address for address, at in self.last_request_at.items() if now < at + RECENT_S}
        self.last_statistics = recent | {address for address, _, _ in self.requests}
        return self.last_statistics

    def may_send_to(self):
        """Addresses with the app they are believed to be, now or after a reboot."""
        known = [*addresses(self.groups).items(), *addresses(self.saved[0]).items()]
        return known + [pair for worker, _ in self.old_workers for pair in worker.items()]

    def uses(self):
        return {*addresses(self.groups), *(address for address, _, _ in self.requests)}

    def power_off(self):
        self.on, self.requests, self.old_workers, self.processes = False, [], [], {}

    def power_on(self):
        self.on, self.boots, self.sequence = True, self.boots + 1, 0
        self.groups, self.applied = self.saved

    def advance(self, now):
        self.requests = [each for each in self.requests if each[2] > now and self.proxy_runs]
        self.old_workers = [each for each in self.old_workers if each[1] > now and self.proxy_runs]
        if not (self.on and self.agent_runs and self.assignment):
            return
        for name, order in self.assignment["run"].items():
            self.processes.setdefault(name, self.process_type(order, now))
        for name, process in list(self.processes.items()):
            if name in self.assignment["stop"]:
                process.ends_at = process.ends_at or now + 0.3
            elif process.ends_at is not None and now >= process.ends_at:
                del self.processes[name]

    def check_static_targets(self):
        found = {}
        for group in self.groups.values():
            if static := {name for name, each in group["targets"].items() if "node" not in each}:
                found[group["app_name"]] = min(static - self.refusing, default=None)
        return found

    def report(self, now):
        self.sequence += 1
        current = addresses(self.groups)
        requested = {address for address, _, _ in self.requests}
        busy = sorted((requested | self.websockets) - current.keys())
        old = {address for worker, _ in self.old_workers for address in worker} - current.keys()
        unknown = ReplicaReport(app="unknown", revision=0, phase="stopped", ports={})
        replicas = dict.fromkeys(self.assignment.get("stop", []), unknown)
        replicas |= {name: process.report(now) for name, process in self.processes.items()}
        traffic = {
            app: AppTraffic(waiting=count, total=Counts(requests=1))
            for app, count in self.waiting.items()
            if count
        }
        return Report(
            cluster=None,
            session=str(self.boots),
            sequence=self.sequence,
            acknowledged=self.sequence - 1,
            facts=self.facts,
            applied=self.applied,
            saved=self.saved[1],
            replicas=replicas,
            static_targets=self.check_static_targets(),
            traffic=traffic,
            proxy=ProxyReport(
                pid=1 if self.proxy_runs else None,
                draining=self.assignment.get("proxy") == "drain",
                idle=not self.requests,
                busy=busy,
                only_websockets=sorted(set(busy) - requested),
                known=sorted({*busy, *old}),
            ),
        )
