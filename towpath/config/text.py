"""The one place where bytes that a user wrote become text."""


def to_text(data: bytes) -> str:
    """Read UTF-8, with or without a byte-order mark. Other bytes raise `UnicodeDecodeError`."""
    return data.decode("utf-8-sig")
