"""Chats of several turns with the real llama-server, to measure what its prompt cache saves."""

import random
from concurrent.futures import ThreadPoolExecutor

from tests.harness.chats import CHAT

SYSTEM = {"role": "system", "content": "Be brief."}
WORDS = ["boat", "horse", "rope", "lock", "water", "bridge", "coal", "mile", "gate", "bank"]


def computed_tokens(nodes, model, *, seed, chats, clients, opening_words, turns=6) -> int:
    """The prompt tokens that the servers had to compute for these chats.

    All chats share a system prompt. Each opens with a text of its own and goes on with short
    questions, and each turn enters at a random node.
    """

    def converse(number):
        chance = random.Random(f"{seed}/{number}")
        messages, computed = [SYSTEM], 0
        for turn in range(turns):
            text = " ".join(chance.choices(WORDS, k=3 if turn else opening_words))
            messages.append({"role": "user", "content": text})
            body = {"model": model, "messages": messages, "max_tokens": 1, "temperature": 0}
            reply = chance.choice(nodes).post(CHAT, json=body, timeout_s=300)
            assert reply.status == 200, reply
            messages.append(reply.json["choices"][0]["message"])
            computed += reply.json["timings"]["prompt_n"]
        return computed

    with ThreadPoolExecutor(clients) as pool:
        return sum(pool.map(converse, range(chats)))
