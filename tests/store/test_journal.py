from hypothesis import given, settings
from hypothesis import strategies as st

from towpath.controller.store.journal import RECORDS_PER_LINE, Head, apply, plan, replay

WRITES = st.dictionaries(
    st.sampled_from("abcde"), st.none() | st.integers(0, 15_000).map("x".__mul__)
)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.tuples(WRITES, st.none() | st.integers(0, 4)), max_size=25))
def test_a_commit_cut_short_at_any_step_is_invisible(commits):
    head, chunks, records = Head(), {}, {}
    for writes, cut_after in commits:
        steps = list(plan(head, records, writes, chunk_bytes=10_000))
        for step in steps[:cut_after]:
            assert len(step.chunk) <= 10_000
            assert step.head.step > head.step
            chunks[step.index], head = step.chunk, Head.parse(step.head.text())
            if step is steps[-1]:
                apply(records, writes)
            assert replay(head, [chunks[n] for n in range(head.first, head.end)]) == records


def test_the_journal_stays_in_proportion_to_the_records():
    head, records = Head(), {}
    for number in range(5000):
        writes = {f"k{number % 10}": str(number)}
        *_, last = plan(head, records, writes)
        head = last.head
        apply(records, writes)
        assert head.end - head.first < 100


def test_a_commit_of_many_records_is_several_short_lines_that_count_as_one():
    writes = {f"key{n}": "value" for n in range(2 * RECORDS_PER_LINE + 1)}
    *early, last = steps = list(plan(Head(), {}, writes, chunk_bytes=4096))
    chunks = [step.chunk for step in steps]
    assert b"".join(chunks).count(b"\n") == 3
    assert {step.head.end for step in early} == {0}
    assert replay(last.head, chunks) == writes
