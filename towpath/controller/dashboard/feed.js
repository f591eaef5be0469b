// Following one long-poll key of the controller.

const WAIT_S = 20;
const GRACE_S = 10;

/** The controller does not take this token for this key. */
export class Refused extends Error {}

const isObject = (value) => typeof value === "object" && value !== null && !Array.isArray(value);

/** RFC 7396. It goes through a Map, since users choose keys and `__proto__` is a fine label. */
function merge(target, patch) {
  if (!isObject(patch)) return patch;
  const members = new Map(isObject(target) ? Object.entries(target) : []);
  for (const [name, change] of Object.entries(patch)) {
    if (change === null) members.delete(name);
    else members.set(name, merge(members.get(name), change));
  }
  return Object.fromEntries(members);
}

async function poll(key, query, token, signal) {
  const response = await fetch(`v1/watch/${key}?${new URLSearchParams(query)}`, {
    headers: { Authorization: `Bearer ${token}` },
    cache: "no-store",
    signal: AbortSignal.any([signal, AbortSignal.timeout((query.wait + GRACE_S) * 1000)]),
  }).catch(() => {
    throw new Error("The controller cannot be reached.");
  });
  if (response.ok) return response.json();
  const problem = await response.json().catch(() => ({}));
  const sentence = problem.error ?? `The controller answered ${response.status}.`;
  throw [401, 403, 429].includes(response.status) ? new Refused(sentence) : new Error(sentence);
}

/**
 * Calls `onValue` with each version, and `onTrouble` after each poll with a sentence or null.
 * Retries until `signal` aborts; rejects only with `Refused`.
 */
export async function follow(key, { token, signal, onValue, onTrouble }) {
  let value = {};
  let cursor = "";
  let failures = 0;
  while (!signal.aborted) {
    let reply;
    try {
      reply = await poll(key, { cursor, delta: 1, wait: failures ? 0 : WAIT_S }, token, signal);
    } catch (error) {
      if (signal.aborted) return;
      if (error instanceof Refused) throw error;
      onTrouble(error.message);
      const pauseMs = Math.min(100 * 2 ** failures++, 2000) * (0.5 + Math.random() / 2);
      await new Promise((resume) => setTimeout(resume, pauseMs));
      continue;
    }
    failures = 0;
    cursor = reply.cursor;
    onTrouble(null);
    if (reply.kind === "unchanged") continue;
    value = reply.kind === "snapshot" ? reply.value : reply.patches.reduce(merge, value);
    onValue(value);
  }
}
