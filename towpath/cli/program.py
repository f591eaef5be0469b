"""The table of commands, and the one place where a failure becomes a sentence and an exit code."""

import importlib
import io
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

import click

from towpath.cli.loading import loading
from towpath.cli.output import note
from towpath.config.errors import ConfigError, nearest
from towpath.system.errors import ExplainedError

# The commands, by their heading in --help and by module. A module is imported only when needed.
SECTIONS = {
    "Run": {"up": ["up"], "daemons": ["controller", "agent"]},
    "Set up machines": {"setup": ["setup"], "install": ["install"]},
    "Connect": {"access": ["login", "logout", "dashboard", "ca"]},
    "Change apps": {
        "files": ["check"],
        "apps": ["apply", "scale", "restart", "rollback", "promote", "delete", "revisions"],
        "deployments": ["deployments", "undo", "secret"],
    },
    "Run commands and jobs": {"runs": ["run", "runs", "cancel"]},
    "Look": {"status": ["status"], "feeds": ["logs", "events", "watch"], "doctor": ["doctor"]},
    "Serve models": {"keys": ["models", "key", "usage"], "requests": ["requests"]},
    "Change nodes": {"nodes": ["drain", "undrain", "reload", "forget", "shutdown", "resume"]},
    "Administer": {"tokens": ["token"], "cluster": ["logging", "backup", "restore"]},
    "Set up an editor or a shell": {"files": ["schema", "completion"]},
}
_MODULES = {
    name: module
    for section in SECTIONS.values()
    for module, names in section.items()
    for name in names
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name in _MODULES:
            return _command(cmd_name)
        if not ctx.resilient_parsing and (match := nearest(cmd_name, _MODULES)):
            raise click.UsageError(f"No such command {cmd_name!r}; did you mean {match}?", ctx)
        return None

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for heading, section in SECTIONS.items():
            names = [name for names in section.values() for name in names]
            with formatter.section(heading):
                formatter.write_dl([(f"{n:11}", _command(n).get_short_help_str(80)) for n in names])


def _command(name: str) -> click.Command:
    with loading():
        module = importlib.import_module(f"towpath.cli.commands.{_MODULES[name]}")
    command: click.Command = getattr(module, name)
    return command


@click.group(
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="towpath", message="towpath %(version)s")
def towpath() -> None:
    """Run replicas of any server behind HAProxy, and change anything without dropping a request."""


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        sys.exit(towpath.main(arguments, prog_name="towpath", standalone_mode=False) or 0)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(error.exit_code)
    except click.UsageError as error:
        command = error.ctx.command_path if error.ctx else "towpath"
        _fail(f"{error.format_message()} See `{command} --help`.", error.exit_code)
    except (click.ClickException, ConfigError, ExplainedError) as error:
        _fail(str(error), 1)
    except click.Abort:
        sys.exit(128 + signal.SIGINT)


def _fail(sentence: str, exit_code: int) -> NoReturn:
    note(f"Error: {sentence}")
    sys.exit(exit_code)
