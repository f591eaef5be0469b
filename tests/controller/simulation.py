"""Random commands and faults from a seed, with the safety rules checked at every step."""

import json
import random
from contextlib import suppress
from functools import lru_cache

from tests.controller.fake_nodes import addresses
from tests.controller.world import TICK_S, World, require, spec
from towpath.controller.loop import step
from towpath.controller.loop.editor import Editor
from towpath.controller.nodes import membership
from towpath.controller.nodes.reports import heard, node_report, silent
from towpath.controller.publish.status import status
from towpath.controller.scheduler.inventory import UNMET, ClusterInventory
from towpath.controller.state import lifecycle
from towpath.controller.state.cluster_state import ClusterState
from towpath.controller.state.formats import parse_records
from towpath.controller.state.records import NodeRecord, ReplicaRecord
from towpath.controller.state.refusals import Refusal
from towpath.controller.workloads import commands
from towpath.longpoll.publisher import Publisher

APPS = ("a", "b", "c")
DRAIN_TIMEOUT_S = 40

parsed = lru_cache(1024)(json.loads)


def room_on(state, node):
    """Rounded, since the last digits of a sum depend on its order."""
    room = ClusterInventory(state).room(node)
    return [
        (each.cpus, each.memory, [round(d.awake + d.asleep, 6) for d in each.devices.values()])
        for each in (room.now, room.soon)
    ]


