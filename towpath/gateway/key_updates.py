"""Takes the keys that the controller sends, so that they change while no agent runs."""

import asyncio
from pathlib import Path

from pydantic import ValidationError

from towpath.gateway import files
from towpath.gateway.errors import ApiError, bad_request
from towpath.gateway.request import Request
from towpath.gateway.server import ClientConnection
from towpath.wire.gateway import KeyRing


async def take_keys(
    directory: Path, config: files.Config, client: ClientConnection, request: Request
) -> None:
    """Answers once the keys are on disk. Every worker checks that file at each request."""
    if not request.is_from_cluster(config):
        raise ApiError(401, "Only this cluster's controller may send keys.")
    body = bytearray()
    await client.read_body(body.extend)
    try:
        keys = KeyRing.model_validate_json(body)
        await asyncio.to_thread(files.save_keys, directory, keys, config)
    except ValidationError:
        raise bad_request("The keys are not understood; upgrade this node.") from None
    except OSError as error:
        raise ApiError(503, f"Cannot save the keys ({error.strerror}); free this disk.") from None
    client.reply(204, b"", b"")
