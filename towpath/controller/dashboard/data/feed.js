// Following one long-poll key of the controller.

// A short wait makes a controller that works answer often, so that silence soon means trouble.
const WAIT_S = 2;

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

export class Feed {
  value = {};
  #cursor = "";

  constructor(api, key) {
    this.api = api;
    this.key = key;
  }

  /** Wait for a change, or for `WAIT_S`, and bring `value` up to date. */
  async poll() {
    const query = { cursor: this.#cursor, delta: 1, wait: WAIT_S };
    const reply = await this.api.get(`v1/watch/${this.key}`, query);
    this.#cursor = reply.cursor;
    if (reply.kind === "snapshot") this.value = reply.value;
    if (reply.kind === "delta") this.value = reply.patches.reduce(merge, this.value);
  }
}
