// Requests to the controller that served this page.

const TIMEOUT_MS = 30_000;
const MOST_QUOTED = 500;

/** The controller does not take this token. */
export class Refused extends Error {}

/** No whole answer came, so the controller may or may not have acted on the request. */
export class Unanswered extends Error {}

export class Api {
  #token;
  #signal;

  /** Every request ends with an `AbortError` when `signal` aborts. */
  constructor(token, signal) {
    this.#token = token;
    this.#signal = signal;
  }

  /** `query` is anything that `URLSearchParams` takes. */
  get(path, query = {}) {
    return this.call("GET", `${path}?${new URLSearchParams(query)}`);
  }

  async call(method, path, body) {
    const response = await this.open(method, path, body, AbortSignal.timeout(TIMEOUT_MS));
    return JSON.parse(await response.text().catch(this.#giveUp));
  }

  /** A successful response whose body is yet to be read. Errors carry a sentence for the user. */
  async open(method, path, body, signal) {
    const response = await fetch(path, {
      method,
      headers: { Authorization: `Bearer ${this.#token}`, "Content-Type": "application/json" },
      body: JSON.stringify(body),
      cache: "no-store",
      signal: AbortSignal.any([this.#signal, signal]),
    }).catch(this.#giveUp);
    if (response.ok) return response;
    const sentence = reason(response, await response.text().catch(this.#giveUp));
    throw [401, 403, 429].includes(response.status) ? new Refused(sentence) : new Error(sentence);
  }

  #giveUp = () => {
    this.#signal.throwIfAborted();
    throw new Unanswered("The controller cannot be reached.");
  };
}

/** A model server may give its reason in any form, so one that is not known is quoted. */
function reason({ status, headers }, text) {
  // A whole page comes from a proxy in front of the controller, and says no more than its status.
  const isPage = headers.get("Content-Type")?.startsWith("text/html");
  const quoted = isPage ? "" : text.trim().slice(0, MOST_QUOTED);
  const fallback = `The request failed with status ${status}${quoted ? `: ${quoted}` : "."}`;
  try {
    return errorIn(JSON.parse(text)) || fallback;
  } catch {
    return fallback;
  }
}

/** The controller's `error` is a sentence, and that of a model server is an object. */
export const errorIn = (body) =>
  [body?.error?.message, body?.error, body?.message].find((each) => typeof each === "string");
