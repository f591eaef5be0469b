"""`token` and its subcommands."""

import os
from pathlib import Path
from typing import get_args

import click

from towpath.cli.commands.daemons import default_state_dir
from towpath.cli.connection import connected, json_option
from towpath.cli.output import local_time, note, say, say_json, say_table
from towpath.client.api import Api, path_of
from towpath.client.local import read_pointer
from towpath.client.login import read_login
from towpath.config.text import to_text
from towpath.wire.api import Done, Tokens
from towpath.wire.status import Role, TokenInfo


@click.group(invoke_without_command=True)
@click.option(
    "--state-dir",
    type=click.Path(path_type=Path, readable=False),
    envvar="TOWPATH_STATE_DIR",
    help="The controller's state directory, if it was given one.",
)
@click.pass_context
def token(context: click.Context, state_dir: Path | None) -> None:
    """Print the local controller's admin token, or manage tokens."""
    if context.invoked_subcommand is None:
        say(_made_token(state_dir) if state_dir else _local_token())


def _local_token() -> str:
    if given := os.environ.get("TOWPATH_TOKEN", "").strip():
        return given
    saved = read_pointer() or read_login()
    return saved.token if saved else _made_token(default_state_dir("controller"))


def _made_token(state_dir: Path) -> str:
    path = state_dir / "admin.token"
    try:
        return to_text(path.read_bytes()).strip()
    except OSError as error:
        raise click.ClickException(
            f"Cannot read {path} ({error.strerror}); run this as the controller's user with its "
            "--state-dir, or use the TOWPATH_TOKEN that it was started with."
        ) from error
    except UnicodeDecodeError:
        raise click.ClickException(f"{path} is not UTF-8; save it in that encoding.") from None


@token.command()
@click.option("--role", type=click.Choice(get_args(Role)), required=True, help="What it may do.")
@click.option("--name", help="Whose it is, which deployments and runs then show.")
@click.option("--expires", metavar="DURATION", help="From now, like 90d; by default never.")
@connected
async def create(api: Api, role: Role, name: str | None, expires: str | None) -> None:
    """Make a token, and print it this once."""
    asked = {"role": role, "name": name, "expires": expires}
    made = await api.change(TokenInfo, "POST", "/v1/tokens", asked)
    say(made.token or "")
    note(f"Made {role} token {made.id}; it cannot be shown again.")


@token.command("list")
@json_option
@connected
async def list_tokens(api: Api, as_json: bool) -> None:
    """List the tokens, without their secrets."""
    found = await api.get(Tokens, "/v1/tokens")
    if as_json:
        say_json(found.document())
    else:
        say_table(
            [
                {
                    "ID": t.id,
                    "NAME": t.name,
                    "ROLE": t.role,
                    "CREATED": local_time(t.created_at),
                    "EXPIRES": t.expires_at and local_time(t.expires_at),
                }
                for t in found.tokens
            ]
        )


@token.command()
@click.argument("token_id", metavar="ID")
@connected
async def revoke(api: Api, token_id: str) -> None:
    """Refuse the token with this ID from now on."""
    await api.change(Done, "DELETE", path_of("token", token_id))
    say(f"{token_id}: revoked")
