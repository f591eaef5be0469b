// Requests to the controller that served this page.

const TIMEOUT_MS = 30_000;

/** The controller does not take this token. */
export class Refused extends Error {}

export class Api {
  #token;
  #signal;

  /** Every request ends when `signal` aborts. */
  constructor(token, signal) {
    this.#token = token;
    this.#signal = signal;
  }

  /** `query` is anything that `URLSearchParams` takes. */
  get(path, query = {}) {
    return this.call("GET", `${path}?${new URLSearchParams(query)}`);
  }

  async call(method, path, body) {
    return (await this.open(method, path, body, AbortSignal.timeout(TIMEOUT_MS))).json();
  }

  /** A successful response whose body is yet to be read. Errors carry a sentence for the user. */
  async open(method, path, body, signal) {
    const response = await fetch(path, {
      method,
      headers: { Authorization: `Bearer ${this.#token}`, "Content-Type": "application/json" },
      body: JSON.stringify(body),
      cache: "no-store",
      signal: AbortSignal.any([this.#signal, signal]),
    }).catch(() => {
      throw new Error("The controller cannot be reached.");
    });
    if (response.ok) return response;
    const problem = await response.json().catch(() => null);
    const sentence = errorIn(problem) ?? `The request failed with status ${response.status}.`;
    throw [401, 403, 429].includes(response.status) ? new Refused(sentence) : new Error(sentence);
  }
}

/** The controller's `error` is a sentence, and that of a model server is an object. */
export const errorIn = (body) =>
  [body?.error?.message, body?.error, body?.message].find((each) => typeof each === "string");
