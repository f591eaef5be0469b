// Every change is confirmed in a dialog first.

import { Unanswered } from "../data/api.js";
import { html, show } from "../dom.js";
import { button, notice, prose } from "./elements.js";

const DOUBT = "The change may have been made; check before you try again.";

export const field = (label, attributes) => html("label", {}, label, html("input", attributes));

/**
 * Shows `content()`, and calls `run` with the values of its fields once the user presses `verb`.
 * If `run` fails, the dialog stays open and says why. If it returns elements, they are shown.
 *
 * `preview` may try the change first, and return warnings. If it fails, the change is not offered.
 */
export async function confirm({ title, content, verb, dangerous, preview, run }) {
  const dialog = html("dialog", { class: "card", "aria-label": title });
  let [warnings, result, error, ready] = [[], null, "", !preview];
  let sent = false;

  async function submit(event) {
    event.preventDefault();
    const values = Object.fromEntries(new FormData(event.target));
    [ready, sent, error] = [false, true, ""];
    draw();
    try {
      result = await run(values);
      if (!result) return dialog.close();
    } catch (failure) {
      if (failure.name === "AbortError") return; // The user has signed out.
      sent = failure instanceof Unanswered;
      [ready, error] = [true, sent ? `${failure.message} ${DOUBT}` : failure.message];
    }
    // Neither a secret nor a failure can be fetched again, so a closed dialog opens for them.
    if (!dialog.open) open();
    draw();
  }

  function draw() {
    const kind = dangerous ? "danger" : "primary";
    const buttons = [
      // A change that has been sent cannot be cancelled.
      button(sent ? "Close" : "Cancel", () => dialog.close()),
      !result && html("button", { class: kind, disabled: !ready }, verb),
    ];
    const form = html(
      "form",
      { onsubmit: submit },
      html("h2", {}, title),
      result ?? [content(), warnings.map((warning) => notice(warning))],
      error && html("p", { class: "notice bad", role: "alert" }, prose(error)),
      html("div", { class: "controls" }, buttons),
    );
    show(dialog, form);
  }

  function open() {
    document.body.append(dialog);
    dialog.showModal();
  }

  dialog.addEventListener("close", () => dialog.remove());
  draw();
  open();
  if (!preview) return;
  try {
    [warnings, ready] = [await preview(), true];
  } catch (failure) {
    error = failure.message;
  }
  draw();
  dialog.querySelector("input")?.select();
}
