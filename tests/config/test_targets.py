import pytest
from pydantic import ValidationError

from towpath.config.app import AppInput


def test_targets_are_addresses_or_names():
    given = ["Web_1:80", "web_1:80", "db.example.com.:5432", "[0::1]:80", "3scale:80"]
    spec = AppInput(targets=given)
    assert spec.targets == ["web_1:80", "db.example.com.:5432", "[::1]:80", "3scale:80"]


@pytest.mark.parametrize(
    "target",
    [
        "10.1:80",
        "10.0.0.256:80",
        "0x7f:80",
        "a b:80",
        "a;b:80",
        "[fe80::1%eth0]:80",
        "web:0",
        "web",
    ],
)
def test_anything_else_is_refused(target):
    with pytest.raises(ValidationError, match=r"write|name the port"):
        AppInput(targets=[target])
