// Usage over time, as stacked bars.

import { html, svg } from "../dom.js";
import { muted, remark } from "./elements.js";
import { count, moment, money, sum } from "./format.js";

const HEIGHT = 100;
const DAY_S = 86400;
// The controller's days begin at midnight UTC.
const DAY = new Intl.DateTimeFormat([], { dateStyle: "medium", timeZone: "UTC" });

export const usageName = (name) => (name === "*" ? "(others)" : name || "(no key)");

/** `measure` is `requests`, `tokens` or `cost`. */
export function usageChart({ start, step_s: stepS, series }, measure) {
  if (!series.length) return remark("No requests in this period.", "empty muted");
  const totals = series[0][measure].map((_, step) => sum(series.map((s) => s[measure][step])));
  const peak = Math.max(...totals);
  const [format, unit] = measure === "cost" ? [money, "spent"] : [count, measure];
  const when = (step) => {
    const seconds = start + step * stepS;
    return stepS === DAY_S ? DAY.format(seconds * 1000) : moment(seconds);
  };

  const bar = (_, step) => {
    let y = HEIGHT;
    return series.map(({ name, [measure]: values }, index) => {
      if (!values[step]) return null;
      const height = (HEIGHT * values[step]) / peak;
      y -= height;
      const title = `${usageName(name)}, ${when(step)}: ${format(values[step])} ${unit}`;
      const place = { class: `series-${index}`, x: step + 0.12, width: 0.76, y, height };
      return svg("rect", place, svg("title", {}, title));
    });
  };
  const entry = ({ name, [measure]: values }, index) => {
    const swatch = html("i", { class: `swatch series-${index}` });
    return html("li", {}, swatch, usageName(name), " ", muted(format(sum(values))));
  };

  const frame = { viewBox: `0 0 ${totals.length} ${HEIGHT}`, preserveAspectRatio: "none" };
  return html(
    "figure",
    { class: "chart" },
    muted(`${format(peak)} ${unit} ${stepS === DAY_S ? "a day" : "an hour"}`),
    svg("svg", frame, totals.map(bar)),
    html("figcaption", {}, html("span", {}, when(0)), html("span", {}, "now")),
    html("ul", { class: "legend" }, series.map(entry)),
  );
}
