"""A large body is read from its file, and never into a worker's memory."""

import resource

import psutil
import pytest

MIB = 2**20
BODIES = {
    "half a surrogate pair": (b'{"model":"plain","prompt":"', b"word ", rb'\ud83d"}'),
    "only halves": (b'{"model":"plain","prompt":"', rb"\udc80", b'"}'),
    "a long role": (b'{"model":"plain","messages":[{"role":"', b"user", b'"}]}'),
}


@pytest.mark.parametrize("kind", BODIES)
def test_a_body_of_100_mib_passes_a_worker_that_may_allocate_64(own_rig, kind):
    own_rig.exchange({"model": "plain"})
    worker = psutil.Process(own_rig.workers["first"].pid)
    allowed = worker.memory_info().data + 64 * MIB
    worker.rlimit(resource.RLIMIT_DATA, (allowed, allowed))
    start, filler, end = BODIES[kind]
    body = start + filler * (100 * MIB // len(filler)) + end

    arrived_whole = own_rig.exchange(body).body == body
    assert arrived_whole
