"""Reserves both servers first, so that no prompt is prefilled without a slot to decode it in."""

import asyncio
import sys

from towpath.client import Client, TowpathError


async def ask(prompt: str) -> None:
    async with (
        Client() as client,
        client.app("decode").choose_replica() as decode,
        client.app("prefill").choose_replica() as prefill,
    ):
        print(f"prefill on {prefill.replica_id}, decode on {decode.replica_id}", file=sys.stderr)
        body = {"prompt": prompt, "decode": decode.to_dict()}
        response = await prefill.dispatch("POST", "/generate", json=body)
        if not response.ok:
            sys.exit(await response.text())
        async for line in response.content:
            print(line.decode().strip(), end=" ", flush=True)
        print()


try:
    asyncio.run(ask(" ".join(sys.argv[1:]) or "the horse pulls the barge along the canal"))
except TowpathError as error:
    sys.exit(str(error))
