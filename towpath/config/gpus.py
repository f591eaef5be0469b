"""The agent's --gpus setting: device ids, each with an optional size, like `0=24GiB`."""

from collections.abc import Iterable
from typing import Annotated

from pydantic import AfterValidator, TypeAdapter, ValidationError

from towpath.config.names import check_name
from towpath.config.units import Size


def _parse(entry: str) -> tuple[str, int | None]:
    gpu, equals, text = map(str.strip, entry.partition("="))
    if not equals:
        return check_name(gpu), None
    try:
        size = int(TypeAdapter(Size).validate_python(text))
    except ValidationError:
        size = 0
    if size < 2**20:  # A bare 24 would be 24 bytes.
        raise ValueError(f"{entry[:80]!r} has no usable size; write it like 0=24GiB")
    return check_name(gpu), size


def _checked(entry: str) -> str:
    _parse(entry)
    return entry


GpuEntry = Annotated[str, AfterValidator(_checked)]


def gpu_sizes(entries: Iterable[str]) -> dict[str, int | None]:
    """By device id, the size that was given, if any."""
    return {gpu: size for gpu, size in map(_parse, entries) if gpu != "none"}
