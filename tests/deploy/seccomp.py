"""A unit's system call filter, compiled with libseccomp from systemd's own lists."""

import ctypes
import errno
import mmap
import socket
import subprocess

# From seccomp.h.
ALLOW, ERRNO, MASKED_EQ = 0x7FFF0000, 0x00050000, 7


class Comparison(ctypes.Structure):
    _fields_ = [
        ("argument", ctypes.c_uint),
        ("operator", ctypes.c_int),
        ("mask", ctypes.c_uint64),
        ("value", ctypes.c_uint64),
    ]


def expand(name, groups):
    if not name.startswith("@"):
        return {name}
    return {call for member in groups[name] for call in expand(member, groups)}


def allowed_calls(unit):
    listing = subprocess.run(["systemd-analyze", "syscall-filter"], capture_output=True, text=True)
    blocks = [
        [line.strip() for line in block.splitlines() if not line.strip().startswith("#")]
        for block in listing.stdout.split("\n\n")
    ]
    groups = {block[0]: block[1:] for block in blocks if block}
    return {call for name in unit["SystemCallFilter"].split() for call in expand(name, groups)}


def write_filter(unit, path):
    """Covers SystemCallFilter, RestrictAddressFamilies and MemoryDenyWriteExecute."""
    families = [getattr(socket, name) for name in unit["RestrictAddressFamilies"].split()]
    only_with = {"socket": [(0, 0xFFFFFFFF, family) for family in families]}
    if unit["MemoryDenyWriteExecute"] == "yes":
        only_with["mmap"] = [(2, mmap.PROT_EXEC, 0), (2, mmap.PROT_WRITE, 0)]
        only_with["mprotect"] = only_with["pkey_mprotect"] = [(2, mmap.PROT_EXEC, 0)]
    library = ctypes.CDLL("libseccomp.so.2")
    library.seccomp_init.restype = ctypes.c_void_p
    refuse = ERRNO | getattr(errno, unit["SystemCallErrorNumber"])
    rules = ctypes.c_void_p(library.seccomp_init(refuse))
    for call in allowed_calls(unit):
        if (number := library.seccomp_syscall_resolve_name(call.encode())) < 0:
            continue  # Of another architecture.
        if call not in only_with:
            assert library.seccomp_rule_add_array(rules, ALLOW, number, 0, None) == 0
        for argument, mask, value in only_with.get(call, []):
            comparison = ctypes.byref(Comparison(argument, MASKED_EQ, mask, value))
            assert library.seccomp_rule_add_array(rules, ALLOW, number, 1, comparison) == 0
    with path.open("wb") as file:
        assert library.seccomp_export_bpf(rules, file.fileno()) == 0
    library.seccomp_release(rules)
