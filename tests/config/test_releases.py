"""A field that came after the first release is never sent until it is used."""

import pytest

from towpath.config.app import AppSpec, RunSpec, Strict
from towpath.config.releases import added_fields_in_use, added_in
from towpath.config.units import Duration

FIRST_RUN_FIELDS = {
    *("command", "targets", "cwd", "env", "env_file", "protocols", "health"),
    *("gpus", "cpus", "memory"),
}
FIRST_APP_FIELDS = FIRST_RUN_FIELDS | {
    *("route", "hosts", "strip_prefix", "replicas", "node_labels", "info", "balance", "busy_at"),
    *("max_ongoing_requests", "max_queued_requests", "max_surge", "max_unavailable", "canary"),
    *("min_healthy", "start_timeout", "unhealthy_after", "drain_timeout", "stop_timeout"),
}


def test_a_plain_spec_has_only_the_fields_of_the_first_release():
    spec = AppSpec(command="server")
    assert spec.model_dump().keys() == FIRST_APP_FIELDS
    assert spec.run.model_dump().keys() == FIRST_RUN_FIELDS
    assert spec.later_features() == RunSpec(command="server").later_features() == {}


def test_a_later_field_is_sent_and_named_only_when_it_differs_from_its_default():
    class Spec(Strict):
        patience: Duration = added_in(3, 30, le=100)

    assert Spec(patience="30s").model_dump() == added_fields_in_use(Spec(patience="30s")) == {}
    assert Spec.model_validate(Spec(patience="1m").model_dump()).patience == 60
    assert added_fields_in_use(Spec(patience="1m")) == {"patience": 3}


def test_prefix_is_the_default_with_models_and_so_needs_the_release_that_has_them():
    spec = AppSpec(command="server", models=["m"])
    assert (spec.balance, spec.later_features()) == ("prefix", {"models": 2})
    chosen = AppSpec(command="server", models=["m"], balance="least_requests")
    assert AppSpec.model_validate(chosen.model_dump()).balance == "least_requests"
    with pytest.raises(ValueError, match="give the app models"):
        AppSpec(command="server", balance="prefix")
