// Request rates, from the growth of the counts in status. The controller keeps no history, so
// this holds what the page has seen since it was opened.

import { html, svg } from "./dom.js";

const SHORTEST_SPAN_S = 30;
const LONGEST_SPAN_S = 300;
// Agents report in batches; a rate over a shorter time would show their rhythm.
const SMOOTHING_S = 4;
const WIDTH = 300;
const HEIGHT = 60;

export class Traffic {
  #now = 0;
  #counts = new Map();
  #rates = new Map();

  /** `now` is the controller's time, in seconds. */
  record(apps, now) {
    if (now < this.#now) [this.#counts, this.#rates] = [new Map(), new Map()];
    this.#now = now;
    const [counts, rates] = [new Map(), new Map()];
    for (const [name, { requests, errors }] of Object.entries(apps)) {
      const earlier = this.#counts.get(name) ?? [];
      // A controller that has just begun to lead counts from zero.
      const recent = earlier.at(-1)?.requests > requests ? [] : earlier;
      while (recent.length > 1 && recent[1].time <= now - SMOOTHING_S) recent.shift();
      const points = (this.#rates.get(name) ?? []).filter((p) => p.time >= now - LONGEST_SPAN_S);
      const seconds = now - recent[0]?.time;
      if (seconds >= SMOOTHING_S / 2) {
        points.push({
          time: now,
          requests: (requests - recent[0].requests) / seconds,
          errors: Math.max(0, errors - recent[0].errors) / seconds,
        });
      }
      counts.set(name, [...recent, { time: now, requests, errors }]);
      rates.set(name, points);
    }
    [this.#counts, this.#rates] = [counts, rates];
  }

  /** After a gap, the counts may be another controller's. */
  interrupt() {
    this.#counts.clear();
  }

  rate(name) {
    return this.#rates.get(name)?.at(-1)?.requests ?? 0;
  }

  plot(name) {
    const points = this.#rates.get(name) ?? [];
    const end = points.at(-1)?.time ?? 0;
    const span = Math.max(SHORTEST_SPAN_S, end - (points[0]?.time ?? 0));
    const peak = Math.max(0, ...points.map((point) => point.requests));
    const x = (point) => (WIDTH * (1 - (end - point.time) / span)).toFixed(1);
    const y = (rate) => (HEIGHT - 1 - ((HEIGHT - 8) * rate) / Math.max(peak, 1)).toFixed(1);
    const line = (field) => points.map((point) => `${x(point)},${y(point[field])}`).join(" ");
    const caption = `peak ${formatRate(peak)}/s`;
    return html(
      "figure",
      { class: "plot" },
      svg(
        "svg",
        {
          viewBox: `0 0 ${WIDTH} ${HEIGHT}`,
          preserveAspectRatio: "none",
          role: "img",
          "aria-label": `Requests per second, ${caption}`,
        },
        peak > 0 && [
          svg("polygon", {
            points: `${x(points[0])},${HEIGHT} ${line("requests")} ${WIDTH},${HEIGHT}`,
          }),
          svg("polyline", { class: "requests", points: line("requests") }),
        ],
        points.some((point) => point.errors) &&
          svg("polyline", { class: "errors", points: line("errors") }),
      ),
      html(
        "figcaption",
        {},
        html(
          "span",
          {},
          span < 90 ? `last ${Math.round(span)} s` : `last ${Math.round(span / 60)} min`,
        ),
        html("span", {}, peak > 0 ? caption : "no requests"),
      ),
    );
  }
}

export function formatRate(rate) {
  return rate.toLocaleString("en", { maximumFractionDigits: rate < 10 ? 1 : 0 });
}
