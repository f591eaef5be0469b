"""Stream an answer with the official OpenAI client. OPENAI_API_KEY holds the key, if any."""

import argparse
import os

from openai import OpenAI

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("question", nargs="?", default="What is a canal?")
parser.add_argument("--model", default="smollm2-135m")
parser.add_argument("--url", default="http://127.0.0.1:8000/v1")
arguments = parser.parse_args()

# No retry is needed: a request that finds no free replica waits in the proxy.
key = os.environ.get("OPENAI_API_KEY", "unused")
client = OpenAI(base_url=arguments.url, api_key=key, max_retries=0)
for chunk in client.chat.completions.create(
    model=arguments.model,
    messages=[{"role": "user", "content": arguments.question}],
    max_tokens=60,
    temperature=0,
    stream=True,
):
    print(chunk.choices[0].delta.content or "", end="", flush=True)
print()
