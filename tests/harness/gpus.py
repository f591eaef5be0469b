"""Fake GPUs that an agent discovers and measures, and that stand-in servers allocate memory on.

gpus = FakeGpus(cluster.directory / "gpus", {"0": 24 * GIB})
cluster.add_node(env=gpus.env)
cluster.deploy("chat", gpus.app(16 * GIB, sleep=SLEEP))
assert not gpus.journal("out of memory")
"""

import json
import os
import sys
from pathlib import Path

HERE = Path(__file__).parent
GIB = 2**30
GPU_REPLICA = [sys.executable, "-I", "-S", str(HERE / "servers/gpu_replica.py")]
SLEEP = {"request": "POST /sleep", "wake": "POST /wake_up"}


class FakeGpus:
    def __init__(self, directory: Path, sizes: dict):
        """A size is in bytes, None for unified memory, or a dict of MIG instances' sizes."""
        directory.mkdir(parents=True, exist_ok=True)
        self.directory = directory
        self.env = {"FAKE_GPUS": str(directory), "PYTHONPATH": str(HERE / "fake_nvml")}
        self._state = {"error": None, "release_s": 0, "names_processes": True, "device_errors": {}}
        self.set(devices=[_device(name, size) for name, size in sizes.items()])

    def set(self, **changes) -> None:
        """Change how the driver behaves.

        `error` is an NVML error code, or "hang". `release_s` is how long memory stays in use after
        its process was stopped. `names_processes=False` hides each process's use, as WSL does.
        `device_errors` has, by index, the error code with which a device refuses its handle.
        """
        self._state |= changes
        self._write("state.json", self._state)

    def foreign(self, device: str, size: int) -> None:
        """Let another program, which is this test, use memory on one device."""
        self._write("foreign.allocation", {"pid": os.getpid(), "devices": [device], "size": size})

    def app(self, size: int, *, env=None, **fields) -> dict:
        """An app that declares and uses `size`. gpu_replica.py lists what `env` can ask of it."""
        variables = {"FAKE_GPUS": self.directory, "SIZE": size, **(env or {})}
        return {
            "command": GPU_REPLICA,
            "health": "/health",
            "gpu_memory": size,
            "env": {name: str(value) for name, value in variables.items()},
            **fields,
        }

    def journal(self, *events: str) -> list[dict]:
        """What the stand-ins have recorded, in order: these events, or all."""
        path = self.directory / "journal"
        entries = map(json.loads, path.read_text().split("\n")[:-1] if path.exists() else [])
        return [entry for entry in entries if not events or entry["event"] in events]

    def _write(self, name: str, value: dict) -> None:
        draft = self.directory / f"{name}.new"
        draft.write_text(json.dumps(value))
        draft.replace(self.directory / name)


def _device(name: str, size) -> dict:
    if isinstance(size, dict):
        return {"id": name, "size": None, "instances": [_device(*each) for each in size.items()]}
    return {"id": name, "size": size}
