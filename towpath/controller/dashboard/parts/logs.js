// The live output of an app's replicas. Only admins may read it.

import { Polled } from "../data/polling.js";
import { html } from "../dom.js";
import { muted, notice, section } from "./elements.js";
import { plain, some } from "./format.js";

const MOST_LINES = 500;

const row = ({ number, replica, text }) =>
  html("div", { "data-key": number }, muted(replica), " ", plain(text));

/** Follows the logs while `wanted()`. Returns a function that draws them. */
export function followLogs(context, name, wanted) {
  let [lines, cursor, received] = [[], {}, 0];
  const polled = new Polled(context, 1000, async () => {
    if (!wanted()) return null;
    const page = await context.session.api.call("POST", `v1/apps/${name}/logs`, { cursor });
    const numbered = page.lines.map((line) => ({ ...line, number: ++received }));
    [lines, cursor] = [[...lines, ...numbered].slice(-MOST_LINES), page.cursor];
    return page;
  });

  return () => {
    const unreachable = polled.value?.unreachable ?? [];
    const content = html("pre", {}, lines.length ? lines.map(row) : muted("No output yet."));
    return section(
      "Logs",
      muted(`live, up to ${MOST_LINES} lines`),
      notice(polled.error),
      unreachable.length > 0 && notice(`These nodes did not answer: ${some(unreachable)}.`),
      html("div", { class: "card logs", tabindex: 0 }, content),
    );
  };
}
