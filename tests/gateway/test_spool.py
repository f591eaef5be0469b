import pytest

from towpath.gateway.spool import Edit, Spool, SpoolSpace


def test_small_bodies_go_to_disk_once_memory_is_taken_and_all_space_comes_back(tmp_path):
    space = SpoolSpace(tmp_path, memory=10, disk=12)
    first, second = Spool(space), Spool(space)
    first.write(b"123456")
    second.write(b"abcd")

    second.write(b"efgh")

    assert (space.memory, space.disk) == (4, 4)
    assert b"".join(second.edited([Edit(6, 8, b"!"), Edit(0, 0, b"<")])) == b"<abcdef!"
    with pytest.raises(OSError, match="too many large bodies"):
        second.write(b"ijklm")
    first.close()
    second.close()
    assert space == SpoolSpace(tmp_path, memory=10, disk=12)
    assert not list(tmp_path.iterdir())
