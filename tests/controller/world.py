"""The controller's real decisions and feeds, on a fake clock, with simulated nodes."""

import json

from tests.controller.fake_nodes import FakeNode
from towpath.config.app import AppInput
from towpath.config.settings import ClusterSettings
from towpath.controller.loop import backlog, step
from towpath.controller.loop.editor import Editor
from towpath.controller.loop.intake import Intake
from towpath.controller.nodes import checks, membership, reports
from towpath.controller.publish.status import status
from towpath.controller.state.cluster_state import ClusterState
from towpath.controller.state.formats import FORMAT, parse_records
from towpath.controller.state.records import ClusterRecord
from towpath.controller.workloads import commands
from towpath.longpoll.publisher import Publisher
from towpath.spec.run import RunSpec
from towpath.wire.assignment import ClusterKeys

TICK_S = 0.5
DEFAULTS = RunSpec().model_dump(mode="json", exclude_none=True)
"""What an agent fills in, as an order leaves them out."""


class Broken(AssertionError):
    """A rule does not hold."""


def require(holds, rule, detail):
    if not holds:
        raise Broken(f"{rule}: {detail}")


def spec(version=1, *, env=None, **fields):
    env = {"VERSION": str(version), **(env or {})}
    return AppInput.model_validate({"command": "serve", "env": env, **fields}).to_spec()


class World:
    """Nothing goes wrong here by itself; `Simulation` adds the faults."""

    node_type = FakeNode

    def __init__(self, node_count=3, **settings):
        self.now = 0.0
        self.settings = ClusterSettings(**settings)
        self.nodes = {}
        cluster = ClusterRecord(
            format=FORMAT, id="c", term=0, keys=ClusterKeys(peer="00", client="00")
        )
        self.store = {cluster.path: cluster.text()}
        self.state = self.feeds = None
        self.start_controller()
        for _ in range(node_count):
            self.add_node()
        self.run(4)

    def add_node(self, **facts):
        node = self.node_type.numbered(len(self.nodes) + 1, **facts)
        self.nodes[node.name] = node
        return node

    def start_controller(self):
        self.state = state = ClusterState(
            parse_records(self.store), self.settings, self.now, self.now
        )
        self.editor, self.intake = Editor(state), Intake(state)
        self.editor.apply([state.cluster.but(term=state.cluster.term + 1)])
        self.commit()
        self.feeds = Publisher("c", state.cluster.term)
        self.editor.wakeups.everything()
        step.publish(self.editor, self.feeds, everything=True)

    def commit(self):
        if writes := self.editor.writes():
            self.store = {path: text for path, text in (self.store | writes).items() if text}

    def decide(self):
        for _, fault in step.decide(self.editor):
            raise fault

    def step(self):
        """Whether the step was stored and published."""
        self.decide()
        self.commit()
        step.publish(self.editor, self.feeds)
        return True

    def command(self, decision, *arguments, **options):
        self.editor.advance(self.now, self.now)
        result = backlog.run_command(self.editor, decision(self.state, *arguments, **options))
        self.acknowledged = self.step()
        return result

    def observe(self, decision, *arguments):
        self.editor.take_news(decision(self.state, *arguments))

    def apply(self, **specs):
        return self.command(commands.apply, specs)

    def deliver(self, name, report):
        state = self.state
        found = (self.feeds.position_of("TARGET_GROUPS", c) for c in (report.applied, report.saved))
        applied, saved = (-1 if position is None else position for position in found)
        if reports.needs_admission(state, name, report):
            self.editor.apply(membership.admit(state, name, report.facts))
            self.editor.apply(self.intake.take(state, name, report, applied, saved))
            self.step()
        else:
            self.observe(self.intake.take, name, report, applied, saved)

    def receive_groups(self, node):
        if self.refuses_routes_to(node):
            return
        node.groups, node.applied = (
            self.feeds.value("TARGET_GROUPS"),
            self.feeds.cursor("TARGET_GROUPS"),
        )

    def refuses_routes_to(self, node):
        """As the API does, by the stored record."""
        stored = json.loads(self.store.get(f"node/{node.name}", "{}"))
        return stored.get("lost")

    def receive_assignment(self, node):
        if sent := self.feeds.value(f"ASSIGNMENT/{node.name}"):
            run = {key: each | {"run": DEFAULTS | each["run"]} for key, each in sent["run"].items()}
            node.assignment = sent | {"run": run}

    def exchange(self, node):
        self.receive_groups(node)
        self.receive_assignment(node)
        node.saved = (node.groups, node.applied)
        node.advance(self.now)
        self.deliver(node.name, node.report(self.now))

    def check_proxies(self):
        for name, record in self.state.nodes.items():
            node = self.nodes[name]
            state = self.state
            answer = node.answer() if checks.may_have_proxy(state, record) else None
            alive = (
                not record.lost or checks.has_proxy(state, record) or (node.on and node.reachable)
            )
            asked = reports.silent(state, name) and answer in ("ready", "answered")
            in_use = node.statistics(self.now) if asked else None
            self.observe(checks.take_checks, name, answer, alive, in_use)

    def settle_agenda(self):
        for _ in range(50):
            if self.state is None or self.editor.agenda.next_at > self.now or not self.step():
                return
        raise AssertionError("The decisions do not come to rest")

    def tick(self):
        self.now += TICK_S
        self.editor.advance(self.now, self.now)
        for node in self.nodes.values():
            node.advance(self.now)
            if node.on and node.agent_runs and node.reachable:
                self.exchange(node)
        if self.now % self.settings.proxy_check_interval == 0:
            self.check_proxies()
        self.settle_agenda()

    def run(self, seconds):
        for _ in range(round(seconds / TICK_S)):
            self.tick()

    def pause(self, seconds):
        """The controller stands still, and then decides before it reads any report."""
        self.now += seconds
        self.editor.advance(self.now, self.now)
        self.settle_agenda()

    def status(self):
        return status(self.state, with_output=True)

    def app(self, name):
        return self.status().apps[name]

    def settle(self, limit_s=600):
        for _ in range(round(limit_s / TICK_S)):
            self.tick()
            found = self.status()
            if all(each.settled for each in [*found.apps.values(), found]):
                return
        raise AssertionError(f"Not settled after {limit_s}s: {self.status()}")

    def targets(self, app):
        return self.feeds.value("TARGET_GROUPS")[f"{app}/http"]["targets"]

    def events(self, action):
        return [event for event in self.state.events.values() if event.action == action]
