// The last requests for models, and each model's time to the first token.

import { addressFilters } from "../data/filters.js";
import { Polled } from "../data/polling.js";
import { html } from "../dom.js";
import { card, choice, figure, muted, notice, remark, search } from "../parts/elements.js";
import { section, table } from "../parts/elements.js";
import { byName, counted, exactly, moment, money, some } from "../parts/format.js";
import { Pager } from "../parts/pager.js";
import { usageName } from "../parts/usage-chart.js";

const MOST = 1000;
const SHOWN = { all: "All", errors: "Errors", fallbacks: "Fallbacks" };

const fellBack = ({ model, served_by: other }) => Boolean(other) && other !== model;
/** A stream that breaks has already been given its status. */
const failed = ({ status, reason }) => status >= 400 || Boolean(reason?.includes("cut short"));
const TESTS = { all: () => true, errors: failed, fallbacks: fellBack };
const time = (seconds) => typeof seconds === "number" && figure(exactly(seconds));

const COLUMNS = {
  Time: ({ at }) => muted(moment(at)),
  Key: ({ key }) => typeof key === "string" && usageName(key),
  Model: (each) => [each.model, fellBack(each) && ` → ${each.served_by}`, remark(each.replica)],
  Status: ({ status, reason }) => [
    html("span", { class: status >= 400 && "bad" }, `${status}`),
    remark(reason),
  ],
  Input: (each) => each.input_tokens,
  Output: (each) => each.output_tokens,
  Cost: ({ cost }) => cost > 0 && figure(money(cost)),
  Waited: (each) => time(each.wait_s),
  "First token": (each) => time(each.first_token_s),
  "In all": (each) => time(each.total_s),
};

function firstTokens(requests) {
  const byModel = Object.create(null);
  for (const { served_by: model, first_token_s: seconds } of requests)
    if (typeof seconds === "number") (byModel[model] ??= []).push(seconds);
  const rows = byName(byModel).map(([model, all]) => [model, all.sort((a, b) => a - b)]);
  const quantile =
    (share) =>
    ([, all]) =>
      time(all[Math.ceil(share * all.length) - 1]);
  const columns = {
    Model: ([model]) => model,
    Streams: ([, all]) => all.length,
    Median: quantile(0.5),
    "95th percentile": quantile(0.95),
    Longest: quantile(1),
  };
  return table(rows, columns, { key: ([model]) => model, empty: "None of them was streamed." });
}

export function requestsPage(context) {
  const { session, redraw } = context;
  const pager = new Pager(50, redraw);
  let read = { requests: [], cursor: {} };
  const defaults = { key: "", model: "", only: Object.keys(SHOWN) };
  const [filter, setFilter] = addressFilters(defaults, () => {
    read = { requests: [], cursor: {} };
    pager.rewind();
    polled.refresh();
    redraw();
  });
  const polled = new Polled(context, 2000, async () => {
    const [into, key, model] = [read, filter.key || null, filter.model || null];
    const query = { key, model, limit: MOST, cursor: into.cursor };
    const page = await session.api.call("POST", "v1/requests", query);
    into.requests = [...page.requests, ...into.requests].sort((a, b) => b.at - a.at).slice(0, MOST);
    into.cursor = page.cursor;
    return page;
  });

  return () => {
    const [{ requests }, unreachable] = [read, polled.value?.unreachable ?? []];
    const shown = requests.filter(TESTS[filter.only]);
    const empty = `No request matches${requests.length < MOST ? "" : ` among the last ${MOST}`}.`;
    const options = { key: (each) => `${each.at} ${each.node}`, empty };
    const controls = [
      choice("Show", SHOWN, filter.only, (only) => setFilter({ only })),
      search("Key", filter.key, (key) => setFilter({ key }), "A key's whole name"),
      search("Model", filter.model, (model) => setFilter({ model }), "A model's whole name"),
    ];
    return [
      notice(polled.error),
      unreachable.length > 0 && notice(`These nodes did not answer: ${some(unreachable)}.`),
      section(
        "Time to first token",
        muted(`of the last ${counted(requests.length, "request")}`),
        card(firstTokens(requests)),
      ),
      section(
        "Requests",
        controls,
        card(table(pager.slice(shown), COLUMNS, options)),
        pager.controls(shown),
      ),
    ];
  };
}
