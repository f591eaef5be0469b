// The live output of an app's replicas. Only admins may read it.

import { addressFilters } from "../data/filters.js";
import { Polled } from "../data/polling.js";
import { html } from "../dom.js";
import { choice, muted, notice, search, section } from "./elements.js";
import { moment, plain, some } from "./format.js";

const MOST_LINES = 500;

const SPANS = { latest: "Latest", hour: "Last hour", day: "Last day" };
const SECONDS = { hour: 3600, day: 86400 };

const row = ({ number, time, replica, stopped, text }) =>
  html(
    "div",
    { "data-key": number },
    muted(`${moment(time)} ${replica}${stopped ? " (stopped)" : ""}`),
    " ",
    plain(text),
  );

/** Follows the logs while `wanted()`. Returns a function that draws them. */
export function followLogs(context, name, wanted) {
  const { session, redraw } = context;
  let [read, received] = [{ lines: [], cursor: {} }, 0];
  const [filter, setFilter] = addressFilters({ since: Object.keys(SPANS), replica: "" }, () => {
    read = { lines: [], cursor: {} };
    polled.refresh();
    redraw();
  });
  const polled = new Polled(context, 1000, async () => {
    if (!wanted()) return null;
    const into = read;
    const back = SECONDS[filter.since];
    const span = back && { since: session.status.time - back, tail: MOST_LINES };
    const query = { cursor: into.cursor, replica: filter.replica || null, ...span };
    const page = await session.api.call("POST", `v1/apps/${name}/logs`, query);
    const numbered = page.lines.map((line) => ({ ...line, number: ++received }));
    into.lines = [...into.lines, ...numbered].sort((a, b) => a.time - b.time).slice(-MOST_LINES);
    into.cursor = page.cursor;
    return page;
  });

  return () => {
    const [{ lines }, unreachable] = [read, polled.value?.unreachable ?? []];
    const content = html("pre", {}, lines.length ? lines.map(row) : muted("No output yet."));
    return section(
      "Logs",
      [
        muted(`live, up to ${MOST_LINES} lines`),
        choice("Since", SPANS, filter.since, (since) => setFilter({ since })),
        search("Replica or run", filter.replica, (replica) => setFilter({ replica })),
      ],
      notice(polled.error),
      unreachable.length > 0 && notice(`These nodes did not answer: ${some(unreachable)}.`),
      html("div", { class: "card logs", tabindex: 0 }, content),
    );
  };
}
