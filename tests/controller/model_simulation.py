"""The seeded simulation with more models than fit, which evict each other, sleep and wake."""

from contextlib import suppress

from tests.controller.model_world import GIB, SLEEP, ModelNode, ModelWorld, Request, gpus, model
from tests.controller.simulation import DRAIN_TIMEOUT_S, Simulation
from tests.controller.world import require
from towpath.controller.nodes import membership
from towpath.controller.state.records import AppRecord, ReplicaRecord
from towpath.controller.state.refusals import Refusal
from towpath.controller.workloads import commands

MODELS = [f"m{number}" for number in range(8)]
BAD_MODELS = {"hangs": {"START": "9999"}, "crashes": {"BROKEN": "1"}}
BAD_S = 20
"""Their start_timeout."""
LEFT = "its client left"
NODES = [gpus(24, 24, memory=40 * GIB, cpus=4), gpus(16, memory=20 * GIB, cpus=2)]
NODES += [{"memory": 10 * GIB, "cpus": 2}, {}]
MIN_UPTIME_S, LONGEST_REQUEST_S, LONGEST_START_S, HOLD_S = 5, 6, 3, 305
TURN_S = MIN_UPTIME_S + LONGEST_REQUEST_S + LONGEST_START_S + 4
"""The longest that one model keeps room from another, with the delays of reports."""


