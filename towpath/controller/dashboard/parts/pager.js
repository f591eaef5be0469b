// Long lists are shown a page at a time, since all that is shown is drawn again every second.

import { html } from "../dom.js";
import { button, muted } from "./elements.js";
import { count } from "./format.js";

export class Pager {
  #first = 0;

  constructor(size, onTurn) {
    this.size = size;
    this.onTurn = onTurn;
  }

  rewind() {
    this.#first = 0;
  }

  /** The items of the present page. */
  slice(items) {
    if (this.#first >= items.length) this.rewind();
    return items.slice(this.#first, this.#first + this.size);
  }

  controls({ length }) {
    if (length <= this.size) return null;
    const last = Math.min(length, this.#first + this.size);
    const turn = (pages) => () => {
      this.#first = Math.max(0, this.#first + pages * this.size);
      this.onTurn();
    };
    return html(
      "nav",
      { class: "controls", "aria-label": "Pages" },
      muted(`${count(this.#first + 1)} to ${count(last)} of ${count(length)}`),
      button("Previous", turn(-1), { disabled: this.#first === 0 }),
      button("Next", turn(1), { disabled: last === length }),
    );
  }
}
