"""Which GPUs an agent offers. A fake driver answers, so no GPU is needed."""

import psutil
import pynvml
import pytest

from tests.harness.gpus import GIB
from towpath.agent import doctor
from towpath.agent.gpus import monitor, nvidia
from towpath.agent.gpus.monitor import GpuMonitor
from towpath.agent.wakeup import Wakeup
from towpath.config.errors import ConfigError
from towpath.config.settings import AgentSettings
from towpath.config.sources import load_settings
from towpath.wire.gpus import Gpu

THREE = {"0": 24 * GIB, "1": 24 * GIB, "2": {"MIG-a": 10 * GIB, "MIG-b": 20 * GIB}}


async def discover(**settings):
    found = GpuMonitor(AgentSettings(**{"gpu_vendor": "nvidia", **settings}), Wakeup())
    await found.refresh()
    return found


@pytest.mark.parametrize(
    ("visible", "ids"),
    [
        (None, ["0", "1", "MIG-a", "MIG-b"]),
        ("1, 0", ["1", "0"]),
        ("GPU-fake-1,MIG-b", ["GPU-fake-1", "MIG-b"]),
        ("2", ["MIG-a", "MIG-b"]),
        ("1,7,0", ["1"]),
        ("", []),
        ("-1", []),
    ],
)
async def test_gpus_are_those_that_the_agent_could_use(install_gpus, monkeypatch, visible, ids):
    install_gpus(THREE)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    devices = (await discover()).devices
    assert list(devices) == ids
    sizes = {"MIG-a": 10 * GIB, "MIG-b": 20 * GIB}
    assert devices == {gpu: Gpu(name="Fake GPU", memory=sizes.get(gpu, 24 * GIB)) for gpu in ids}


async def test_a_device_without_memory_of_its_own_has_the_machines(install_gpus):
    install_gpus({"0": None})
    found = await discover()
    total = psutil.virtual_memory().total
    assert found.devices["0"] == Gpu(name="Fake GPU", memory=total, unified=True)
    assert 0 < found.use["0"].foreign < total


async def test_named_devices_and_sizes_win(install_gpus):
    install_gpus(THREE).foreign("1", 18 * GIB)
    found = await discover(gpus=["1=8GiB", "0", "0", "9"])
    assert {gpu: each.memory for gpu, each in found.devices.items()} == {
        "1": 8 * GIB,
        "0": 24 * GIB,
        "9": None,
    }
    assert found.use["1"].foreign == 2 * GIB  # The other 16 GiB are in the part not offered.
    assert "has no GPU 9" in doctor.gpus(found).detail
    assert (await discover(gpus=["none"])).devices == {}


async def test_amd_devices_are_not_mistaken_for_nvidias(install_gpus):
    install_gpus(THREE)
    found = await discover(gpu_vendor="amd", gpus=["0=192GiB"])
    assert (found.devices, found.use) == ({"0": Gpu(memory=192 * GIB)}, {})


@pytest.mark.parametrize("entry", ["0=", "0=24", "0=lots", "0=0GiB", "=24GiB", "0=1GiB=2GiB"])
def test_a_bad_entry_names_the_flag(entry):
    with pytest.raises(ConfigError, match="--gpus"):
        load_settings(AgentSettings, {"gpus": entry}, {}, None)


async def test_a_failing_driver_is_shown_and_asked_again(install_gpus):
    gpus = install_gpus({"0": 24 * GIB})
    gpus.set(error=pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH)
    found = await discover()
    finding = doctor.gpus(found)
    assert (found.devices, finding.ok) == ({}, False)
    assert "version mismatch" in finding.detail

    gpus.set(error=None)
    await found.refresh()
    assert doctor.gpus(found).ok
    assert doctor.gpus(found).detail == "GPUs offered: 0 (24GiB)."

    gpus.set(error=pynvml.NVML_ERROR_GPU_IS_LOST)
    await found.refresh()
    assert (list(found.devices), found.use) == (["0"], {})
    assert "GPU is lost" in found.error


@pytest.mark.parametrize(
    ("named", "visible", "ids"),
    [
        (None, None, ["0", "MIG-a", "MIG-b"]),
        (None, "GPU-fake-1,0", ["0"]),
        (["1=8GiB", "MIG-a"], None, ["MIG-a"]),
        (["GPU-fake-1", "0"], None, ["0"]),
    ],
)
@pytest.mark.parametrize("code", [pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_UNKNOWN])
async def test_a_lost_device_alone_is_not_offered(
    install_gpus, monkeypatch, named, visible, ids, code
):
    gpus = install_gpus(THREE)
    gpus.set(device_errors={"1": code})
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    found = await discover(gpus=named)
    assert (list(found.devices), list(found.use), found.lost) == (ids, ids, True)
    assert "cannot reach GPU 1" in doctor.gpus(found).detail
    assert (await discover(gpus=["0"])).error is None

    gpus.set(device_errors={})
    await found.refresh()
    assert (len(found.devices), found.lost, found.error) == (len(ids) + 1, False, None)


@pytest.mark.parametrize(
    ("code", "ids"), [(pynvml.NVML_ERROR_GPU_IS_LOST, []), (pynvml.NVML_ERROR_UNKNOWN, ["0"])]
)
async def test_the_only_device_is_lost_only_if_the_driver_says_so(install_gpus, code, ids):
    gpus = install_gpus({"0": 24 * GIB})
    found = await discover()
    gpus.set(device_errors={"0": code})
    await found.refresh()
    assert (list(found.devices), found.lost, doctor.gpus(found).ok) == (ids, not ids, False)


async def test_a_driver_that_hangs_is_a_failure(install_gpus, monkeypatch):
    gpus = install_gpus({"0": 24 * GIB})
    gpus.set(error="hang")
    with monkeypatch.context() as patch:
        patch.setattr(monitor, "DEADLINE_S", 0.05)
        found = await discover()
    assert "no answer in" in found.error
    gpus.set(error=None)
    await found.refresh()
    assert (list(found.devices), found.error) == (["0"], None)


@pytest.mark.parametrize(
    ("script", "devices", "fault"),
    [
        (None, {}, None),
        ("echo No devices were found", {}, None),
        ("echo NVIDIA-SMI has failed; exit 9", {}, "(NVIDIA-SMI has failed)"),
        (
            "echo 'Unable to determine the device handle for GPU0000:65:00.0: Unknown Error';"
            "echo '1, GPU-b, L4, 1024, 1'; exit 15",
            {"1": Gpu(name="L4", memory=GIB)},
            "GPU 0000:65:00.0 (Unknown Error)",
        ),
        (
            r"printf '0, GPU-a, L4, 1024, 1\n1, GPU-b, GB10, [N/A], [N/A]\n'",
            {"0": Gpu(name="L4", memory=GIB), "1": Gpu(name="GB10")},
            None,
        ),
    ],
)
async def test_nvidia_smi_answers_where_the_library_is_not_found(
    install_gpus, tmp_path, monkeypatch, script, devices, fault
):
    install_gpus({}).set(error=pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)
    monkeypatch.setattr(nvidia, "CONTROL_DEVICE", tmp_path / "none")
    monkeypatch.setenv("PATH", str(tmp_path))
    if script:
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "nvidia-smi").chmod(0o755)
    found = await discover()
    assert found.devices == devices
    assert fault in found.error if fault else found.error is None
