from pathlib import Path

from hypothesis import strategies as st

from towpath.gateway.spool import Spool, SpoolSpace


def edited(data, *edits) -> bytes:
    spool = Spool(SpoolSpace(Path()))
    spool.write(data)
    result = b"".join(spool.edited(list(edits)))
    assert len(result) == spool.edited_size(list(edits))
    return result


@st.composite
def damaged(draw, bodies, fragments):
    """A body in which a few short stretches are cut out, or replaced by pieces of its syntax."""
    data = draw(bodies)
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.integers(0, len(data)))
        insert = draw(st.sampled_from([b"", *fragments]) | st.binary(max_size=2))
        data = data[:start] + insert + data[start + draw(st.integers(0, 3)) :]
    return data
