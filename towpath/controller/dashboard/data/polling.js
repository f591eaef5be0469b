// Asking the controller again and again.

export const sleep = (ms) => new Promise((resume) => setTimeout(resume, ms));

/** A browser has six connections to a server for all its tabs, so hidden tabs ask for nothing. */
export async function untilVisible() {
  while (document.hidden) await sleep(250);
}

/** The latest result of `load`, which runs every `periodMs` for as long as a page is open. */
export class Polled {
  value = null;
  /** Why the last attempt failed, or an empty string. `value` is then that of an earlier one. */
  error = "";
  #wake = () => {};

  constructor({ signal, redraw }, periodMs, load) {
    this.#run(signal, redraw, periodMs, load);
  }

  /** Load again without waiting for the period to end. */
  refresh = () => this.#wake();

  async #run(signal, redraw, periodMs, load) {
    await untilVisible();
    while (!signal.aborted) {
      const woken = new Promise((wake) => (this.#wake = wake));
      try {
        [this.value, this.error] = [await load(), ""];
      } catch (error) {
        this.error = error.message;
      }
      redraw();
      await Promise.race([woken, sleep(periodMs)]);
      await untilVisible();
    }
  }
}
