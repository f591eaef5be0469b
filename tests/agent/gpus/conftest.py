import importlib.util

import pytest

from tests.harness.gpus import HERE, FakeGpus
from towpath.agent.gpus import nvidia


@pytest.fixture
def install_gpus(tmp_path, monkeypatch):
    """A function that gives this process a fake driver with these devices."""
    spec = importlib.util.spec_from_file_location("fake_nvml", HERE / "fake_nvml/pynvml.py")
    fake = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(fake)
    monkeypatch.setattr(nvidia, "pynvml", fake)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    def install(sizes):
        gpus = FakeGpus(tmp_path / "gpus", sizes)
        monkeypatch.setenv("FAKE_GPUS", str(gpus.directory))
        return gpus

    return install