class Simulation(World):
    port_range = "30000-30009"

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.faulty = self.had_faults = False
        self.late = []
        self.repairs = []
        self.paused = False
        self.heard_at = {}
        self.answering_since = {}
        self.retired_at = {}
        self.promised = {}
        """What was acknowledged: by app, its count of replicas, or None once deleted."""
        super().__init__(4, http_port_range=self.port_range, port_quarantine=1, min_drain_period=2)

    def play(self, seconds):
        self.faulty = True
        self.run(seconds)
        self.end_faults()
        # A first revision has nothing to fall back to, so a broken one needs a person.
        for name, app in list(self.state.apps.items()):
            if app.stable is None:
                self.apply(**{name: spec(replicas=2)})
                self.promised[name] = 2
        self.run(20)
        self.settle()
        self.run(30)
        self.check_converged()

    def end_faults(self):
        self.faulty = False
        while self.paused:  # One that was cut short would be too brief to notice.
            self.tick()
        self.repair(float("inf"))
        for name, node in self.state.nodes.items():
            if node.draining:
                self.command(membership.set_draining, name, False)

    def chance(self, probability):
        self.had_faults |= self.faulty
        return self.faulty and self.random.random() < probability

    # The controller, which may fail between any two of its acts

    def start_controller(self):
        super().start_controller()
        self.heard_at = dict.fromkeys(self.state.nodes, self.now)
        self.check_published()

    def step(self):
        self.decide()
        if self.chance(0.01):
            step.abandon(self.editor, self.feeds)
            return False
        if self.chance(0.003):
            return self.crash()
        self.check_decisions()
        self.store_and_publish()
        if self.state:
            self.check_published()
        return self.state is not None

    def store_and_publish(self):
        self.commit()
        if self.chance(0.003):
            self.crash()
        else:
            step.publish(self.editor, self.feeds)

    def crash(self):
        self.state = None
        self.later(self.random.choice([1, 5, 30]), self.start_controller)
        return False

    # Time, the network and the nodes

    def tick(self):
        self.now += TICK_S
        self.repair(self.now)
        if self.chance(0.03):
            self.inject_fault()
        for node in self.nodes.values():
            node.advance(self.now)
            self.make_traffic(node)
            answers = node.proxy_runs and node.reachable
            since = self.answering_since.get(node.name) or self.now
            self.answering_since[node.name] = since if answers else None
        if self.paused:
            self.heard_at = dict.fromkeys(self.heard_at, self.now)
        elif self.state:
            self.control()
        self.check_ports()

    def control(self):
        self.editor.advance(self.now, self.now)
        due = [entry for entry in self.late if entry[0] <= self.now]
        self.late = [entry for entry in self.late if entry[0] > self.now]
        acts = [lambda e=entry: self.deliver(*e[1:]) for entry in due]
        acts += [
            lambda node=node: self.exchange(node)
            for node in self.nodes.values()
            if node.on and node.agent_runs and node.reachable
        ]
        if self.now % self.settings.proxy_check_interval == 0:
            acts.append(self.check_proxies)
        if self.chance(0.08):
            acts.append(self.operate)
        for act in [*acts, self.settle_agenda]:
            if self.state:
                act()
        if self.state and self.now % 2 == 0:
            uncached = self.state.copy()
            uncached._cache = {}
            require(
                status(uncached, with_output=True) == self.status(), "nothing is stale", "status"
            )
        if self.state and self.now % 10 == 0 and self.editor.agenda.next_at > self.now:
            self.check_nothing_is_stale()
            self.check_nothing_is_missed()

    def exchange(self, node):
        if not self.chance(0.4):
            self.receive_groups(node)
        if not self.chance(0.4):
            self.receive_assignment(node)
        if not self.chance(0.7):
            node.saved = (node.groups, node.applied)
        node.advance(self.now)
        report = node.report(self.now)
        if self.chance(0.15):  # Late, and repeated if it also arrives now.
            self.late.append((self.now + self.random.uniform(0, 6), node.name, report))
        if not self.chance(0.25):
            self.deliver(node.name, report)

    def deliver(self, name, report):
        before = node_report(self.state, name)
        if before is None or before.sequence < report.sequence or before.session != report.session:
            self.heard_at[name] = self.now
        super().deliver(name, report)

    def make_traffic(self, node):
        targets = sorted(addresses(node.groups).items())
        if targets and node.proxy_runs and self.chance(0.3):
            length_s = self.random.choice([0.5, 1, 3, 15])
            node.requests.append((*self.random.choice(targets), self.now + length_s))
        if node.proxy_runs and self.chance(0.01):
            node.old_workers.append((dict(targets), self.now + self.random.uniform(1, 30)))

    def later(self, seconds, repair):
        self.repairs.append((self.now + seconds, repair))

    def repair(self, until):
        due = [repair for at, repair in self.repairs if at <= until]
        self.repairs = [entry for entry in self.repairs if entry[0] > until]
        for repair in due:
            repair()

    def inject_fault(self):
        node = self.random.choice(list(self.nodes.values()))
        seconds = self.random.choice([2, 8, 15, 40])

        def turn(subject, flag, value):
            setattr(subject, flag, value)
            self.later(seconds, lambda: setattr(subject, flag, not value))

        match self.random.randrange(6):
            case 0:
                turn(node, "agent_runs", False)
            case 1:
                turn(node, "reachable", False)
            case 2 if node.on:
                node.power_off()
                # A connection does not outlive its machine, so neither does a report on its way.
                self.late = [entry for entry in self.late if entry[1] != node.name]
                self.later(seconds, node.power_on)
            case 3 if seconds > 3:
                turn(self, "paused", True)
            case 4:
                for each in self.nodes.values():
                    turn(each, "reachable", False)
            case 5 if node.processes:
                node.processes[self.random.choice(sorted(node.processes))].restart(self.now)

    def operate(self):
        pick = self.random.choice
        name, node, count = pick(APPS), pick(sorted(self.nodes)), self.random.randrange(5)
        new = spec(
            self.random.randrange(3),
            env=pick([{}, {"START": "3"}, {"START": "3"}, {"BROKEN": "1"}]),
            replicas=count,
            min_healthy=1,
            drain_timeout=DRAIN_TIMEOUT_S,
            **pick(
                [{}, {}, {"canary": "30%"}, {"max_ongoing_requests": 2}, {"max_unavailable": 1}]
            ),
        )
        function, *arguments = pick(
            [(commands.apply, {name: new})] * 5
            + [(commands.scale, name, count)] * 3
            + [(each, name) for each in (commands.restart, commands.rollback, commands.promote)]
            + [(commands.delete, name), (membership.set_draining, node, pick([True, False, False]))]
        )
        with suppress(Refusal):
            self.command(function, *arguments)
            if function in (commands.apply, commands.scale, commands.delete):
                self.promised.pop(name, None)
                if self.acknowledged:
                    self.promised[name] = None if function is commands.delete else count

    # The rules

    def stored(self, path):
        return parsed(self.store.get(path, "null"))

    def check_published(self):
        rule = "store, then publish"
        published = {
            name
            for group in self.feeds.value("TARGET_GROUPS").values()
            for name, target in group["targets"].items()
            if "node" in target
        }
        replicas = [self.stored(path) for path in self.store if path.startswith("replica/")]
        ready = {r["id"] for r in replicas if r["state"] in lifecycle.READY and r["ports"]}
        require(published <= ready, rule, f"{published - ready} are not stored as ready")
        require(ready <= published, "unknown is not empty", f"{ready - published} are missing")
        for node in self.nodes:
            assignment = self.feeds.value(f"ASSIGNMENT/{node}")
            for key, stage in (("run", lifecycle.STARTED), ("stop", lifecycle.STOPPING)):
                kept = {r["id"] for r in replicas if r["node"] == node and r["state"] in stage}
                require(set(assignment.get(key, ())) == kept, rule, f"{node}: {key} differs")

    def check_nothing_is_stale(self):
        """What is kept from step to step equals what is worked out from the store alone."""
        rule, state = "nothing is stale", self.state
        fresh, feeds = (
            ClusterState(parse_records(self.store), self.settings, self.now, self.now),
            Publisher("", 0),
        )
        fresh.memory = state.copy().memory
        step.publish(Editor(fresh), feeds, everything=True)
        keys = ["TARGET_GROUPS", "NODES", "EVENTS", *(f"TARGET_GROUPS/{app}" for app in APPS)]
        for key in [*keys, *(f"ASSIGNMENT/{node}" for node in self.nodes)]:
            require(self.feeds.value(key) == feeds.value(key), rule, key)
        for name, node in state.nodes.items():
            used = {port for each in fresh.replicas_on(name) for port in each.ports.values()}
            require(state.ports_used(node) == used, rule, f"the ports of {name}")
            require(room_on(state, name) == room_on(fresh, name), rule, f"the room on {name}")

    def check_nothing_is_missed(self):
        state = self.state
        if UNMET.all(state) and not all(
            heard(state, name) or silent(state, name) for name in state.nodes
        ):
            return  # A pause has excused a silence, which need not wake an app that waits for room.
        self.editor.wakeups.everything()
        step.decide(self.editor)
        require(not self.editor.writes(), "events wake the loop", self.editor.writes())
        step.publish(self.editor, self.feeds)

    def check_promises(self):
        for name, count in self.promised.items():
            app = self.stored(f"app/{name}")
            require((app and app["spec"]["replicas"]) == count, "store, then publish", name)

    def check_decisions(self):
        for old, new in self.editor.net_edits().values():
            if isinstance(new, NodeRecord) and new.lost and not old.lost:
                self.check_loss(new.name)
            elif isinstance(new, ReplicaRecord) and not new.active:
                if old is None or old.active:
                    self.retired_at[new.id] = self.now
                if new.state not in lifecycle.DRAINING and (
                    old is None or old.started or old.state in lifecycle.DRAINING
                ):
                    self.check_signal(new, old and old.dismissed)

    def check_loss(self, name):
        rule, timeout_s = "unknown is not empty", self.settings.node_timeout
        silence = {node: self.now - at for node, at in self.heard_at.items()}
        require(silence[name] >= timeout_s - TICK_S, rule, f"{name} was lost too soon")
        require(min(silence.values()) < timeout_s, rule, f"{name} was lost while none reported")

    def check_signal(self, replica, dismissed):
        if not dismissed and self.now >= self.retired_at[replica.id] + replica.drain_timeout_s:
            return
        for name, node in self.nodes.items():
            # A proxy that has only just come back cannot yet be known to be live.
            since = self.answering_since.get(name)
            if (
                node.proxy_runs
                and since
                and self.now - since > 2 * self.settings.proxy_check_interval
            ):
                # A proxy without an agent keeps its targets, and can only say which it is using.
                asked = dismissed and not heard(self.state, name)
                used = (node.last_statistics if asked else node.uses()) & {*replica.addresses}
                require(not used, "received is not applied", f"{name} still uses {replica.id}")

    def check_ports(self):
        listening = {}
        for node in self.nodes.values():
            for name, process in node.processes.items():
                if process.ends_at is None or self.now < process.ends_at:
                    address = f"{node.facts.address}:{process.order['ports']['http']}"
                    require(address not in listening, "a port has one use", f"{name} at {address}")
                    listening[address] = process.order["app"]
        for name, node in self.nodes.items():
            for address, app in node.may_send_to():
                found = listening.get(address, app)
                require(found == app, "a port never leads to the wrong app", f"{name}: {address}")
        self.check_promises()

    def check_converged(self):
        found, rule = self.status(), "it converges"
        running = {name for node in self.nodes.values() for name in node.processes}
        require(running == self.state.replicas.keys(), rule, "processes and records differ")
        require(not self.state.quarantined_ports, rule, "a port is held")
        paths = {record.path for record in self.state.records()}
        require(self.state.stamps.keys() <= paths, rule, "a stamp is left over")
        for name, app in found.apps.items():
            states = [replica.state for replica in app.replicas.values()]
            extra = app.state == "CANARY" and len(states) == app.desired + 1
            require(states == ["RUNNING"] * (app.desired + extra), rule, f"{name}: {app}")
        for name, node in found.nodes.items():
            require((node.state, node.proxy.state) == ("ALIVE", "HEALTHY"), rule, f"{name}: {node}")
