"""Takes the place of NVIDIA's binding in an agent, and answers from the files of `FakeGpus`.

The errors and constants are those of the real binding.
"""

import importlib.machinery
import importlib.util
import json
import os
import sys
import time
from pathlib import Path
from types import SimpleNamespace

_elsewhere = [path for path in sys.path if path != str(Path(__file__).parent)]
_spec = importlib.machinery.PathFinder.find_spec("pynvml", _elsewhere)
_real = importlib.util.module_from_spec(_spec)
_ours, sys.modules["pynvml"] = sys.modules.get("pynvml"), _real  # It looks itself up there.
_spec.loader.exec_module(_real)
sys.modules["pynvml"] = _ours
globals().update({k: v for k, v in vars(_real).items() if k.startswith(("NVML", "nvmlMemory"))})


def _state():
    state = json.loads(Path(os.environ["FAKE_GPUS"], "state.json").read_text())
    if state["error"] == "hang":
        time.sleep(0.05)
        return _state()
    if state["error"]:
        raise _real.NVMLError(state["error"])
    return state


def _allocations(handle):
    """Those of living processes, and those that the driver is slow to take back."""
    state, now = _state(), time.time()
    for path in Path(os.environ["FAKE_GPUS"]).glob("*.allocation"):
        try:
            entry = json.loads(path.read_text())
        except FileNotFoundError:  # A stand-in has removed it, since its process has ended.
            continue
        if handle["id"] not in entry["devices"]:
            continue
        if alive(entry["pid"]):
            yield entry["pid"], entry["size"]
        elif now < entry.get("ended_at", 0) + state["release_s"]:
            yield None, entry["size"]


def alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def nvmlInit():
    _state()


def nvmlShutdown():
    pass


def nvmlDeviceGetCount():
    return len(_state()["devices"])


def nvmlDeviceGetHandleByIndex(index):
    if error := _state()["device_errors"].get(str(index)):
        raise _real.NVMLError(error)
    return _state()["devices"][index]


def nvmlDeviceGetUUID(handle):
    return handle["id"] if handle["id"].startswith("MIG-") else f"GPU-fake-{handle['id']}"


def nvmlDeviceGetName(handle):
    return "Fake GPU"


def nvmlDeviceGetMigMode(handle):
    if "instances" not in handle:
        raise _real.NVMLError(_real.NVML_ERROR_NOT_SUPPORTED)
    return [1, 1]


def nvmlDeviceGetMaxMigDeviceCount(handle):
    return 7


def nvmlDeviceGetMigDeviceHandleByIndex(handle, number):
    if number >= len(handle["instances"]):
        raise _real.NVMLError(_real.NVML_ERROR_NOT_FOUND)
    return handle["instances"][number]


def nvmlDeviceGetMemoryInfo(handle, version=None):
    if handle["size"] is None:
        raise _real.NVMLError(_real.NVML_ERROR_NOT_SUPPORTED)
    used = sum(size for _, size in _allocations(handle))
    return SimpleNamespace(total=handle["size"] + 2**29, reserved=2**29, used=used)


def nvmlDeviceGetComputeRunningProcesses(handle):
    sized = _state()["names_processes"]
    return [
        SimpleNamespace(pid=pid, usedGpuMemory=size if sized else None)
        for pid, size in _allocations(handle)
        if pid
    ]
