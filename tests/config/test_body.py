"""JSON request bodies."""

import pytest

from towpath.config.app import AppFile, AppInput
from towpath.config.body import parse_body
from towpath.config.errors import ConfigError


def test_numbers_are_text_in_env_and_numbers_elsewhere():
    spec = parse_body(
        AppInput,
        b'\xef\xbb\xbf{"command": ["sleep", 1.0], "replicas": 2, "strip_prefix": false,'
        b' "env": {"A": 1.10, "B": true, "C": 1e3, "D": -0}}',
    )
    assert spec.env == {"A": "1.10", "B": "true", "C": "1e3", "D": "-0"}
    assert (spec.command, spec.replicas, spec.strip_prefix) == (["sleep", "1.0"], 2, False)


def test_what_the_api_prints_it_also_takes():
    spec = AppInput(command="x", replicas={"max": 3}, canary="2.5%", memory="1.5GiB", gpus=0.5)
    assert parse_body(AppInput, spec.model_dump_json().encode()) == spec


@pytest.mark.parametrize(
    ("body", "field", "words"),
    [
        (b'{"apps": {"a": {"comand": "x"}}}', "apps.a.comand", "did you mean command?"),
        (b'{"apps": {"a": {"command": [{}]}}}', "apps.a.command.0", "must be text"),
        (b'{"apps": {"a": {"command": "x", "replicas": -1}}}', "apps.a.replicas", "at least 0"),
        (b'{"apps": {"a": {"command": "x", "gpus": NaN}}}', "apps.a.gpus", "finite"),
        (b'{"apps": {"a": {"command": "\\ud800"}}}', "apps.a.command", "not valid Unicode"),
        (b'{"apps": {"a": {}, "a": {}}}', "apps.a", "given twice"),
        (b'{"apps": {}, "\\u001b[2J": 1}', "'\\x1b[2J'", "unknown field"),
        (b"{}", "apps", "is missing"),
        (b"[]", None, "must be a mapping"),
        (b"", None, "not valid JSON at line 1, column 1"),
        (b"\xff", None, "not UTF-8"),
        (b"[" * 1_000_000, None, "nested over 16 levels"),
    ],
    ids=range(12),
)
def test_a_bad_body_names_its_field(body, field, words):
    with pytest.raises(ConfigError) as caught:
        parse_body(AppFile, body)
    assert caught.value.field == field
    assert words in str(caught.value)
