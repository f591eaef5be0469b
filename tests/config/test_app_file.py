"""What the reader makes of app files, good and bad."""

import json
from pathlib import Path

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from ruamel.yaml import YAML

from towpath.config.app_file import app_file_schema, read_app_file
from towpath.config.errors import ConfigError

CLEAN = """\
apps:
  chat:
    command: |
      serve --port $PORT
      echo done
    hosts: [chat.example.com]
    replicas: {min: 0, max: 8, idle_after: 5m}
    env:
      GREETING: grüß dich
      VERSION: 1.10
  legacy:
    route: /old
    targets: [127.0.0.1:8080]
"""
CLEAN_JSON = """\
{"apps": {
  "chat": {
    "command": "serve --port $PORT\\necho done\\n",
    "hosts": ["chat.example.com"],
    "replicas": {"min": 0, "max": 8, "idle_after": "5m"},
    "env": {"GREETING": "grüß dich", "VERSION": 1.10}
  },
  "legacy": {"route": "/old", "targets": ["127.0.0.1:8080"]}
}}
"""


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(content, name="apps.yaml"):
        Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_app_file(Path(name))[0].apps

    return read


@pytest.fixture
def refusal(read):
    def refusal(content, name="apps.yaml"):
        with pytest.raises(ConfigError) as caught:
            read(content, name)
        assert "\n" not in str(caught.value)
        assert len(str(caught.value)) < 500
        return str(caught.value)

    return refusal


def app(*lines):
    """The first of these lines is line 4."""
    return "apps:\n  a:\n    command: x\n" + "".join(f"    {line}\n" for line in lines)


def test_a_clean_file_is_read(read):
    chat = read(CLEAN)["chat"]
    assert chat.command == "serve --port $PORT\necho done\n"
    assert (chat.replicas.min, chat.replicas.max, chat.replicas.idle_after) == (0, 8, 300)
    assert chat.env == {"GREETING": "grüß dich", "VERSION": "1.10"}


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text,
        lambda text: "\ufeff" + text,
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: "\ufeff\r\n\r\n" + text.replace("\n", "\r\n") + "\r\n  \r\n",
        lambda text: text.rstrip("\n"),
    ],
)
@pytest.mark.parametrize(
    ("text", "name"),
    [
        (CLEAN, "apps.yaml"),
        (f"# Apps\n---\n{CLEAN}...\n---\n", "apps.yml"),
        (CLEAN_JSON, "apps.json"),
        (CLEAN_JSON.replace("  ", "\t"), "APPS.JSON"),
        (CLEAN_JSON.replace("  ", "\t"), "apps"),
    ],
)
def test_files_as_people_save_them_mean_the_same(read, save, text, name):
    assert read(save(text), name) == read(CLEAN)


@pytest.mark.parametrize(
    "typed",
    [
        *("no", "on", "True", "010", "0x1F", "1_000", "1.10", "1e3", ".inf", "12:30", "+1"),
        *("2024-01-01", "null", "~", "", "$HOME/${USER}", "=", "99999999999999999999999"),
    ],
)
def test_env_values_stay_as_typed(read, typed):
    assert read(app("env:", f"  A: {typed}"))["a"].env == {"A": typed}


def test_arguments_and_labels_stay_as_typed_and_null_elsewhere_is_the_default(read):
    spec = read(
        "apps:\n  env:\n    command: [run, 1.50, true, null]\n    node_labels: {gpu: yes}\n"
        "    route: null\n    health:\n    env:\n    hosts:\n"
    )["env"]
    assert spec.command == ["run", "1.50", "true", "null"]
    assert spec.node_labels == {"gpu": "yes"}
    assert (spec.route, spec.health, spec.env, spec.hosts) == (None, None, {}, [])


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.text(st.characters(codec="utf-8", exclude_characters="\0"), max_size=30))
def test_any_text_survives_both_formats(tmp_path_factory, value):
    document = {"apps": {"a": {"command": "x", "env": {"A": value}}}}
    directory = tmp_path_factory.mktemp("any")
    (directory / "a.json").write_text(json.dumps(document))
    quoted = "".join(f"\\U{ord(character):08x}" for character in value)
    (directory / "a.yaml").write_text(app(f'env: {{A: "{quoted}"}}'))
    for path in directory.iterdir():
        assert read_app_file(path)[0].apps["a"].env == {"A": value}


@settings(derandomize=True, max_examples=300, deadline=None)
@given(
    st.integers(0, len(CLEAN)),
    st.integers(0, 12),
    st.text("{}[]:,-&*!?|>'\"#%<\\\t\n a0", max_size=4),
    st.sampled_from([(CLEAN, "a.yaml"), (CLEAN_JSON, "a.json")]),
)
def test_a_damaged_file_is_read_or_refused_with_its_line(tmp_path_factory, at, cut, junk, sample):
    text, name = sample
    path = tmp_path_factory.getbasetemp() / name
    path.write_text(text[:at] + junk + text[at + cut :])
    try:
        assert read_app_file(path)[0].apps is not None
    except ConfigError as error:
        assert str(error).removeprefix(f"{path}:")[0].isdigit()


