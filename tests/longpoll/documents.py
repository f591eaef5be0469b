"""Generated JSON documents, and slow but plain versions of the rules to check them against."""

import json

from hypothesis import settings
from hypothesis import strategies as st

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)

# Few names and few values, so that two documents often overlap.
names = st.sampled_from(["a", "b", "c", "", 'é/"'])
values = st.recursive(
    st.sampled_from([None, True, False, 0, 1, 1.5, "", "x"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(names, inner, max_size=3),
    max_leaves=6,
)
documents = st.dictionaries(names, values, max_size=4)


def text(value):
    """Unlike ==, this tells true from 1."""
    return json.dumps(value, sort_keys=True)


def without_nulls(value):
    if not isinstance(value, dict):
        return value
    return {name: without_nulls(member) for name, member in value.items() if member is not None}
