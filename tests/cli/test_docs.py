"""The reference pages say what the code does."""

import json
import re
from pathlib import Path

import click
import pytest

from towpath.cli.options import default_of
from towpath.cli.program import towpath as program
from towpath.config.app import AppInput, AutoscalingInput
from towpath.config.app_file import read_app_file
from towpath.config.settings import AgentSettings, ControllerSettings
from towpath.config.sources import load_settings
from towpath.config.up import UpSettings
from towpath.spec.run import RunSpec

DOCS = Path(__file__).parents[2] / "docs"


def page(name):
    return (DOCS / name).read_text()


def defaults(text):
    """The second column by the first, for tables that have a Default column."""
    rows = re.findall(r"(?m)^\| `([-a-z_.]+)` \|(?: `([^`]*)`)? \| .+ \|$", text)
    return {name.lstrip("-").replace("-", "_"): default for name, default in rows}


def examples(name):
    return re.findall(r"(?s)```yaml\n(.*?)```", page(name))


@pytest.mark.parametrize("model", [ControllerSettings, AgentSettings, UpSettings])
def test_every_setting_is_documented_with_its_true_default(model):
    daemons, _, up = page("settings.md").partition("## `towpath up`")
    documented = defaults(daemons) | (defaults(up) if model is UpSettings else {})
    assert documented.keys() == UpSettings.model_fields.keys()
    given = {name: documented[name] for name in model.model_fields if documented[name]}
    assert dict(load_settings(model, given, {}, None)) == dict(model())
    assert given == {name: text for name in model.model_fields if (text := default_of(model, name))}


def test_every_field_of_an_app_is_documented_with_its_true_default(tmp_path):
    documented = defaults(page("app-file.md"))
    scaling = {
        name.removeprefix("replicas."): documented.pop(name)
        for name in list(documented)
        if "." in name
    }
    for model, rows in ((AppInput, documented), (AutoscalingInput, scaling)):
        assert rows.keys() == model.model_fields.keys()
        blank = {name for name, default in rows.items() if not default}
        fields = model.model_fields.items()
        assert blank == {name for name, f in fields if f.is_required() or f.default is None}

    def written(rows):
        return ", ".join(f"{name}: {default}" for name, default in rows.items() if default)

    path = tmp_path / "apps.yaml"
    path.write_text(
        f"apps:\n  a: {{command: x, {written(documented)}}}\n"
        f"  b: {{command: x, replicas: {{max: 9, {written(scaling)}}}}}\n"
    )
    apps = read_app_file(path)[0].apps
    assert dict(apps["a"]) == dict(AppInput(command="x"))
    assert dict(apps["b"].replicas) == dict(AutoscalingInput(max=9))


def test_the_fields_said_to_make_a_revision_are_those_that_do():
    section = page("app-file.md").partition("## What runs")[2].partition("\n## ")[0]
    assert defaults(section).keys() == RunSpec.model_fields.keys()


def test_the_examples_are_valid(tmp_path):
    path = tmp_path / "example.yaml"
    for example in examples("app-file.md"):
        path.write_text(example)
        assert len(read_app_file(path)[0].apps) == 2
    path.write_text(examples("gpus.md")[0])
    assert all(app.sleep for app in read_app_file(path)[0].apps.values())
    path.write_text(examples("settings.md")[0])
    assert load_settings(AgentSettings, {}, {}, path).label == {"disk": "ssd"}


def commands(group=program, path=()):
    for name in group.list_commands(context := click.Context(group)):
        command = group.get_command(context, name)
        yield " ".join((*path, name)), command
        if isinstance(command, click.Group):
            yield from commands(command, (*path, name))


def test_every_command_is_documented_with_flags_that_it_has():
    rows = dict(re.findall(r"(?m)^\| `towpath ([a-z]+(?: [a-z]+)?)(.*?)` \|", page("commands.md")))
    real = dict(commands())
    assert rows.keys() == real.keys()
    for name, usage in rows.items():
        flags = {flag for parameter in real[name].params for flag in parameter.opts}
        assert set(re.findall(r"--[a-z-]+", usage)) <= flags, name


def test_the_committed_schema_is_current(towpath):
    committed = json.loads(page("app.schema.json"))
    assert json.loads(towpath("schema").out) == committed, "towpath schema > docs/app.schema.json"


def anchors(path):
    prose = re.sub(r"(?s)```.*?```", "", path.read_text())
    headings = re.findall(r"(?m)^#+ (.+)$", prose)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_every_link_leads_to_a_file_and_a_heading():
    root, broken = DOCS.parent, []
    for source in [root / "README.md", *DOCS.glob("*.md"), *root.glob("examples/*/*.md")]:
        for link in re.findall(r"\[[^]]*\]\((?!https?:)([^)]+)\)", source.read_text()):
            name, _, anchor = link.partition("#")
            target = source.parent / name if name else source
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{source.name}: {link}")
    assert not broken
