// Requests, tokens and cost over time, by model or by key.

import { addressFilters } from "../data/filters.js";
import { Polled } from "../data/polling.js";
import { html } from "../dom.js";
import { button, card, choice, fact, figure, muted, notice } from "../parts/elements.js";
import { section, table } from "../parts/elements.js";
import { count, moment, money, sum } from "../parts/format.js";
import { Pager } from "../parts/pager.js";
import { usageChart, usageName } from "../parts/usage-chart.js";

const CHOICES = {
  measure: { tokens: "Tokens", requests: "Requests", cost: "Cost" },
  by: { model: "By model", key: "By key" },
  since: {
    "24h": "24 hours",
    today: "Today",
    "7d": "7 days",
    month: "This month",
    "30d": "30 days",
  },
};

/** Each column's value, by which it is also sorted. */
const VALUES = {
  Key: (row) => usageName(row.key),
  Model: (row) => usageName(row.model),
  Requests: (row) => row.requests,
  "Input tokens": (row) => row.input_tokens,
  "Of those cached": (row) => row.cached_tokens,
  "Output tokens": (row) => row.output_tokens,
  "Requests estimated": (row) => row.estimated,
  "Requests not metered": (row) => row.unmetered,
  Cost: (row) => row.cost,
};
const COLUMNS = { ...VALUES, Cost: (row) => figure(money(row.cost)) };
const MEASURES = {
  tokens: (row) => row.input_tokens + row.output_tokens,
  requests: VALUES.Requests,
  cost: VALUES.Cost,
};

/** Numbers fall, and names rise. */
const inOrder = (value) => (a, b) =>
  typeof value(a) === "number" ? value(b) - value(a) : value(a).localeCompare(value(b));

const sums = (rows) =>
  html(
    "dl",
    { class: "totals" },
    ["Requests", "Input tokens", "Output tokens"].map((title) =>
      fact(title, count(sum(rows.map(VALUES[title])))),
    ),
    fact("Cost", money(sum(rows.map(VALUES.Cost)))),
  );

export function usagePage(context) {
  const { session, redraw } = context;
  const allowed = Object.entries(CHOICES).map(([name, options]) => [name, Object.keys(options)]);
  const defaults = { ...Object.fromEntries(allowed), sort: ["", ...Object.keys(VALUES)] };
  const [chosen, choose] = addressFilters(defaults, () => {
    polled.refresh();
    redraw();
  });
  const pager = new Pager(50, redraw);
  const polled = new Polled(context, 5000, async () => {
    const { by, since, measure } = chosen;
    const history = await session.api.get("v1/usage/history", { by, since, measure });
    return { history, totals: await session.api.get("v1/usage", { since }) };
  });

  const control = ([name, options]) =>
    choice(name, options, chosen[name], (value) => choose({ [name]: value, sort: "" }));
  const header = (title) =>
    button(title, () => choose({ sort: title }), { "aria-pressed": `${chosen.sort === title}` });

  return () => {
    if (!polled.value) return notice(polled.error);
    const { history, totals } = polled.value;
    const rows = totals.usage.toSorted(inOrder(VALUES[chosen.sort] ?? MEASURES[chosen.measure]));
    return [
      notice(polled.error),
      section(
        "Usage",
        Object.entries(CHOICES).map(control),
        sums(rows),
        card(usageChart(history, chosen.measure)),
      ),
      section(
        "By key and model",
        totals.since && muted(`since ${moment(totals.since)}; days and months are UTC's`),
        card(table(pager.slice(rows), COLUMNS, { header })),
        pager.controls(rows),
      ),
    ];
  };
}
