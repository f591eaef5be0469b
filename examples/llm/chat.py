"""Stream an answer with the official OpenAI client: python3 chat.py [QUESTION] [--url URL]"""

import argparse
import sys
import time

from openai import OpenAI

parser = argparse.ArgumentParser()
parser.add_argument("question", nargs="?", default="What is a canal?")
parser.add_argument("--url", default="http://127.0.0.1:8000/chat/v1")
arguments = parser.parse_args()

# No retry is needed: a request that finds no replica waits in the proxy while one starts.
client = OpenAI(base_url=arguments.url, api_key="unused", max_retries=0)
asked, arrivals = time.monotonic(), []
for chunk in client.chat.completions.create(
    model="HuggingFaceTB/SmolLM2-135M-Instruct",
    messages=[{"role": "user", "content": arguments.question}],
    max_tokens=60,
    stream=True,
):
    if chunk.choices and (text := chunk.choices[0].delta.content):
        arrivals.append(time.monotonic() - asked)
        print(text, end="", flush=True)
print()
if arrivals:
    print(
        f"{len(arrivals)} pieces, from {arrivals[0]:.1f} s to {arrivals[-1]:.1f} s", file=sys.stderr
    )
