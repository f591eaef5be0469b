"""The commands that need no cluster."""

from pathlib import Path

import click
from click.shell_completion import get_completion_class

from towpath.cli.output import counted, note, say_json
from towpath.cli.shipping.shipment import Shipment
from towpath.config.app import command_warnings
from towpath.config.app_file import app_file_schema
from towpath.config.settings import ClusterSettings
from towpath.config.units import format_size

FILE = click.Path(path_type=Path, readable=False, allow_dash=True)
"""Click does not check this path, because our own error on opening it gives cause and remedy."""


@click.command()
@click.argument("file", type=FILE)
@click.option("--defaults", is_flag=True, help="Also print the fields that FILE leaves out.")
def check(file: Path, defaults: bool) -> None:
    """Validate FILE offline, print it as it is understood, and list the files to be sent."""
    shipment = Shipment.read(file)
    app_file, document = shipment.file, shipment.document
    found = shipment.sources(ClusterSettings().max_source_size)
    say_json(app_file.model_dump(mode="json", exclude_unset=not defaults))
    for name, spec in app_file.apps.items():
        for field, warning in command_warnings(spec):
            note(f"Warning: {document.place(('apps', name, field))}: {name}: {field} {warning}")
    for source in {source.directory: source for source in found.values()}.values():
        size = format_size(sum(entry.size for entry in source.entries))
        note(f"{source.directory} sends {counted(len(source.entries), 'file')}, {size}:")
        for entry in source.entries:
            note(f"  {entry.path}")
    note(f"{document.name} is valid, with {counted(len(app_file.apps), 'app')}.")


@click.command()
def schema() -> None:
    """Print the JSON Schema of app files."""
    say_json(app_file_schema())


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def completion(context: click.Context, shell: str) -> None:
    """Print the script that completes commands, flags and names in a shell.

    For bash or zsh, put `eval "$(towpath completion bash)"` in the shell's start-up file.
    """
    completer = get_completion_class(shell)
    assert completer is not None
    click.echo(completer(context.find_root().command, {}, "towpath", "_TOWPATH_COMPLETE").source())
