"""Reading a sample drops nothing, and every format has a sample.

Readers ignore unknown members, so a renamed field would otherwise be lost without an error.
"""

import json
from pathlib import Path

import pytest

from tests.formats.stores import lost
from towpath.agent.link import credentials, state_file
from towpath.agent.processes import record
from towpath.agent.replicas.preparations import SavedPreparation
from towpath.agent.replicas.saved import SavedReplica
from towpath.agent.supplies.copies import Seal
from towpath.agent.supplies.links import SavedLinks
from towpath.agent.supplies.secrets import SavedSecrets
from towpath.controller import backup
from towpath.controller.state import formats, records
from towpath.gateway import files
from towpath.spec.run import RunSpec

HERE = Path(__file__).parent
BACKUPS = sorted(HERE.glob("*/cluster.backup"))
# For each kind of file: its model, the member that has its version, and the newest version.
FILES = {
    "agent.json": (state_file.SavedState, "format", state_file.FORMAT),
    "credentials.json": (credentials.SavedCredentials, "format", credentials.FORMAT),
    "replica.json": (SavedReplica, "version", record.VERSION),
    "preparation.json": (SavedPreparation, "version", record.VERSION),
    "secrets.json": (SavedSecrets, "format", 1),
    "links.json": (SavedLinks, "format", 1),
    "seal.json": (Seal, "format", 1),
} | {
    f"gateway-{name}.json": (model, "format", model.model_fields["format"].default)
    for name, model in [
        ("config", files.Config),
        ("other-nodes", files.OtherNodes),
        ("worker", files.SavedWorker),
    ]
}


def records_in(path):
    return {key: json.loads(text) for key, text in json.loads(path.read_bytes())["records"].items()}


@pytest.mark.parametrize("path", BACKUPS, ids=lambda path: path.parent.name)
def test_records_keep_every_member(path):
    kept = {each.path: json.loads(each.text()) for each in backup.read_backup(path.read_bytes())}
    became_state = ("/stage", "/sleep", "/ready", "/served", "/moving")
    missing = lost(records_in(path), kept)
    assert [
        p for p in missing if not (p.startswith("/replica/") and p.endswith(became_state))
    ] == []


@pytest.mark.parametrize(
    ("members", "state"),
    [
        ({"stage": "queued"}, "QUEUED"),
        ({"stage": "queued", "sleep": "asleep"}, "QUEUED_TO_WAKE"),
        ({"stage": "wanted"}, "STARTING"),
        ({"stage": "wanted", "served": True}, "UNREADY"),
        ({"stage": "wanted", "served": True, "ready": True}, "READY"),
        ({"stage": "wanted", "served": True, "ready": True, "moving": True}, "MOVING"),
        ({"stage": "wanted", "sleep": "waking"}, "WAKING"),
        ({"stage": "draining", "served": True}, "DRAINING"),
        ({"stage": "draining", "sleep": "due"}, "DRAINING_TO_SLEEP"),
        ({"stage": "sleeping", "sleep": "due"}, "FALLING_ASLEEP"),
        ({"stage": "sleeping", "sleep": "asleep"}, "ASLEEP"),
        ({"stage": "stopping"}, "STOPPING_UNUSED"),
        ({"stage": "stopping", "served": True}, "STOPPING"),
        ({"stage": "stopping", "sleep": "asleep"}, "STOPPING_ASLEEP"),
    ],
)
def test_a_replicas_five_members_become_one_state(members, state):
    stored = records_in(HERE / "1" / "cluster.backup")
    key = min(key for key in stored if key.startswith("replica/"))
    stored[key] |= {"ready": False, "served": False, "moving": False} | members
    parsed = formats.parse_records({key: json.dumps(value) for key, value in stored.items()})
    assert next(each for each in parsed if each.path == key).state.name == state


def test_every_kind_of_record_and_every_format_has_a_sample():
    samples = [records_in(path) for path in BACKUPS]
    tables = {key.partition("/")[0] for sample in samples for key in sample}
    assert tables == {kind.TABLE for kind in records.Record.__subclasses__()}
    found = {sample["cluster/self"]["format"] for sample in samples}
    assert found == set(range(1, formats.FORMAT + 1))


@pytest.mark.parametrize("name", FILES)
def test_each_version_of_a_nodes_file_has_a_sample_that_keeps_every_member(name):
    model, member, newest = FILES[name]
    samples = {path: json.loads(path.read_bytes()) for path in HERE.glob(f"*/{name}")}
    assert {stored[member] for stored in samples.values()} == set(range(1, newest + 1))
    for path, stored in samples.items():
        if issubclass(model, record.Record):
            loaded = model.load(path)
            stored |= {member: newest, **stored.pop("report", {})}  # What the migration moves.
        else:
            loaded = model.model_validate_json(path.read_bytes())
        assert lost(stored, with_defaults(json.loads(loaded.model_dump_json()))) == []


def with_defaults(value):
    """An order's `run` is written without the members that have their default."""
    if not isinstance(value, dict):
        return value
    if "revision" in value and "run" in value:
        return value | {"run": RunSpec(**value["run"]).model_dump(mode="json")}
    return {key: with_defaults(member) for key, member in value.items()}
