// An app's recent traffic, as a plot and as figures. The leader keeps the history. A step of
// which it knows nothing is null, and is drawn as a gap.

import { html, svg } from "../dom.js";
import { fact } from "./elements.js";
import { count, counted, duration, rate, sum } from "./format.js";

const HEIGHT = 60;
const RATE_STEPS = 3;

/** `series` from its first known step, or null while there is none. */
export function recent(series, stepS) {
  const first = series?.requests.findIndex((value) => value !== null) ?? -1;
  if (first < 0) return null;
  const [requests, errors] = [series.requests.slice(first), series.errors.slice(first)];
  return { requests, errors, stepS, period: duration(requests.length * stepS) };
}

export function presentRate(traffic) {
  const known = traffic?.requests.slice(-RATE_STEPS).filter((value) => value !== null) ?? [];
  return known.length ? sum(known) / (known.length * traffic.stepS) : null;
}

export function errorsFact(traffic) {
  if (!traffic) return fact("Errors", "–");
  const errors = Math.round(sum(traffic.errors));
  const shown = html("span", { class: errors > 0 && "bad" }, count(errors));
  return fact(`Errors in ${traffic.period}`, shown);
}

/** The stretches of steps that are all known or all unknown, each as `{ start, values }`. */
function stretches(steps) {
  const found = [];
  steps.forEach((value, start) => {
    if (start === 0 || (value === null) !== (steps[start - 1] === null))
      found.push({ start, values: [] });
    found.at(-1).values.push(value);
  });
  return found;
}

function shapes({ requests, errors }, top) {
  const y = (value) => (HEIGHT - 1 - ((HEIGHT - 8) * value) / top).toFixed(1);
  const line = ({ start, values }) =>
    [
      `${start},${y(values[0])}`,
      ...values.map((value, index) => `${start + index + 0.5},${y(value)}`),
      `${start + values.length},${y(values.at(-1))}`,
    ].join(" ");
  return stretches(requests).map((stretch) => {
    const { start, values } = stretch;
    const end = start + values.length;
    if (values[0] === null) {
      const gap = { class: "gap", x: start, width: values.length, height: HEIGHT };
      return svg("rect", gap, svg("title", {}, "No data for this time"));
    }
    const failed = { start, values: errors.slice(start, end) };
    return [
      sum(values) > 0 && [
        svg("polygon", { points: `${start},${HEIGHT} ${line(stretch)} ${end},${HEIGHT}` }),
        svg("polyline", { class: "requests", points: line(stretch) }),
      ],
      sum(failed.values) > 0 && svg("polyline", { class: "errors", points: line(failed) }),
    ];
  });
}

export function plot(traffic) {
  const peak = Math.max(0, ...(traffic?.requests ?? []));
  const total = Math.round(sum(traffic?.requests ?? []));
  const summary = total
    ? `${counted(total, "request")}, peak ${rate(peak / traffic.stepS)}/s`
    : "no requests";
  const gaps = traffic?.requests.includes(null) ? ", with a gap" : "";
  const captions = traffic ? [`last ${traffic.period}${gaps}`, summary] : ["no data yet"];
  const labels = captions.map((caption) => html("span", {}, caption));
  const frame = {
    viewBox: `0 0 ${traffic?.requests.length ?? 1} ${HEIGHT}`,
    preserveAspectRatio: "none",
    "aria-hidden": "true",
  };
  return html(
    "figure",
    { class: "plot" },
    svg("svg", frame, traffic && shapes(traffic, Math.max(peak, traffic.stepS))),
    html("figcaption", {}, labels),
  );
}
