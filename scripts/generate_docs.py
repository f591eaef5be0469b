"""Write the parts of docs/ that the code knows: .venv/bin/python scripts/generate_docs.py

A generated table stands between two lines `<!--NAME-->`. To change its words, edit the help text,
the field's description or the handler's docstring that they come from.
"""

import inspect
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import click
from pydantic import BaseModel

from towpath.cli.options import default_of
from towpath.cli.program import SECTIONS, towpath
from towpath.config.app import AppInput, AutoscalingInput
from towpath.config.app_file import app_file_schema
from towpath.config.endpoint import PriceInput, ProviderInput
from towpath.config.requests import SleepInput
from towpath.config.settings import (
    AgentSettings,
    ClusterSettings,
    ControllerSettings,
    DaemonSettings,
)
from towpath.config.sources import flag_of
from towpath.config.up import UpSettings
from towpath.controller.api import dashboard
from towpath.controller.api.server import OPERATIONS
from towpath.spec.app import Pace, Schedule, Serving, Workload
from towpath.spec.run import RunSpec

DOCS = Path(__file__).parents[1] / "docs"
MAPPINGS: dict[str, type[BaseModel]] = {
    "provider": ProviderInput,
    "sleep": SleepInput,
    "price": PriceInput,
    "replicas": AutoscalingInput,
}
"""The fields of an app that have fields of their own."""
COMMON_OPTIONS = {"controller", "token", "ca_file", "timeout"}
"""The page of commands names these once, and not in each row."""


def table(heads: list[str], rows: Iterable[list[str]]) -> str:
    def line(cells: list[str]) -> str:
        return "|" + "|".join(f" {cell} " if cell else " " for cell in cells) + "|\n"

    return line(heads) + "|---" * len(heads) + "|\n" + "".join(map(line, rows))


def first_paragraph(text: str | None) -> str:
    assert text, "Every field, command and route needs a description."
    return " ".join(inspect.cleandoc(text).partition("\n\n")[0].split())


def field_row(label: str, model: type[BaseModel], name: str) -> list[str]:
    field = model.model_fields[name]
    default = None if field.is_required() else default_of(model, name)
    if default and model is AppInput and isinstance(field.default, list):
        default = f"[{default}]"  # A flag takes a list without brackets, but YAML needs them.
    return [f"`{label}`", f"`{default}`" if default else "", first_paragraph(field.description)]


def app_fields(group: type[BaseModel]) -> str:
    rows = []
    for name in (name for name in AppInput.model_fields if name in group.model_fields):
        rows.append(field_row(name, AppInput, name))
        if inner := MAPPINGS.get(name):
            rows += [field_row(f"{name}.{each}", inner, each) for each in inner.model_fields]
    return table(["Field", "Default", "Meaning"], rows)


def settings(model: type[BaseModel], *without: type[BaseModel]) -> str:
    names = [n for n in model.model_fields if not any(n in m.model_fields for m in without)]
    return table(["Flag", "Default", "Meaning"], (field_row(flag_of(n), model, n) for n in names))


def defaults_of_up() -> str:
    rows = []
    for name in UpSettings.model_fields:
        daemon = AgentSettings if name in AgentSettings.model_fields else ControllerSettings
        if default_of(UpSettings, name) != default_of(daemon, name):
            rows.append(field_row(flag_of(name), UpSettings, name)[:2])
    return table(["Flag", "Default"], rows)


def flag_usage(option: click.Option) -> str:
    flag = max(option.opts, key=len)
    usage = flag if option.is_flag else f"{flag} {option.metavar or flag[2:].upper()}"
    return usage if option.required else f"[{usage}]"


def command_rows(command: click.Command, path: str) -> Iterator[list[str]]:
    context = click.Context(command)
    if not isinstance(command, click.Group) or command.invoke_without_command:
        words = [word for each in command.params for word in each.get_usage_pieces(context)]
        options = {p.name: p for p in command.params if isinstance(p, click.Option)}
        left_out = COMMON_OPTIONS
        if "log_level" in options:  # A daemon's settings have a page of their own.
            words.append("[SETTING]...")
            left_out = {*UpSettings.model_fields, "config"}
        words += [flag_usage(option) for name, option in options.items() if name not in left_out]
        usage = " ".join([path, *words]).replace("|", "\\|")
        yield [f"`{usage}`", first_paragraph(command.help)]
    if isinstance(command, click.Group):
        for name, inner in sorted(command.commands.items()):
            yield from command_rows(inner, f"{path} {name}")


def commands() -> str:
    parts, context = [], click.Context(towpath)
    for heading, modules in SECTIONS.items():
        rows: list[list[str]] = []
        for name in (name for names in modules.values() for name in names):
            command = towpath.get_command(context, name)
            assert command is not None
            rows += command_rows(command, name)
        parts.append(f"## {heading}\n\n" + table(["Command", "Purpose"], rows))
    return "\n".join(parts)


def routes() -> str:
    rows = []
    for operation in sorted(OPERATIONS, key=lambda each: each.path):
        if operation.role != "agent" and operation not in dashboard.operation.table:
            path = re.sub(r":[^}]*}", "}", operation.path)
            summary = first_paragraph(operation.handler.__doc__)
            rows.append([f"`{operation.method} {path}`", summary, operation.role])
    return table(["Route", "Purpose", "Role"], rows)


def filled(page: str, **parts: str) -> tuple[Path, str]:
    path = DOCS / "reference" / page
    text = path.read_text()
    for name, part in parts.items():
        marker = f"<!--{name}-->\n"
        before, _, after = text.split(marker)
        text = f"{before}{marker}{part}\n{marker}{after}"
    return path, text


def generate() -> Iterator[tuple[Path, str]]:
    """Each file, with the text that it should have."""
    yield DOCS / "app.schema.json", json.dumps(app_file_schema(), indent=2) + "\n"
    yield filled(
        "app-file.md",
        run=app_fields(RunSpec),
        serving=app_fields(Serving),
        workload=app_fields(Workload),
        pace=app_fields(Pace),
        schedule=app_fields(Schedule),
    )
    yield filled(
        "settings.md",
        both=settings(DaemonSettings),
        controller=settings(ControllerSettings, DaemonSettings, ClusterSettings),
        cluster=settings(ClusterSettings),
        agent=settings(AgentSettings, DaemonSettings),
        up=defaults_of_up(),
    )
    yield filled("commands.md", commands=commands())
    yield filled("api.md", routes=routes())


if __name__ == "__main__":
    for path, text in generate():
        path.write_text(text)
