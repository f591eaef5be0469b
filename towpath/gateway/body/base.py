"""What every kind of body offers."""

from abc import ABC, abstractmethod
from typing import TypeVar

from towpath.gateway.counting.estimates import RequestSize
from towpath.gateway.errors import ApiError, bad_request
from towpath.gateway.spool import Edit

MAX_FIELDS = 1000
"""The most fields in a form, or at the top level of a JSON object."""
MAX_MODEL_BYTES = 2048
"""The longest model name as it is sent. It leaves room for 256 bytes that are all escaped."""

Span = tuple[int, int]
"""Where a value starts and ends in the body."""
T = TypeVar("T")


class NoModel(ApiError):
    def __init__(self) -> None:
        super().__init__(400, "The request names no `model`; add one that GET /v1/models lists.")


class Body(ABC):
    model: str

    @abstractmethod
    def rename(self, model: str) -> Edit:
        """The edit that makes the body name another model."""

    def ask_for_usage(self) -> Edit | None:
        """The edit that makes a stream of completions end with its usage, if it would not."""
        return None

    def previous_response(self) -> tuple[str, Span] | None:
        """The id of the stored response that the request follows up, and where it stands."""
        return None

    def runs_in_background(self) -> bool:
        """Whether the response is to go on after its request has ended."""
        return False

    def size(self) -> RequestSize | None:
        """None if the body is mostly not text."""
        return None

    def affinity(self, path: bytes) -> bytes | None:
        """A key that is the same in every turn of the body's conversation, if it has one."""
        return None


def only_model(found: list[T]) -> T:
    """Of two models, the server might use the one for which the key was not checked."""
    if not found:
        raise NoModel
    if len(found) > 1:
        raise bad_request("The request has `model` more than once; send only one.")
    return found[0]


def too_many_fields() -> ApiError:
    return bad_request(f"The body has more than {MAX_FIELDS} fields; send fewer.")


def invalid_model() -> ApiError:
    return bad_request("`model` must be UTF-8 text of up to 256 bytes; see GET /v1/models.")
