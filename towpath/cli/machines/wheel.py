"""Packs the running Towpath as a wheel, so that other machines get this very version."""

import base64
import hashlib
import io
import zipfile
from importlib.metadata import distribution
from pathlib import Path
from typing import NamedTuple

import towpath

_WHEEL = b"Wheel-Version: 1.0\nGenerator: towpath\nRoot-Is-Purelib: true\nTag: py3-none-any\n"


class Wheel(NamedTuple):
    name: str
    data: bytes
    digest: str
    """It depends only on the files' names and contents."""


def own_wheel() -> Wheel:
    installed, package = distribution("towpath"), Path(towpath.__file__).parent
    info = f"towpath-{installed.version}.dist-info"
    contents = {
        str(path.relative_to(package.parent)): path.read_bytes()
        for path in sorted(package.rglob("*"))
        if path.is_file() and "__pycache__" not in path.parts
    }
    for name in ("METADATA", "entry_points.txt"):
        contents[f"{info}/{name}"] = (installed.read_text(name) or "").encode()
    contents[f"{info}/WHEEL"] = _WHEEL
    rows = (f"{name},sha256={_hash(data)},{len(data)}\n" for name, data in contents.items())
    record = contents[f"{info}/RECORD"] = "".join([*rows, f"{info}/RECORD,,\n"]).encode()
    with zipfile.ZipFile(packed := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in contents.items():
            archive.writestr(name, data)
    name = f"towpath-{installed.version}-py3-none-any.whl"
    return Wheel(name, packed.getvalue(), hashlib.sha256(record).hexdigest())


def _hash(data: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")
