// What every page knows while a user is signed in: their role, the status and the events.

import { Api, Refused } from "./api.js";
import { Feed } from "./feed.js";
import { sleep, untilVisible } from "./polling.js";

export class Session {
  role = null;
  status = null;
  /** Newest first. */
  events = [];
  /** When the controller last confirmed `status`, on this browser's clock. */
  heardAt = Date.now();
  /** Why the last attempt to get the status failed, or an empty string. */
  trouble = "";
  #ended = new AbortController();

  /** `redraw` is called after each change. */
  constructor(token, redraw) {
    this.api = new Api(token, this.#ended.signal);
    this.redraw = redraw;
  }

  get isAdmin() {
    return this.role === "admin";
  }

  get hasEnded() {
    return this.#ended.signal.aborted;
  }

  /** Follows the controller until `end` is called. Rejects if the token is refused. */
  run() {
    const [status, events] = [new Feed(this.api, "STATUS"), new Feed(this.api, "EVENTS")];
    const pollStatus = async () => {
      this.role ??= (await this.api.get("v1/whoami")).role;
      await status.poll();
      if (status.value.apps) this.status = status.value;
      [this.heardAt, this.trouble] = [Date.now(), ""];
    };
    const pollEvents = async () => {
      await events.poll();
      this.events = Object.values(events.value).sort((a, b) => b.sequence - a.sequence);
    };
    return Promise.all([
      this.#repeat(pollStatus, (error) => (this.trouble = error.message)),
      this.#repeat(pollEvents, () => {}),
    ]);
  }

  end() {
    this.#ended.abort();
  }

  async #repeat(step, onError) {
    let failures = 0;
    while (!this.hasEnded) {
      try {
        await step();
        failures = 0;
      } catch (error) {
        if (error instanceof Refused) throw error;
        onError(error);
        failures += 1;
      }
      this.redraw();
      await sleep(Math.min(200 * 2 ** failures, 2000) * (0.5 + Math.random() / 2));
      await untilVisible();
    }
  }
}