def test_anchors_share_fields_and_own_fields_win(read):
    apps = read(
        "x-base: &base {command: x, replicas: 2, env: {A: null}}\n"
        "x-gpu: &gpu {gpus: 1, replicas: 9}\n"
        "apps:\n  a: *base\n  b:\n    command: y\n    <<: [*base, *gpu]\n"
    )
    assert (apps["a"].command, apps["a"].replicas, apps["a"].env) == ("x", 2, {"A": "null"})
    assert (apps["b"].command, apps["b"].replicas, apps["b"].gpus) == ("y", 2, 1)


@pytest.mark.parametrize(
    ("content", "start"),
    [
        (app("replica: 2"), "4: apps.a.replica: unknown field; did you mean replicas?"),
        (app("healthcheck: /h"), "4: apps.a.healthcheck: unknown field; did you mean health?"),
        (app("replicas:", "  mx: 3"), "5: apps.a.replicas.mx: unknown field; did you mean max?"),
        (app("replicas:", "  min: 3"), "4: apps.a.replicas.max: is missing"),
        (app("replicas: two"), "4: apps.a.replicas: must be a whole number, not 'two'"),
        (app("replicas: true"), "4: apps.a.replicas: must be a whole number"),
        (app("replicas: 1001"), "4: apps.a.replicas: must be at most 1000"),
        (app("replicas:"), "4: apps.a.replicas: has no value"),
        (app("balance: modle"), "4: apps.a.balance: must be 'least_requests', 'local_first', "),
        (app("memory: 2,5GiB"), "4: apps.a.memory: '2,5GiB' is not a size"),
        (app("gpus: 0,5"), "4: apps.a.gpus: must be a number like 2 or 0.5"),
        (app("drain_timeout: soon"), "4: apps.a.drain_timeout: 'soon' is not a duration"),
        (app("hosts:", "- ok.com", "- http://x"), "6: apps.a.hosts.1: 'http://x' is not allowed"),
        (app("hosts: ok.com"), "4: apps.a.hosts: must be a list"),
        (app("route: /-/x"), "4: apps.a.route: /-/ is reserved"),
        (app("env:", "  A: 1", "  PORT: 2"), "6: apps.a.env.PORT: Towpath sets PORT"),
        (app("env: {A: [1]}"), "4: apps.a.env.A: must be text, not a list"),
        (app("env: {A: !secret x}"), "4: apps.a.env.A: starts with !"),
        (app("env: {A: *.txt}"), "4: apps.a.env.A: starts with *"),
        (app("env: &e {A: *e}"), "4: apps.a.env.A: starts with *"),
        (app("env: {{A}}"), "4: apps.a.env: has a key that is not text"),
        (app("<<: 3"), "4: apps.a: << can only merge"),
        (app("", "command: y"), "5: apps.a.command: is given twice, first on line 3"),
        (app() + "  a: {command: y}\n", "4: apps.a: is given twice, first on line 2"),
        (app() + "  b:\n    command: y\n    route: /a/\n", "6: apps.b.route: /a is already"),
        (app("targets: [127.0.0.1:1]"), "2: apps.a: command cannot go with targets"),
        (app() + "  replicas: 2\n", "4: apps.replicas: is a field of an app; indent it"),
        ("# Mine\na:\n  command: x\n", "2: a: is an app; indent it under a line that says apps:"),
        (app() + "\treplicas: 2\n", "4: is not valid YAML at column 1"),
        ("```yaml\n" + app(), "1: is not valid YAML at column 1"),
        (app("health: a: b"), "4: is not valid YAML at column 14"),
        (app('cwd: "open', "route: /x"), "4: is not valid YAML at column 10"),
        (app("cwd: \x1b[0m"), "4: has the control character '\\x1b'"),
        (app('cwd: "\\Uffffffff"'), "4: is not valid YAML"),
        (app() + "---\napps: {}\n", "5: a second document"),
        (app("cwd: é").encode("latin-1"), "4: is not UTF-8"),
        ("apps:\n  a b: {command: x}\n", "2: apps.a b: 'a b' is not allowed"),
        ("apps:\n  a:\n    command:\n    - x\n    - {y: z}\n", "5: apps.a.command.1: must be text"),
        ("macros: {}\nmodels:\n  a: {cmd: x}\n", "2: models: is in llama-swap's format"),
        ("apps:\n  a:\n    cmd: x\n", "3: apps.a.cmd: unknown field; write `command` instead"),
        ("app: {}", "1: app: unknown field; did you mean apps?"),
        ("- a", "1: the document must be a mapping"),
        ("apps:", "1: apps: has no value"),
        ("# nothing\n", "1: the document is empty"),
    ],
)
def test_a_mistake_is_named_with_its_line_and_field(refusal, content, start):
    assert refusal(content).startswith(f"apps.yaml:{start}")


