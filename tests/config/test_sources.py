"""Settings from flags, variables and a config file."""

from pathlib import Path

import pytest

from towpath.config.errors import ConfigError
from towpath.config.settings import AgentSettings, ControllerSettings
from towpath.config.sources import load_settings
from towpath.config.up import UpSettings


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("etc").mkdir()

    def load(text=None, model=AgentSettings, flags=None, **environ):
        if text is not None:
            Path("etc/t.yaml").write_text(text)
        config = None if text is None else Path("etc/t.yaml")
        return load_settings(model, flags or {}, environ, config)

    return load


def test_a_flag_beats_a_variable_which_beats_the_file(load):
    settings = load(
        "node: file\nzone: file\nhttp-port: 81\n",
        flags={"node": "flag"},
        TOWPATH_NODE="variable",
        TOWPATH_ZONE="variable",
        TOWPATH_HTTP_PORT="",
    )
    assert (settings.node, settings.zone, settings.http_port) == ("flag", "variable", 81)


@pytest.mark.parametrize(
    "source",
    [
        {"flags": {"controller": ("a:1,", "b:2/"), "label": ("x=1.0", "y=a=b"), "gpus": ("0,1",)}},
        {"TOWPATH_CONTROLLER": "a:1, b:2", "TOWPATH_LABEL": "x=1.0,y=a=b", "TOWPATH_GPUS": "0,1"},
        {"text": "controller: [a:1, b:2]\nlabel: {x: 1.0, y: a=b}\ngpus: [0, 1]\n"},
        {"text": "controller: a:1,b:2\nlabel: [x=1.0, y=a=b]\ngpus: 0,1\n"},
    ],
)
def test_lists_and_labels_mean_the_same_from_every_source(load, source):
    settings = load(**source)
    assert settings.controller == ["http://a:1", "http://b:2"]
    assert settings.label == {"x": "1.0", "y": "a=b"}
    assert settings.gpus == ["0", "1"]


def test_no_gpus_differs_from_not_saying(load):
    assert load(flags={"gpus": ("none",)}).gpus == []
    assert load().gpus is None


def test_a_file_of_comments_changes_nothing(load):
    assert load("# node: a\n") == load("label:\n  # a: b\nhttp_port:\n") == load()


def test_paths_start_from_where_they_were_written(load, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    settings = load("tls_cert: [a.pem, /b.pem]\nca_file: ~/ca.pem\n", flags={"state_dir": "s"})
    assert settings.tls_cert == [tmp_path / "etc/a.pem", Path("/b.pem")]
    assert (settings.ca_file, settings.state_dir) == (Path("/home/me/ca.pem"), tmp_path / "s")


@pytest.mark.parametrize(
    ("source", "start"),
    [
        ({"flags": {"http_port": "x"}}, "--http-port: http_port: must be a whole number"),
        ({"flags": {"label": ("x",)}}, "--label: label: 'x' has no value"),
        ({"flags": {"label": ("x=1", "x=2")}}, "--label: label.x: is given twice"),
        ({"flags": {"state_dir": ""}}, "--state-dir: state_dir: '' is not a path"),
        ({"TOWPATH_HEAD": "maybe"}, "TOWPATH_HEAD: head: must be true or false"),
        ({"TOWPATH_ADDRESS": "here"}, "TOWPATH_ADDRESS: address: 'here' is not an IP address"),
        ({"text": "\nzoen: a"}, "etc/t.yaml:2: zoen: unknown field; did you mean zone?"),
        ({"text": "http_port: 1\nhttp-port: 2"}, "etc/t.yaml:2: http-port: is given twice"),
        ({"text": "node=a"}, "etc/t.yaml:1: must be a mapping of settings"),
        (
            {"text": "node_timeout: 1s", "model": ControllerSettings},
            "node_timeout must be at least three times report_interval",
        ),
        (
            {"text": "log_file_size: 1", "model": ControllerSettings},
            "etc/t.yaml:1: log_file_size: must be at least 4096",
        ),
    ],
)
def test_a_bad_setting_names_where_it_came_from(load, source, start):
    with pytest.raises(ConfigError) as caught:
        load(**source)
    assert str(caught.value).startswith(start)


def test_up_gives_each_daemon_its_share(load):
    settings = load("zone: z\nqueue_timeout: 5s\ncontroller: elsewhere:1\n", UpSettings)
    agent = settings.for_agent("http://here:1", "secret")
    assert (agent.zone, agent.controller, agent.token) == ("z", ["http://here:1"], "secret")
    assert (agent.agent_port, agent.peer_port) == (0, 0)
    assert settings.for_controller().cluster_settings.queue_timeout == 5


@pytest.mark.parametrize("url", ["http://u:p@a:7400", "a..b:7400", "a:99999", "http://"])
def test_a_controller_url_that_cannot_be_asked_is_refused_at_the_start(load, url):
    with pytest.raises(ConfigError, match="is not a controller URL"):
        load(TOWPATH_CONTROLLER=url)


def test_a_host_that_cannot_be_looked_up_is_refused_at_the_start(load):
    with pytest.raises(ConfigError, match="is not an address"):
        load(model=ControllerSettings, TOWPATH_LISTEN="a..b:7400")
