"""Reading a sample drops nothing, and every format has a sample.

Readers ignore unknown members, so a renamed field would otherwise be lost without an error.
"""

import json
from pathlib import Path

import pytest

from tests.formats.stores import lost
from towpath.agent.link import state_file
from towpath.agent.replicas import preparation, saved
from towpath.controller import backup
from towpath.controller.state import formats, records
from towpath.gateway import files

HERE = Path(__file__).parent
BACKUPS = sorted(HERE.glob("*/cluster.backup"))
# For each kind of file: its model, the member that has its version, and the newest version.
FILES = {
    "agent.json": (state_file.SavedState, "format", state_file.FORMAT),
    "replica.json": (saved.SavedReplica, "version", saved.VERSION),
    "preparation.json": (preparation.SavedPreparation, "version", preparation.VERSION),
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
    assert lost(records_in(path), kept) == []


def test_every_kind_of_record_and_every_format_has_a_sample():
    samples = [records_in(path) for path in BACKUPS]
    tables = {key.partition("/")[0] for sample in samples for key in sample}
    assert tables == {kind.TABLE for kind in records.Record.__subclasses__()}
    found = {sample["cluster/self"]["format"] for sample in samples}
    assert found == set(range(1, formats.FORMAT + 1))


@pytest.mark.parametrize("name", FILES)
def test_each_version_of_a_nodes_file_has_a_sample_that_keeps_every_member(name):
    model, member, newest = FILES[name]
    samples = [path.read_bytes() for path in HERE.glob(f"*/{name}")]
    assert {json.loads(data)[member] for data in samples} == set(range(1, newest + 1))
    for data in samples:
        kept = json.loads(model.model_validate_json(data).model_dump_json())
        assert lost(json.loads(data), kept) == []
