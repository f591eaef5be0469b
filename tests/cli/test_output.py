"""What users and replicas wrote stays text on a terminal."""

import json
import unicodedata

from hypothesis import given, settings
from hypothesis import strategies as st

from towpath.cli.commands.status import show_status
from towpath.cli.output import harmless, say_json, say_table
from towpath.wire.status import Status


@settings(derandomize=True)
@given(st.text(st.characters(max_codepoint=0xA0) | st.characters()))
def test_no_text_keeps_a_control_character_or_starts_a_line(text):
    shown = harmless(text)
    assert {c for c in shown if unicodedata.category(c) in ("Cc", "Cs")} <= {"\t", "\n"}
    assert all(line.startswith("    ") for line in shown.splitlines()[1:])


def test_colours_go_and_other_escapes_are_spelled_out():
    assert harmless("\x1b[1;31mgrüß [bold]\x1b[0m\r\n") == "grüß [bold]"
    assert harmless("\x1b]0;title\a\r\x9b\u202e") == "\\x1b]0;title\\x07\\r\\x9b\\u202e"


def test_json_stays_exact_and_printable(capsys):
    say_json(["\x1b[2J\x7f\x9b"], indent=None)
    line = capsys.readouterr().out.removesuffix("\n")
    assert line.isprintable()
    assert json.loads(line) == ["\x1b[2J\x7f\x9b"]


def test_a_table_has_one_line_per_row_and_no_empty_column(capsys):
    rows = [{"A": "one\ntwo", "B": None, "C": 0}, {"A": "x", "B": "", "C": None}]
    say_table(rows)
    assert capsys.readouterr().out.splitlines() == [
        "A            C",
        "one     two  0",
        "x            -",
    ]


def test_status_explains_waits_and_compares_revisions(capsys):
    replica = {"node": "n1", "state": "RUNNING", "pid": 7, "port": 30000, "revision": 1}
    app = {
        "state": "CANARY",
        "desired": 2,
        "message": "no room: 1 GPU short",
        "notes": ["all on one node"],
        "replicas": {"a-1": replica, "a-2": replica | {"state": "BACKOFF", "message": "\x1bc"}},
        "revisions": {1: {"role": "stable"}, 2: {"role": "canary", "requests": 9, "errors": 3}},
    }
    show_status(Status(cluster="c", state="RUNNING", time=0, apps={"a": app}, nodes={}))
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert {
        "a CANARY 1/2 0 0 0 0",
        "a: no room: 1 GPU short",
        "a: all on one node",
        "a 2 canary 0 9 100.0% 3",
        "a-2: \\x1bc",
        "No nodes yet; start one with `towpath agent`.",
    } <= set(lines)
