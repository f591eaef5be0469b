// A chat request as a curl command and as Python, for use through the public endpoint.

import { byName } from "./format.js";

const ANY_ADDRESS = /^(0\.0\.0\.0|\[::\]):/;

/** The endpoint's URL on the first node that serves it. */
export function endpointUrl(nodes, route) {
  for (const [, { proxy, address }] of byName(nodes)) {
    const scheme = ["http", "https"].find((each) => proxy.listeners[each]);
    if (!scheme || proxy.state !== "HEALTHY") continue;
    const host = address.includes(":") ? `[${address}]` : address;
    return `${scheme}://${proxy.listeners[scheme].replace(ANY_ADDRESS, `${host}:`)}${route}`;
  }
  return `http://NODE:8000${route}`;
}

const shellWord = (text) => `'${text.replaceAll("'", "'\\''")}'`;

export const curl = ({ url, needsKey, model, messages }) =>
  [
    `curl -N ${shellWord(`${url}/chat/completions`)}`,
    needsKey && '-H "Authorization: Bearer $OPENAI_API_KEY"',
    "-H 'Content-Type: application/json'",
    `-d ${shellWord(JSON.stringify({ model, messages, stream: true }))}`,
  ]
    .filter(Boolean)
    .join(" \\\n  ");

// A JSON string is also a Python string.
const literal = JSON.stringify;

const message = ({ role, content }) => `{"role": ${literal(role)}, "content": ${literal(content)}}`;

export const python = ({ url, needsKey, model, messages }) => `from openai import OpenAI

${needsKey ? "# The key comes from $OPENAI_API_KEY.\n" : ""}\
client = OpenAI(base_url=${literal(url)}${needsKey ? "" : ', api_key="unused"'})
stream = client.chat.completions.create(
    model=${literal(model)},
    messages=[
${messages.map((each) => `        ${message(each)},`).join("\n")}
    ],
    stream=True,
)
for chunk in stream:
    for choice in chunk.choices:
        print(choice.delta.content or "", end="", flush=True)`;
