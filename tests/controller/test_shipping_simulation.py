"""The simulation's faults, while a server, a worker and a job are shipped from shared sources."""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field

import pytest

from tests.controller.fake_nodes import FakeNode, Process
from tests.controller.simulation import Simulation
from tests.controller.test_simulation import FIRST, LAST
from tests.controller.world import require, spec
from towpath.controller.deployments import history, secret_values
from towpath.controller.nodes import membership
from towpath.controller.runs import jobs
from towpath.controller.state.refusals import Refusal
from towpath.controller.workloads import commands
from towpath.wire.report import Failure, PreparationReport


@dataclass
class RunOrProcess(Process):
    """A run takes as many seconds as its `env` has in TAKES."""

    unknowable: bool = False

    def report(self, now):
        report, once = super().report(now), self.order.get("once")
        if not once or self.ends_at is not None:
            return report
        if self.unknowable:
            return report.model_copy(update={"unknowable": True})
        code = int(once.get("command") == "fail")
        is_over = now > self.started_at + float(self.order["run"]["env"]["TAKES"])
        outcome = Failure(cause=f"exited with code {code}", exit_code=code) if is_over else None
        told = {"phase": "healthy", "failures": 0, "failure": None, "outcome": outcome}
        return report.model_copy(update=told | {"started_at": self.started_at})


@dataclass
class ShippingNode(FakeNode):
    """As an agent does, it keeps a run's record through a power cut, until that is collected."""

    process_type = RunOrProcess
    copies: set = field(default_factory=set)
    starts: Counter = field(default_factory=Counter)

    def power_off(self):
        runs = {name: each for name, each in self.processes.items() if each.order.get("once")}
        super().power_off()
        self.processes = {
            name: RunOrProcess(each.order, each.started_at, ends_at=each.ends_at, unknowable=True)
            for name, each in runs.items()
        }

    def advance(self, now):
        before = set(self.processes)
        super().advance(now)
        for name in self.processes.keys() - before:
            if once := self.processes[name].order.get("once"):
                self.processes[name].unknowable = not once["may_start"]
                self.starts[name] += once["may_start"]
        self.copies = {*self.assignment.get("copies", ())}

    def report(self, now):
        done = dict.fromkeys(self.assignment.get("prepare", ()), PreparationReport(done=True))
        told = {"preparations": done, "copies": sorted(self.copies)}
        return super().report(now).model_copy(update=told)


class ShippingSimulation(Simulation):
    node_type = ShippingNode

    def ship(self, version, *, broken=None, pre_deploy="migrate", takes=2, canary=None):
        def app(name, **fields):
            env = {"TAKES": str(takes)} | ({"BROKEN": "1"} if name == broken else {})
            return spec(env=env, source=f"sha256:{version:064}", secrets=["KEY"], **fields)

        specs = {
            "web": app("web", replicas=2, min_healthy=1, pre_deploy=pre_deploy, canary=canary),
            "worker": app("worker", kind="worker", min_healthy=1, max_surge=0, max_unavailable=1),
            "job": app("job", kind="job", schedule="* * * * *"),
        }
        self.command(lambda s: history.recording(s, commands.apply(s, specs), history.Origin()))

    def operate(self):
        pick, node = self.random.choice, self.random.choice(sorted(self.nodes))
        faults = [{}, {}, {"broken": "web"}, {"broken": "worker"}, {"pre_deploy": "fail"}]
        options = pick([*faults, {"canary": "50%"}]) | {"takes": pick([1, 10, 70])}
        app = pick(["web", "worker", "job"])
        function, *arguments = pick(
            [(each, app) for each in (commands.restart, commands.rollback, commands.promote)]
            + [(lambda state: jobs.start(state, "job", "test", None, None, terminal=False),)] * 2
            + [(secret_values.set_values, {"KEY": str(self.now)}, "test")]
            + [(lambda state: history.undo(state, len(state.deployments), {}, "test"),)]
            + [(membership.set_draining, node, pick([True, False, False]))]
            + [(None,)] * 4
        )
        with suppress(Refusal):
            if function:
                self.command(function, *arguments)
            else:
                self.ship(self.random.randrange(4), **options)

    def check_ports(self):
        starts = sum((node.starts for node in self.nodes.values()), Counter())
        require(max(starts.values(), default=0) <= 1, "a run starts at most once", starts)

    def check_decisions(self):
        super().check_decisions()
        for old, new in self.editor.net_edits().values():
            if old is None and new.TABLE == "replica" and new.app == "web" and not new.is_run:
                app = self.state.apps.get("web")
                if app and new.started and new.revision in {r.number for r in app.revisions}:
                    require(
                        app.run(new.revision).pre_deploy != "fail", "pre_deploy comes first", new
                    )


@pytest.mark.parametrize("seed", range(FIRST, LAST + 1, 3))
def test_no_run_starts_twice_or_is_forgotten_and_the_apps_end_on_one_source(seed):
    world = ShippingSimulation(seed)
    world.command(secret_values.set_values, {"KEY": "first"}, "test")
    world.ship(0)
    world.settle()
    world.faulty = True
    world.run(300)
    world.end_faults()
    world.run(100)
    world.settle()
    canary = any(app.in_canary for app in world.state.apps.values())
    assert canary or not any(app.held and not app.awaits_apply for app in world.state.apps.values())
    world.ship(9)
    world.settle()
    world.command(
        commands.apply, {"job": world.state.apps["job"].spec.model_copy(update={"schedule": None})}
    )
    world.run(100)

    state = world.state
    assert {app.run(app.stable).source for app in state.apps.values()} == {f"sha256:{9:064}"}
    assert sum(sum(node.starts.values()) for node in world.nodes.values()) >= 3
    assert "RUNNING" not in {run.state for run in state.runs.values()}
    assert "RUNNING" not in {each.outcome for each in state.deployments.values()}
    running = {name for node in world.nodes.values() for name in node.processes}
    assert running == state.replicas.keys() and len(running) == 3
    assert len(state.secrets["KEY"].values) == 1
