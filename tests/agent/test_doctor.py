import pytest

from towpath.agent.daemon import run_agent
from towpath.agent.doctor import file_limit, haproxy_version, kernel, replica_ports
from towpath.config.settings import AgentSettings, ClusterSettings
from towpath.system import syscalls
from towpath.system.errors import DaemonError


async def test_an_agent_does_not_start_on_a_kernel_without_pidfds(monkeypatch, tmp_path):
    assert kernel().ok
    monkeypatch.setattr(syscalls, "_PIDFD_OPEN", 9999)  # No kernel has this call.
    with pytest.raises(DaemonError, match=r"not implemented.*Linux 5\.3"):
        async with run_agent(AgentSettings(state_dir=tmp_path)):
            pass


def test_the_installed_haproxy_passes_and_a_missing_or_old_one_has_a_remedy(tmp_path):
    assert haproxy_version("haproxy").ok
    old = tmp_path / "old"
    old.write_text("#!/bin/sh\necho HA-Proxy version 2.2.9-2 2021/03/18\n")
    old.chmod(0o755)
    assert "2.2.9" in haproxy_version(str(old)).detail
    for binary in (str(old), str(tmp_path / "missing"), "true"):
        assert "Install HAProxy" in haproxy_version(binary).remedy


def test_haproxy_is_found_in_sbin_as_the_agent_finds_it(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert haproxy_version("haproxy").ok


def test_an_haproxy_without_lua_does_not_pass(tmp_path):
    plain = tmp_path / "plain"
    plain.write_text("#!/bin/sh\necho HAProxy version 3.0.1; echo Feature list : -LUA +OPENSSL\n")
    plain.chmod(0o755)
    assert "USE_LUA" in haproxy_version(str(plain)).detail


def test_the_file_limit_must_cover_the_connections():
    assert file_limit(AgentSettings(), 4096).ok
    assert "6096" in file_limit(AgentSettings(), 4096, models=True).remedy
    assert "LimitNOFILE" in file_limit(AgentSettings(), 1024).remedy
    assert not file_limit(AgentSettings(max_connections=50_000), 65536).ok


def test_replica_ports_must_not_be_ephemeral_ones():
    assert replica_ports(ClusterSettings(), "32768\t60999\n").ok
    assert "ip_local_reserved_ports" in replica_ports(ClusterSettings(), "32500 60999").remedy
