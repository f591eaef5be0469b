"""`doctor`: what is wrong with the cluster, or with this machine before it has one."""

import asyncio
import os
from pathlib import Path

import click

from towpath.cli.connection import access_options, json_option
from towpath.cli.options import config_option, settings_from
from towpath.cli.output import counted, say, say_json
from towpath.client.api import Api
from towpath.client.errors import ApiError, TowpathError
from towpath.client.local import read_pointer
from towpath.client.login import read_login
from towpath.config.sources import flag_of
from towpath.config.units import join_address, split_address
from towpath.config.up import UpSettings
from towpath.system import descriptors
from towpath.system.network import try_bind
from towpath.wire.api import Findings
from towpath.wire.status import Finding


@click.command()
@config_option("Settings to check this machine against, when there is no cluster.")
@json_option
@access_options
def doctor(config: Path | None, as_json: bool, **access: str | None) -> None:
    """Check the cluster, or else this machine, and give remedies."""
    findings = asyncio.run(_of_cluster(**access))
    if not findings:
        findings = _of_this_machine(settings_from(UpSettings, {"config": config}))
    show_findings(findings, as_json=as_json)


def show_findings(findings: list[Finding], *, as_json: bool = False) -> None:
    """Raises if any check has failed."""
    if as_json:
        say_json(Findings(findings=findings).document())
    else:
        for finding in findings:
            _show(finding)
    if failed := sum(not finding.ok for finding in findings):
        raise click.ClickException(f"{failed} of {counted(len(findings), 'check')} failed.")


def _show(finding: Finding) -> None:
    subject = f"{finding.node}: {finding.check}" if finding.node else finding.check
    say(f"{'ok' if finding.ok else 'FAILED':6}  {subject}: {finding.detail}")
    if finding.remedy and not finding.ok:
        say(f"{'':6}  {finding.remedy}")


async def _of_cluster(
    controller: str | None, token: str | None, ca_file: str | None
) -> list[Finding]:
    """Return the cluster's findings, or none if no cluster is named and no local one runs."""
    named = controller or token or any(map(os.environ.get, ("TOWPATH_CONTROLLER", "TOWPATH_TOKEN")))
    try:
        if not named and read_pointer() is None and read_login() is None:
            return []
        async with Api(controller, token, ca_file) as api:
            findings = (await api.get(Findings, "/v1/doctor")).findings
            detail = f"The controller at {api.url} answers, and takes the token."
            return [Finding(check="controller", ok=True, detail=detail), *findings]
    except TowpathError as error:
        refused = isinstance(error, ApiError) and error.status in (401, 403, 429)
        detail, _, remedy = str(error).partition("; ")
        return [
            Finding(
                check="token" if refused else "controller",
                ok=False,
                detail=f"{detail.removesuffix('.')}.",
                remedy=remedy[:1].upper() + remedy[1:] or None,
            )
        ]


def _of_this_machine(settings: UpSettings) -> list[Finding]:
    from towpath.agent import doctor as checks

    descriptors.raise_file_limit()  # The daemons do the same.
    public_ip = settings.bind or settings.address or "127.0.0.1"
    listeners = {
        "listen": split_address(settings.listen),
        "http_port": (public_ip, settings.http_port),
        "grpc_port": (public_ip, settings.grpc_port),
    }
    detail = "None runs here or is named by TOWPATH_CONTROLLER, so only this machine is checked."
    return [
        Finding(check="cluster", ok=True, detail=detail),
        checks.kernel(),
        *([checks.haproxy_version(settings.haproxy_binary)] if settings.proxy == "haproxy" else []),
        *(_free_port(setting, ip, port) for setting, (ip, port) in listeners.items() if port),
        checks.file_limit(settings, descriptors.file_limit()),
        checks.replica_ports(settings, checks.EPHEMERAL_PORTS.read_text()),
        checks.gpu_driver(settings),
    ]


def _free_port(setting: str, ip: str, port: int) -> Finding:
    address = join_address(ip, port)
    try:
        try_bind(ip, port)
    except OSError as error:
        return Finding(
            check="ports",
            ok=False,
            detail=f"Cannot listen on {address} ({error.strerror}).",
            remedy=f"Free it or choose another with {flag_of(setting)}; if Towpath has it, "
            "set TOWPATH_CONTROLLER and TOWPATH_TOKEN to check that cluster.",
        )
    return Finding(check="ports", ok=True, detail=f"{address} is free.")