class ModelSimulation(Simulation):
    node_type = ModelNode
    port_range = "30000-30039"
    """While an agent is lost, each app keeps the ports that it has had."""

    def __init__(self, seed):
        self.sent, self.busy_until, self.impatient = [], {}, False
        super().__init__(seed)

    def add_node(self):
        return super().add_node(**NODES[len(self.nodes)])

    def any_model(self, **fields):
        pick = self.random.choice
        size = pick(
            [{"gib": gib} for gib in (4, 8, 12, 15, 20)]
            + [{"gib": 10, "gpus": 2}, {"gib": 0, "gpus": 1}, {"gib": 0, "gpus": 0.5}]
        )
        usual = {
            "version": self.random.randrange(3),
            "most": pick([1, 1, 3]),
            "idle_after": pick([20, 3600]),
            "memory": pick([0, 4, 16]) * GIB,
            "cpus": pick([0, 0, 1.5]),
            "sleep": pick([None, SLEEP]),
            "env": pick(
                [{}, {"START": str(LONGEST_START_S)}, {"SLEEP_FAILS": "1"}, {"WAKE_FAILS": "1"}]
            ),
            "min_uptime": MIN_UPTIME_S,
            "min_healthy": 1,
            "start_timeout": HOLD_S - 5,
            "drain_timeout": DRAIN_TIMEOUT_S,
        }
        return model(**usual | size | fields)

    def play_calmly(self, seconds):
        """With no fault and equal priorities, no request is refused, and none waits for long."""
        self.apply(**{name: self.any_model() for name in MODELS})
        self.settle()
        self.serve_for(seconds)
        for request in self.sent:
            require(request.replica, "every request is served", request)
            require(request.waited_s <= len(MODELS) * TURN_S, "no model starves", request)

    def play_with_bad_models(self, seconds):
        """Loads hang or crash, clients leave and agents are lost. Sound models are still served."""
        self.apply(**{name: self.any_model() for name in MODELS})
        self.settle()
        self.impatient = True
        for _ in range(seconds // 40):
            name, env = self.random.choice(list(BAD_MODELS.items()))
            priority = self.random.choice([-100, 0])
            self.apply(**{name: self.any_model(env=env, priority=priority, start_timeout=BAD_S)})
            # No request enters at this node, and no model fits there, but its proxy goes on.
            self.nodes["n4"].agent_runs = self.random.random() < 0.5
            self.serve_for(40, finish=False)
        self.serve_for(0)
        for request in self.sent:
            if request.app in MODELS and request.refusal != LEFT:
                require(request.replica, "every request is served", request)

    def play(self, seconds):
        self.apply(**{name: self.any_model() for name in MODELS})
        self.faulty = True
        self.serve_for(seconds, finish=False)
        self.end_faults()
        self.apply(**{name: self.any_model() for name in MODELS})
        self.run(60)
        self.serve_for(0)
        self.settle()
        for name in MODELS:
            self.nodes["n1"].held.append(request := Request(name, self.now, 1))
            self.serve_for(0)
            require(request.replica, "it converges", request)
        self.command(commands.apply, {}, prune=True)
        self.run(90)
        self.check_converged()
        left = [
            entries
            for memory, entries in self.state.memory.items()
            if memory.about in (AppRecord, ReplicaRecord)
        ]
        require(not any(left), "it converges", left)

    def serve_for(self, seconds, *, finish=True):
        until = self.now + seconds
        while self.now < until:
            if self.random.random() < 0.08:
                burst_s = self.random.choice([0.5, 5, 60])
                apps = [*MODELS, *BAD_MODELS] if self.impatient else MODELS
                self.busy_until[self.random.choice(apps)] = self.now + burst_s
            for name in (name for name, end in self.busy_until.items() if self.now < end):
                length_s = self.random.choice([0.5, 0.5, 2, LONGEST_REQUEST_S])
                self.sent.append(request := Request(name, self.now, length_s))
                entries = [n for n in self.nodes.values() if n.agent_runs or self.faulty]
                self.random.choice(entries[:3] if self.impatient else entries).held.append(request)
            if (self.impatient or self.faulty) and self.random.random() < 0.05:
                self.leave(self.random.choice([*MODELS, *BAD_MODELS]))
            self.tick()
        while finish and any(node.held for node in self.nodes.values()):
            self.tick()

    def leave(self, app):
        """All the clients that wait for this app give up."""
        self.busy_until.pop(app, None)
        for node in self.nodes.values():
            for request in (each for each in node.held if each.app == app):
                request.answered_at, request.refusal = self.now, LEFT
            node.held = [each for each in node.held if each.app != app]

    def make_traffic(self, node):
        """`serve_for` makes it."""

    def operate(self):
        pick = self.random.choice
        name, node = pick(MODELS), pick(sorted(self.nodes))
        fields = pick([{}, {}, {"least": 1}, {"priority": 1}, {"replicas": 1}, {"canary": "30%"}])
        fields |= pick([{}, {}, *({"env": env} for env in BAD_MODELS.values())])
        with suppress(Refusal):
            pick(
                [
                    lambda: self.apply(**{name: self.any_model(**fields)}),
                    lambda: self.apply(**{name: self.any_model(**fields)}),
                    lambda: self.command(pick([commands.restart, commands.delete]), name),
                    lambda: self.command(membership.set_draining, node, False),
                    lambda: self.command(
                        membership.set_draining,
                        node,
                        pick([True, False]),
                        force=pick([True, False]),
                    ),
                ]
            )()

    def tick(self):
        super().tick()
        for node in self.nodes.values():
            node.check_nothing_is_overbooked(self.now)
        if not self.had_faults:
            ModelWorld.check_no_request_is_cut(self)

    def check_nothing_is_missed(self):
        """Reports of load are acted on a tenth of a second later, so let that pass first."""
        self.editor.advance(self.now + 0.11, self.now + 0.11)
        if self.step() and self.editor.agenda.next_at > self.state.now:
            super().check_nothing_is_missed()

    def check_decisions(self):
        super().check_decisions()
        edits = self.editor.net_edits().values()
        evicted = {new.replica for _, new in edits if getattr(new, "action", "") == "evict replica"}
        for old, _ in edits:
            if isinstance(old, ReplicaRecord) and old.id in evicted and old.ready:
                replicas = self.state.apps[old.app].spec.replicas
                ready = sum(each.ready for each in self.state.replicas_of(old.app))
                require(ready >= getattr(replicas, "min", replicas), "never below min", old)
