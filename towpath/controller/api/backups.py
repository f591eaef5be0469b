"""A backup is a line with the records, and then a line for each blob of a source. It streams."""

import asyncio
import zlib
from base64 import b64decode, b64encode
from binascii import Error as NotBase64
from collections.abc import AsyncIterator
from functools import partial

from aiohttp import web

from towpath.controller import backup
from towpath.controller.api.operations import GZIP_OR_ZLIB, Call, Operations
from towpath.controller.deployments.history import kept_sources
from towpath.controller.state.cluster_state import ClusterState
from towpath.controller.state.records import AppRecord, ClusterRecord
from towpath.controller.state.refusals import Invalid, Refusal, TooLarge
from towpath.system.tasks import wait_at_most
from towpath.wire import sources
from towpath.wire.api import Restored

operation = Operations()

_RECOVERY_S = 20
_BLOB = b'{"blob":"'
_PIECE_BYTES = 2**20
_NOT_WHOLE = "That is not a whole backup; make one with `towpath backup`."


@operation("GET /v1/backup", "admin", backup.Backup)
async def back_up(call: Call) -> web.StreamResponse:
    """Every record of the cluster, and the files of its sources."""

    def draw(state: ClusterState) -> tuple[bytes, set[str]]:
        return backup.back_up(state).model_dump_json().encode(), kept_sources(state)

    (records, kept), library = await call.leader.read_all(draw), call.leadership.sources
    digests: set[str] = set()
    for source in kept:
        digests |= (await library.survey(source)).blobs
    response = web.StreamResponse(headers={"Content-Type": "application/json"})
    await response.prepare(call.request)
    await response.write(records + b"\n")
    try:
        async for blobs in library.get(sorted(digests)):
            await response.write(b"".join(_BLOB + b64encode(blob) + b'"}\n' for blob in blobs))
    except Refusal:
        if call.request.transport:  # The client must not take a part for the whole.
            call.request.transport.abort()
    return response


@operation("POST /v1/restore", "admin", Restored, backup.Backup, force="boolean")
async def restore(call: Call) -> Restored:
    """Replace every record with those of a backup."""
    force, library = call.flag("force"), call.leadership.sources
    text, batch = bytearray(), dict[str, bytes]()
    size = 0
    async for line in _lines(call.request):
        if not line.startswith(_BLOB):
            text += line
            _check_size(text)
            continue
        backup.check_may_replace(call.leader.state, force=force)
        try:
            blob = b64decode(line.rstrip().removeprefix(_BLOB).removesuffix(b'"}'), validate=True)
        except NotBase64:
            raise Invalid(_NOT_WHOLE) from None
        if len(blob) > sources.BLOB_BYTES:
            raise Invalid(_NOT_WHOLE)
        batch[sources.digest(blob)] = blob
        if (size := size + len(blob)) > sources.BATCH_BYTES:
            await library.add(batch, unlimited=True)
            batch, size = {}, 0
    if batch:
        await library.add(batch, unlimited=True)
    records = await asyncio.to_thread(backup.read_backup, bytes(text))
    restored = await asyncio.to_thread(ClusterState, records, call.leader.state.settings, 0, 0)
    for source in kept_sources(restored):
        if (await library.survey(source)).missing:
            raise Invalid(_NOT_WHOLE)
    await call.leader.replace_all(partial(backup.restored, records=records, force=force))
    await wait_at_most(_RECOVERY_S, call.controller.led_after(call.leadership))
    return Restored(
        cluster=next(record.id for record in records if type(record) is ClusterRecord),
        apps=sum(type(record) is AppRecord for record in records),
    )


def _check_size(records: bytearray) -> None:
    if len(records) > backup.MAX_BYTES:
        raise TooLarge(f"The backup has over {backup.MAX_BYTES // 2**20} MiB of records.")


async def _lines(request: web.Request) -> AsyncIterator[bytes]:
    line = bytearray()
    async for piece in _pieces(request):
        *ended, rest = piece.split(b"\n")
        for end in ended:
            yield bytes(line) + end + b"\n"
            line.clear()
        line += rest
        _check_size(line)
    yield bytes(line)


async def _pieces(request: web.Request) -> AsyncIterator[bytes]:
    encoding = request.headers.get("Content-Encoding", "").lower()
    unpacker = zlib.decompressobj(GZIP_OR_ZLIB) if encoding in ("gzip", "deflate") else None
    async for data in request.content.iter_any():
        if unpacker is None:
            yield data
        try:
            while unpacker and (piece := unpacker.decompress(data, _PIECE_BYTES)):
                yield piece
                data = unpacker.unconsumed_tail
        except zlib.error:
            raise Invalid(f"The body is not {encoding}; correct Content-Encoding.") from None
