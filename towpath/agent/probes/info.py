"""Reading what a replica answers at its `info` path."""

import json
import math
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, JsonValue, ValidationError

from towpath.agent.logs.mask import Mask
from towpath.wire.targets import ReplicaInfo

MAX_REPLY_BYTES = 256 * 1024
MAX_MODELS = 256
MAX_MODEL_ID_BYTES = 256
MAX_OBJECT_BYTES = 4096
MAX_DEPTH = 8


class BadInfo(Exception):
    """The message goes to status, so it never quotes the reply."""


class _Model(BaseModel):
    model_config = ConfigDict(defer_build=True)

    id: str
    status: JsonValue = None

    @property
    def loaded(self) -> bool:
        """llama-server's router lists every model that it could load, each with a status."""
        value = self.status.get("value") if isinstance(self.status, dict) else self.status
        return value not in ("unloaded", "loading", "failed", "downloading")


class _Reply(BaseModel):
    model_config = ConfigDict(defer_build=True, extra="allow")

    model_ids: Annotated[list[str], Field(fail_fast=True)] | None = None
    data: Annotated[list[_Model], Field(fail_fast=True)] | None = None  # OpenAI's /v1/models
    stats: dict[str, JsonValue] | None = None
    metadata: dict[str, JsonValue] | None = None


def parse_info(body: bytes, mask: Mask) -> ReplicaInfo:
    if len(body) > MAX_REPLY_BYTES:
        raise BadInfo(f"the reply is larger than {MAX_REPLY_BYTES // 1024} KiB; send less")
    try:
        reply = _Reply.model_validate_json(body)
    except ValidationError as error:
        problem = error.errors()[0]
        if not problem["loc"]:
            raise BadInfo("the reply is not a JSON object; check the info path") from None
        raise BadInfo(f"{problem['loc'][0]} in the reply is wrong: {problem['msg']}") from None
    if reply.model_extra and reply.model_fields_set.isdisjoint(_Reply.model_fields):
        raise BadInfo("the reply has none of model_ids, data, stats and metadata; add one")
    ids = reply.model_ids
    if ids is None and reply.data is not None:
        ids = [model.id for model in reply.data if model.loaded]
    return ReplicaInfo(
        model_ids=None if ids is None else _model_ids(ids),
        stats=_object("stats", reply.stats, mask),
        metadata=_object("metadata", reply.metadata, mask),
    )


def _model_ids(ids: list[str]) -> list[str]:
    distinct = sorted(set(ids))  # So that a new order is no change.
    if len(distinct) > MAX_MODELS:
        raise BadInfo(f"the reply names more than {MAX_MODELS} models; list only those loaded")
    if not all(0 < len(name.encode()) <= MAX_MODEL_ID_BYTES for name in distinct):
        raise BadInfo(f"a model id is empty or too long; use 1 to {MAX_MODEL_ID_BYTES} bytes")
    return distinct


def _object(
    name: str, value: dict[str, JsonValue] | None, mask: Mask
) -> dict[str, JsonValue] | None:
    def publishable(item: JsonValue, depth: int) -> JsonValue:
        if isinstance(item, dict | list) and depth > MAX_DEPTH:
            raise BadInfo(f"{name} is nested more than {MAX_DEPTH} deep; flatten it")
        if isinstance(item, dict):
            return members(item, depth)
        if isinstance(item, list):
            return [publishable(element, depth + 1) for element in item]
        if isinstance(item, str):
            return mask.hide(item.encode()).decode(errors="replace")
        return None if isinstance(item, float) and not math.isfinite(item) else item

    def members(item: dict[str, JsonValue], depth: int) -> dict[str, JsonValue]:
        pairs = ((key, publishable(member, depth + 1)) for key, member in item.items())
        # A merge patch cannot carry a null member.
        return {key: member for key, member in pairs if member is not None}

    if value is None:
        return None
    if (
        len(json.dumps(value, separators=(",", ":"), ensure_ascii=False).encode())
        > MAX_OBJECT_BYTES
    ):
        raise BadInfo(f"{name} is larger than {MAX_OBJECT_BYTES // 1024} KiB; send less")
    return members(value, 1)
