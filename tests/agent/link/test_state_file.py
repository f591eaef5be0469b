import json

import pytest

from towpath.agent.link.membership import Membership
from towpath.agent.link.state_file import FORMAT, Identity, SavedState, StateFile, load
from towpath.agent.link.view import View
from towpath.agent.proxy.routes import Routing
from towpath.system.errors import DaemonError

STATE = SavedState(
    format=FORMAT,
    identity=Identity(agent_id="id", node="n1", address="10.0.0.1", agent_port=1, peer_port=2),
    cluster="ours",
    term=3,
    cursor="c1",
    groups={},
    nodes={},
    assignment=None,
    home_terms={"chat": 2},
)
TEXT = STATE.model_dump_json()


async def test_the_cursor_counts_as_saved_only_once_a_write_has_succeeded(tmp_path):
    path = tmp_path / "missing" / "agent.json"
    view = View(Membership("ours", 3), Routing({"chat": 2}))
    view.cursor = "c0"
    file = StateFile(path, STATE.identity, view)
    view.cursor = "c1"
    file.changed()
    await file.flush()
    assert file.cursor == "c0"
    assert "No such file" in file.trouble.sentence
    path.parent.mkdir()
    await file.flush()
    assert (file.cursor, file.trouble.sentence) == ("c1", None)
    assert load(path) == STATE
    assert path.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize(
    "text", ["", "{}", "null", "\0" * 64, TEXT[:-9], TEXT.replace('"groups"', '"grouqs"')]
)
def test_damaged_state_is_not_taken_for_none(tmp_path, text):
    path = tmp_path / "agent.json"
    assert load(path) is None
    path.write_text(text)
    with pytest.raises(DaemonError, match="is damaged"):
        load(path)


def test_state_of_a_newer_release_is_refused(tmp_path):
    path = tmp_path / "agent.json"
    path.write_text(json.dumps({"format": FORMAT + 1}))
    with pytest.raises(DaemonError, match="newer Towpath"):
        load(path)
