import pytest
from hypothesis import given

from tests.longpoll.documents import documents, seeded, text, without_nulls
from towpath.longpoll.patch import apply, diff, diff_members


@pytest.mark.parametrize(
    ("document", "patch", "result"),
    [
        ({"k": 1}, {"k": 2}, {"k": 2}),
        ({"k": 1}, {"n": 2}, {"k": 1, "n": 2}),
        ({"k": 1, "n": 2}, {"k": None, "absent": None}, {"n": 2}),
        ({"k": {"x": 1, "y": 2}}, {"k": {"x": None}}, {"k": {"y": 2}}),
        ({"k": {"x": 1}}, {"k": {}}, {"k": {"x": 1}}),
        ({"k": [1, 2]}, {"k": {"x": 1, "y": None}}, {"k": {"x": 1}}),
        ({"k": [{"x": 1}]}, {"k": [{"y": None}, None]}, {"k": [{"y": None}, None]}),
        ({}, {"k": {"x": {"y": None}}}, {"k": {"x": {}}}),
    ],
)
def test_patches_merge_objects_and_replace_all_else(document, patch, result):
    assert apply(document, patch) == result


@seeded
@given(documents.map(without_nulls), documents)
def test_a_diff_leads_to_the_new_document_and_changes_no_argument(old, new):
    before = text([old, new])
    assert text(apply(old, diff(old, new))) == text(without_nulls(new))
    assert text([old, new]) == before


@seeded
@given(documents.map(without_nulls), documents)
def test_every_member_of_a_diff_is_needed(old, new):
    for name, change in diff(old, new).items():
        assert text(apply(old, {name: change})) != text(old)


@seeded
@given(documents)
def test_a_document_does_not_differ_from_itself(document):
    assert diff(without_nulls(document), document) == {}


@seeded
@given(documents.map(without_nulls), documents)
def test_replacing_members_keeps_the_others(old, members):
    assert text(apply(old, diff_members(old, members))) == text(without_nulls(old | members))


@pytest.mark.parametrize(("old", "new"), [(1, True), (False, 0), ([{"x": 1}], [{"x": True}])])
def test_true_is_not_one(old, new):
    assert text(diff({"k": old}, {"k": new})) == text({"k": new})
