// Every change is confirmed in a dialog first.

import { Unanswered } from "../data/api.js";
import { html, show } from "../dom.js";
import { button, notice, prose } from "./elements.js";

const DOUBT = "The change may have been made; check before you try again.";
const OUTDATED = "This has changed since the dialog opened, so nothing was done; open it again.";

export const field = (label, attributes) => html("label", {}, label, html("input", attributes));

/**
 * Shows `content(values)`, and calls `run(values)` once the user presses `verb`. The values are
 * those of its fields.
 * If `run` fails, the dialog stays open and says why. If it returns elements, they are shown.
 *
 * `preview` may try the change first, and return warnings. If it fails, the change is not offered.
 * `subject` gets what the dialog is about. If that is different by the time of the press, the
 * change is refused, since the user has confirmed something else. `shown` is its value, if the
 * page has it already.
 */
export async function confirm({ title, content, verb, dangerous, preview, subject, shown, run }) {
  const dialog = html("dialog", { class: "card", "aria-label": title });
  let [warnings, result, error, ready] = [[], null, "", !preview && !subject];
  let sent = false;

  async function submit(event) {
    event.preventDefault();
    const values = typed();
    [ready, sent, error] = [false, true, ""];
    draw();
    try {
      if (subject && JSON.stringify(await subject()) !== JSON.stringify(shown))
        throw new Error(OUTDATED);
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

  const typed = () => Object.fromEntries(new FormData(dialog.querySelector("form") ?? undefined));

  function draw() {
    const kind = dangerous ? "danger" : "primary";
    const buttons = [
      // A change that has been sent cannot be cancelled.
      button(sent ? "Close" : "Cancel", () => dialog.close()),
      !result && html("button", { class: kind, disabled: !ready }, verb),
    ];
    const form = html(
      "form",
      { onsubmit: submit, oninput: draw },
      html("h2", {}, title),
      result ?? [content(typed()), warnings.map((warning) => notice(warning))],
      error && html("p", { class: "notice bad", role: "alert" }, prose(error)),
      html("div", { class: "controls" }, buttons),
    );
    show(dialog, form);
  }

  function open() {
    document.body.append(dialog);
    dialog.showModal();
  }

  // The event comes a frame late, and by then an answer may have opened the dialog again.
  dialog.addEventListener("close", () => dialog.open || dialog.remove());
  draw();
  open();
  if (ready) return;
  try {
    shown ??= await subject?.();
    [warnings, ready] = [(await preview?.(shown)) ?? [], true];
  } catch (failure) {
    error = failure.message;
  }
  draw();
  dialog.querySelector("input")?.select();
}
