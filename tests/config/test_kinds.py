"""Fields that make no sense together."""

import pytest

from towpath.config.app import AppInput
from towpath.config.errors import ConfigError
from towpath.config.validation import validate


@pytest.mark.parametrize(
    ("fields", "problem"),
    [
        ({"kind": "worker", "route": "/a"}, "route means nothing for a worker"),
        ({"kind": "worker", "replicas": {"max": 2}}, "no requests to autoscale by"),
        ({"kind": "job", "replicas": 2}, "replicas means nothing for a job"),
        ({"schedule": "0 3 * * *"}, "schedule means nothing for a server"),
        ({"kind": "job", "schedule": "at three"}, "no cron schedule"),
        ({"kind": "job", "timezone": "../Berlin"}, "no time zone"),
        ({"internal": True, "hosts": ["a.test"]}, "internal app public"),
        ({"source": ".", "cwd": "../other"}, "a folder inside"),
        ({"secrets": ["A"], "env": {"A": "1"}}, "A is in two of"),
    ],
)
def test_the_error_names_the_field(fields, problem):
    with pytest.raises(ConfigError, match=problem):
        validate(AppInput, {"command": "x", **fields})


@pytest.mark.parametrize("kind", ["server", "worker", "job"])
def test_a_spec_can_be_applied_as_the_api_gives_it(kind):
    spec = validate(AppInput, {"command": "x", "kind": kind}).to_spec()
    assert validate(AppInput, spec.model_dump(mode="json", exclude_none=True)).to_spec() == spec
