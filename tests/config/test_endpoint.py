"""Names of models and origins of browsers, as users write them."""

import pytest

from towpath.config.app_file import read_app_file
from towpath.config.errors import ConfigError
from towpath.config.settings import ControllerSettings
from towpath.config.sources import load_settings


def read(tmp_path, text):
    path = tmp_path / "apps.yaml"
    path.write_text(f"apps:\n{text}")
    return read_app_file(path)[0].apps


def test_a_model_name_is_any_text_as_typed(tmp_path):
    apps = read(tmp_path, "  a: {command: x, models: [3.10, 'q:8b/é |#', 3.10], served_model: no}")
    assert (apps["a"].models, apps["a"].served_model) == (["3.10", "q:8b/é |#"], "no")


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (f"  a: {{command: x, models: [{'é' * 129}]}}", "longer than 256 bytes"),
        ("  a: {command: x, models: ['']}", "apps.a.models"),
        ("  a: {command: x, models: [m], protocols: [grpc]}", "add http to protocols"),
        (
            "  a: {command: x, models: [m]}\n  b: {command: x, models: [m]}",
            "apps.yaml:3: apps.b.models: 'm' is already a model of a, on line 2",
        ),
    ],
)
def test_a_mistake_in_models_is_named(tmp_path, text, complaint):
    with pytest.raises(ConfigError, match=complaint):
        read(tmp_path, text)


def test_origins_are_written_as_a_browser_sends_them():
    def origins(text):
        return load_settings(
            ControllerSettings, {"gateway_origins": text}, {}, None
        ).gateway_origins

    written = "HTTPS://Chat.example:443/,http://localhost:3000,*"
    assert origins(written) == ["https://chat.example", "http://localhost:3000", "*"]
    with pytest.raises(ConfigError, match="is not an origin"):
        origins("chat.example")
