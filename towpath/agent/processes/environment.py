"""The variables that a replica starts with."""

import os
import stat
from collections.abc import Mapping
from pathlib import Path
from string import Template

from towpath.agent.gpus.booking import told_share
from towpath.agent.processes.context import NodeContext
from towpath.agent.processes.errors import CannotStart
from towpath.config import env_file
from towpath.config.requests import is_header_value
from towpath.config.settings import AgentSettings, ControllerSettings
from towpath.config.text import to_text
from towpath.spec.run import REPLICA_VARIABLES, RunSpec
from towpath.system import systemd
from towpath.wire.assignment import ReplicaOrder

_WITHHELD = {
    *(
        f"TOWPATH_{name.upper()}"
        for settings in (AgentSettings, ControllerSettings)
        for name, field in settings.model_fields.items()
        if not field.repr  # A setting with `repr=False` is a secret.
    ),
    *systemd.VARIABLES,
    *("CREDENTIALS_DIRECTORY", "JOURNAL_STREAM"),
    *REPLICA_VARIABLES,
}


def working_directory(run: RunSpec) -> Path:
    return _path(run.cwd or ".")


def _path(text: str) -> Path:
    return Path(os.path.expanduser(text))  # noqa: PTH111 - pathlib fails on an unknown user.


def app_environment(
    app: str, run: RunSpec, context: NodeContext, from_file: Mapping[str, str]
) -> dict[str, str]:
    """The variables that `prepare` and a replica have in common. They give no GPU and no port."""
    inherited = {name: value for name, value in os.environ.items() if name not in _WITHHELD}
    return {
        "PYTHONUNBUFFERED": "1",  # Python would otherwise buffer output that goes to a file.
        # Without this, uvicorn and gunicorn believe forwarded headers only from 127.0.0.1. Any
        # node's proxy may send requests, and each of them drops the headers that a client forged.
        "FORWARDED_ALLOW_IPS": "*",
        **inherited,
        **_gpu_variables([], context.gpus.vendor),
        **from_file,
        **run.env,
        "TOWPATH_APP": app,
        "TOWPATH_NODE": context.node,
        "TOWPATH_DATA_DIR": str(context.supplies.data_directory(app)),
    }


def environment(
    replica_id: str, order: ReplicaOrder, context: NodeContext, from_file: Mapping[str, str]
) -> dict[str, str]:
    variables = app_environment(order.app, order.run, context, from_file)
    variables |= {name: context.supplies.links.url(app) for name, app in order.run.links.items()}
    variables["TOWPATH_REPLICA"] = replica_id
    if order.ports:
        variables["HOST"] = context.host_of(order)
        variables["PORT"] = str(order.ports.get("http") or order.ports["grpc"])
    if "grpc" in order.ports:
        variables["GRPC_PORT"] = str(order.ports["grpc"])
    if order.gpus:
        variables |= _gpu_variables(context.gpus.cuda_ids(order.gpus), context.gpus.vendor)
        sizes = [context.gpus.sizes_of(gpu) for gpu in order.gpus]
        variables["TOWPATH_GPU_SHARE"] = f"{told_share(order.run, sizes):g}"
        # CUDA would number the fastest device first; nvidia-smi goes by the bus.
        variables.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    return variables


def _gpu_variables(gpus: list[str], vendor: str) -> dict[str, str]:
    if vendor != "amd":
        return {"CUDA_VISIBLE_DEVICES": ",".join(gpus)}
    # ROCm applies its own variable first, and the other two then count within what is left.
    # Frameworks read those two, and some refuse to start unless they agree.
    numbers = ",".join(map(str, range(len(gpus))))
    return {
        "ROCR_VISIBLE_DEVICES": ",".join(gpus),
        "HIP_VISIBLE_DEVICES": numbers,
        "CUDA_VISIBLE_DEVICES": numbers,
    }


def probe_headers(run: RunSpec, variables: Mapping[str, str]) -> dict[str, str]:
    """The app's `probe_headers`, with the replica's variables put in."""
    headers = {}
    for name, template in run.probe_headers.items():
        try:
            headers[name] = Template(template).substitute(variables).strip()
        except KeyError as error:
            raise CannotStart(
                "lacks a variable that probe_headers needs",
                f"The header {name} uses ${error.args[0]}, which is not set on this node; "
                "set it in env or env_file, or write $$ for a dollar sign.",
            ) from None
        if not is_header_value(headers[name]):
            raise CannotStart(
                "cannot use its probe_headers",
                f"The header {name} is not one line of ASCII text; correct its variables.",
            )
    return headers


def read_env_file(run: RunSpec) -> dict[str, str]:
    if run.env_file is None:
        return {}
    path = (working_directory(run) / _path(run.env_file)).absolute()
    try:
        return env_file.parse_env_file(_text_of(path))
    except ValueError as error:
        raise _unusable(f"{path}, {error}") from None


def _text_of(path: Path) -> str:
    try:
        if not stat.S_ISREG(path.stat().st_mode):  # A named pipe would block the agent.
            raise _unusable(f"{path} is not a regular file; name one")
        with path.open("rb") as file:
            data = file.read(env_file.MAX_BYTES + 1)
        if len(data) > env_file.MAX_BYTES:
            raise _unusable(f"{path} is larger than 1 MiB; keep only variables in it")
        return to_text(data)
    except OSError as error:
        raise _unusable(
            f"Cannot read {path} ({error.strerror}); put it on this node, "
            "where the agent's user can read it"
        ) from error
    except UnicodeDecodeError:
        raise _unusable(f"{path} is not UTF-8; save it in that encoding") from None


def _unusable(detail: str) -> CannotStart:
    return CannotStart("cannot use its env_file", f"{detail}.")