@pytest.mark.parametrize(
    ("old", "new", "start"),
    [
        ('"hosts"', '"host"', "4: apps.chat.host: unknown field; did you mean hosts?"),
        ('"max": 8, ', "", "5: apps.chat.replicas.max: is missing"),
        ('.com"]', '.com",\n"[a,\\"]"]', "5: apps.chat.hosts.1:"),
        ('"env"', '"hosts"', "6: apps.chat.hosts: is given twice"),
        ('"legacy"', '"chat"', "8: apps.chat: is given twice"),
        ('8080"]', '8080",]', "8: is not valid JSON"),
        ("1.10", "null", "6: apps.chat.env.VERSION: has no value"),
    ],
)
def test_a_mistake_in_json_is_named_likewise(refusal, old, new, start):
    assert refusal(CLEAN_JSON.replace(old, new), "apps.json").startswith(f"apps.json:{start}")


def test_white_space_that_only_looks_right_is_named(refusal):
    assert "replace the tab" in refusal(app() + "\troute: /a\n")
    assert "no-break space on line 5" in refusal(app("env:", "  A:\xa01", "  B: 2"))
    assert "no-break space on line 4" in refusal(app("prepare:\xa0fetch", "port: 80"))
    assert "has no-break spaces" in refusal(app().replace("  ", "\xa0\xa0"))


def test_one_route_may_serve_different_hosts(read):
    apps = read("apps:\n  a: {command: x, hosts: [a.com]}\n  b: {command: x, hosts: [b.com]}\n")
    assert [app.to_spec().claims(name) for name, app in apps.items()] == [["a.com/"], ["b.com/"]]


def test_an_error_does_not_repeat_a_secret_or_a_huge_value(refusal):
    assert "hunter2" not in refusal(app("env: KEY=hunter2"))
    assert refusal(app(f"start_timeout: {'x' * 20_000}")).endswith("30s, 5m or 2h.")


BOMB = "x-0: &a0 [x]\n" + "".join(f"x-{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12))
LONG_BOMB = f"x-0: &a {'x' * 30_000}\nx-1: [{'*a,' * 1000}]"


@pytest.mark.parametrize(
    ("content", "name", "words"),
    [
        ("#" * (4 * 2**20 + 1), "apps.yaml", "over the limit of 4 MiB"),
        ("apps: " + "[" * 10**6, "apps.yaml", "nested over 16 levels"),
        ("[" * 10**6, "apps.json", "nested over 16 levels"),
        ("[" * 100 + "]" * 100, "apps.json", "nested over 16 levels"),
        (BOMB, "apps.yaml", "more than 500,000 values"),
        (LONG_BOMB, "apps.yaml", "aliases make the text longer than 16 MiB"),
        ("apps:\n" + "- a\n" * 10**6, "apps.yaml", "more than 10,000 entries"),
        (json.dumps({"apps": dict.fromkeys(range(10_001))}), "apps.json", "more than 10,000"),
        (app(f"hosts: {[f'h{n}' for n in range(65)]}"), "apps.yaml", "more than 64 entries"),
    ],
    ids=range(9),
)
def test_a_file_past_a_limit_is_refused(refusal, content, name, words):
    assert words in refusal(content, name)


def test_a_file_at_the_limit_of_apps_is_read(read):
    apps = {f"app{number}": {"command": "x"} for number in range(10_000)}
    assert len(read(json.dumps({"apps": apps}), "apps.json")) == 10_000


@pytest.mark.parametrize("name", ["missing.yaml", "."])
def test_a_file_that_cannot_be_opened_is_named(tmp_path, name):
    with pytest.raises(ConfigError, match=f"Cannot read {tmp_path / name} "):
        read_app_file(tmp_path / name)


def test_the_schema_agrees_with_the_reader_as_an_editor_would_use_it(read):
    schema = app_file_schema()
    jsonschema.Draft202012Validator.check_schema(schema)
    validator, editor = jsonschema.Draft202012Validator(schema), YAML(typ="safe", pure=True)
    good = app("env: {A: 1, B: true}", "memory: 2Gi", "canary: 10%", "stop_timeout: 5", "hosts:")
    for text in (CLEAN, f"x-notes: 1\n$schema: here\n{good}"):
        assert read(text)
        validator.validate(editor.load(text))
    for line in ("replica: 2", "replicas: -1", "balance: modle", "replicas: {min: 1}"):
        assert not validator.is_valid(editor.load(app(line)))
