"""HAProxy's directory."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from towpath.model.proxy import ProxyError
from towpath.system.files import write_private


@contextmanager
def writing(directory: Path) -> Iterator[None]:
    try:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise ProxyError(
            f"Cannot use HAProxy's directory {directory} ({error.strerror}); "
            "free space there, or fix its permissions."
        ) from error


def write_files(directory: Path, contents: Mapping[str, str]) -> None:
    """They need not outlast a power cut: every start writes them again."""
    with writing(directory):
        for name, text in contents.items():
            path, data = directory / name, text.encode()
            if not path.exists() or path.read_bytes() != data:
                write_private(path, data, durable=False)
