// Requests and tokens over time, by model or by key.

import { Polled } from "../data/polling.js";
import { card, choice, muted, notice, section, table } from "../parts/elements.js";
import { moment } from "../parts/format.js";
import { Pager } from "../parts/pager.js";
import { usageChart, usageName } from "../parts/usage-chart.js";

const CHOICES = {
  measure: { tokens: "Tokens", requests: "Requests" },
  by: { model: "By model", key: "By key" },
  since: { "24h": "24 hours", "7d": "7 days", "30d": "30 days" },
};

const COLUMNS = {
  Key: (row) => usageName(row.key),
  Model: (row) => usageName(row.model),
  Requests: (row) => row.requests,
  "Input tokens": (row) => row.input_tokens,
  "Of those cached": (row) => row.cached_tokens,
  "Output tokens": (row) => row.output_tokens,
  "Requests estimated": (row) => row.estimated,
  "Requests not metered": (row) => row.unmetered,
};

export function usagePage(context) {
  const { session, redraw } = context;
  const chosen = { measure: "tokens", by: "model", since: "24h" };
  const pager = new Pager(50, redraw);
  const polled = new Polled(context, 5000, async () => {
    const { by, since } = chosen;
    const history = await session.api.get("v1/usage/history", { by, since });
    return { history, totals: await session.api.get("v1/usage", { since }) };
  });

  const control = ([name, options]) =>
    choice(name, options, chosen[name], (value) => {
      chosen[name] = value;
      polled.refresh();
      redraw();
    });

  return () => {
    if (!polled.value) return notice(polled.error);
    const { history, totals } = polled.value;
    const rows = totals.usage.toSorted((a, b) => b.requests - a.requests);
    return [
      notice(polled.error),
      section(
        "Usage",
        Object.entries(CHOICES).map(control),
        card(usageChart(history, chosen.measure)),
      ),
      section(
        "By key and model",
        totals.since && muted(`since ${moment(totals.since)}`),
        card(table(pager.slice(rows), COLUMNS)),
        pager.controls(rows),
      ),
    ];
  };
}
