"""Asks NVIDIA's driver about its devices. Every call blocks, and may hang with a broken driver."""

import re
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import pynvml

from towpath.agent.gpus.devices import Reading

CONTROL_DEVICE = Path("/dev/nvidiactl")
NVIDIA_SMI_TIMEOUT_S = 20
MIB = 2**20
_NO_HANDLE = re.compile(r"Unable to determine the device handle for GPU ?(\S+): (.*)")


class DriverError(Exception):
    """The message is the driver's own."""


class Nvidia:
    def __init__(self) -> None:
        self._initialized = False

    def read(self) -> list[Reading]:
        """Returns no devices on a machine that has no NVIDIA driver."""
        try:
            # NVML stays initialized, because starting it can take seconds on an idle GPU.
            if not self._initialized:
                pynvml.nvmlInit()
                self._initialized = True
            return _all_devices()
        except pynvml.NVMLError_LibraryNotFound:
            return _ask_nvidia_smi()
        except pynvml.NVMLError as error:
            if self._initialized:
                self._initialized = False
                with suppress(pynvml.NVMLError):
                    pynvml.nvmlShutdown()
            raise DriverError(str(error)) from error


def _all_devices() -> list[Reading]:
    """NVML still counts a device that has fallen off the bus, and fails every call about it."""
    readings: list[Reading] = []
    errors = []
    for index in range(count := pynvml.nvmlDeviceGetCount()):
        try:
            readings += list(_device(index))
        except pynvml.NVMLError as error:
            readings.append(Reading(str(index), "", fault=str(error)))
            errors.append(error)
    # If no device answers and none is called lost, it is the driver that has failed. Running
    # replicas may not be affected, as when a container loses its access to the device files.
    lost = any(error.value == pynvml.NVML_ERROR_GPU_IS_LOST for error in errors)
    if errors and len(errors) == count and not lost:
        raise errors[0]
    return readings


def _device(index: int) -> Iterator[Reading]:
    """The device, or its instances if MIG divides it. CUDA cannot use a divided device whole."""
    handle = pynvml.nvmlDeviceGetHandleByIndex(index)
    divided = False
    with suppress(pynvml.NVMLError_NotSupported, pynvml.NVMLError_FunctionNotFound):
        divided = pynvml.nvmlDeviceGetMigMode(handle)[0] == pynvml.NVML_DEVICE_MIG_ENABLE
    if not divided:
        yield _reading(handle, index, instance=False)
        return
    for number in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
        with suppress(pynvml.NVMLError_NotFound):  # The numbers of instances have gaps.
            instance = pynvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, number)
            yield _reading(instance, index, instance=True)


def _reading(handle: Any, index: int, *, instance: bool) -> Reading:
    uuid = pynvml.nvmlDeviceGetUUID(handle)
    # Memory that a process takes or frees between these calls would look like another program's,
    # so use is read before and after the processes, and the lower figure counts.
    total, used, unified = _memory(handle)
    processes = {}
    with suppress(pynvml.NVMLError):  # WSL, old drivers and MIG without privileges refuse this.
        listed = pynvml.nvmlDeviceGetComputeRunningProcesses(handle)
        processes = {each.pid: each.usedGpuMemory for each in listed if each.usedGpuMemory}
    return Reading(
        id=uuid if instance else str(index),
        uuid=uuid,
        name=pynvml.nvmlDeviceGetName(handle),
        total=total,
        used=min(used, _memory(handle)[1]),
        unified=unified,
        processes=processes,
        parent=str(index) if instance else None,
    )


def _memory(handle: Any) -> tuple[int, int, bool]:
    """The total, the part of it that is in use, and whether it is the machine's own memory."""
    try:
        try:
            info = pynvml.nvmlDeviceGetMemoryInfo(handle, pynvml.nvmlMemory_v2)
            return info.total - info.reserved, info.used, False
        except pynvml.NVMLError_FunctionNotFound:  # Older drivers count their reserve as used.
            info = pynvml.nvmlDeviceGetMemoryInfo(handle)
            return info.total, info.used, False
    except pynvml.NVMLError_NotSupported:
        machine = psutil.virtual_memory()
        return machine.total, machine.total - machine.available, True


def _ask_nvidia_smi() -> list[Reading]:
    """For systems, such as NixOS, where nvidia-smi finds its library and Python does not."""
    query = "--query-gpu=index,uuid,name,memory.total,memory.used"
    try:
        result = subprocess.run(
            ["nvidia-smi", query, "--format=csv,noheader,nounits"],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            timeout=NVIDIA_SMI_TIMEOUT_S,
        )
    except FileNotFoundError:
        if CONTROL_DEVICE.exists():
            raise DriverError("neither libnvidia-ml.so.1 nor nvidia-smi was found") from None
        return []
    except (OSError, subprocess.TimeoutExpired) as error:
        raise DriverError(str(error)) from error
    readings = []
    for line in result.stdout.splitlines():
        index, uuid, name, *sizes = [*map(str.strip, line.split(",")), "", "", "", ""][:5]
        total, used = (int(size) * MIB if size.isdigit() else None for size in sizes)
        if index.isdigit():
            readings.append(Reading(index, uuid, name or None, total, used))
    lost = [Reading(gpu, "", fault=fault) for gpu, fault in _NO_HANDLE.findall(result.stdout)]
    if result.returncode and not (lost and readings):
        said = " ".join(result.stdout.split())[:300].removesuffix(".")
        raise DriverError(said or f"nvidia-smi exited with code {result.returncode}")
    return readings + lost
