"""A program that was written against the released `towpath.client`.

It applies the spec in its first argument, and sends a request to each app that the others name.
"""

import asyncio
import json
import sys

from towpath.client import Client, Selection, TowpathError


async def ask(client, app):
    try:
        async with client.app(app).choose_replica(reserve=False) as picked:
            return (await picked.dispatch("GET", "/")).status
    except TowpathError as error:
        return str(error)


async def main(spec, others):
    async with Client() as client:
        changes = await client.apply({"apps": {"made": spec}})
        async with (
            client.app("made").choose_replica() as reserved,
            Selection.from_dict(reserved.to_dict()) as passed_on,
        ):
            reply = await (await passed_on.dispatch("POST", "/generate", json={})).json()
        return {
            "changed": list(changes),
            "reached_its_choice": reply["replica"] == reserved.replica_id,
            "answers": {app: await ask(client, app) for app in others},
            "apps": sorted((await client.status()).apps),
        }


print(json.dumps(asyncio.run(main(json.loads(sys.argv[1]), sys.argv[2:]))))
