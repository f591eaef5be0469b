// Small elements that every page uses.

import { html } from "../dom.js";
import { count } from "./format.js";

const TONES = {
  good: ["RUNNING", "ALIVE", "HEALTHY", "LOADED", "ACTIVE", "SUCCEEDED"],
  moving: ["DEPLOYING", "CANARY", "STARTING", "WAITING", "WAKING"],
  warn: ["PENDING", "DEGRADED", "SILENT", "DRAINING", "STOPPING", "DELETING"],
  bad: ["FAILED", "UNHEALTHY", "BACKOFF", "LOST", "ROLLED BACK", "TIMED_OUT", "SPENT"],
};

export const tone = (state) =>
  Object.keys(TONES).find((name) => TONES[name].includes(state)) ?? "muted";

export const badge = (state, kind = tone(state)) =>
  html("span", { class: `badge ${kind}` }, state.toLowerCase().replace("_", " "));

export const code = (text) => html("code", {}, text);

export const muted = (...content) => html("span", { class: "muted" }, content);

/** A sentence of the controller's, which puts commands between backticks. */
export const prose = (text) =>
  text.split(/`([^`]+)`/).map((part, index) => (index % 2 ? code(part) : part));

export const remark = (text, kind = "muted") => text && html("p", { class: kind }, prose(text));

export const notice = (text, kind = "warn") => remark(text, `notice ${kind}`);

export const fact = (label, ...value) =>
  html("div", { "data-key": label }, html("dt", {}, label), html("dd", {}, value));

export const button = (label, onclick, attributes = {}) =>
  html("button", { type: "button", "data-key": label, onclick, ...attributes }, label);

export const appLink = (name, label = name) =>
  html("a", { href: `#/apps/${encodeURIComponent(name)}` }, label);

export const heading = (title, ...controls) =>
  html("div", { class: "heading" }, title, html("div", { class: "controls" }, controls));

/** A part of a page. `controls` stand beside its title. */
export const section = (title, controls, ...content) =>
  html("section", { "data-key": title }, heading(html("h2", {}, title), controls), content);

export const card = (...content) => html("div", { class: "card" }, content);

/** A row of buttons of which one is pressed. `options` has the label of each value. */
export const choice = (label, options, chosen, choose) =>
  html(
    "div",
    { class: "choice", role: "group", "aria-label": label },
    Object.entries(options).map(([value, text]) =>
      button(text, () => choose(value), { "aria-pressed": `${value === chosen}` }),
    ),
  );

/** A number that is already formatted. */
export const figure = (text) => html("data", {}, text);

const isFigure = (value) => typeof value === "number" || value instanceof HTMLDataElement;

export const search = (label, value, onChange, placeholder = label) =>
  html("input", {
    type: "search",
    value,
    placeholder,
    "aria-label": label,
    oninput: ({ target }) => onChange(target.value.trim()),
  });

/**
 * `columns` has a function for each title, which makes that cell from an item. Cells that are
 * numbers are set to the right. On a narrow screen each row becomes a block with its own labels.
 */
export function table(items, columns, options = {}) {
  const { key = () => "", empty = "None.", header = (title) => title } = options;
  if (!items.length) return remark(empty, "empty muted");
  const titles = Object.keys(columns);
  const rows = items.map((item) => Object.values(columns).map((make) => make(item)));
  const kinds = titles.map((_, i) => rows.some((row) => isFigure(row[i])) && "number");
  const cell = (value, i) => {
    const content = typeof value === "number" ? count(value) : value;
    return html("td", { class: kinds[i], "data-label": titles[i] }, content);
  };
  const head = titles.map((title, i) => html("th", { class: kinds[i] }, header(title)));
  const body = rows.map((row, i) => html("tr", { "data-key": key(items[i]) }, row.map(cell)));
  return html("table", {}, html("thead", {}, html("tr", {}, head)), html("tbody", {}, body));
}

let copied = null;

/** Text to be copied. Browsers offer the clipboard only over HTTPS and on localhost. */
export function copyable(label, text) {
  async function copy({ target }) {
    await navigator.clipboard.writeText(text);
    for (const other of document.querySelectorAll(".copyable button")) other.textContent = "Copy";
    [copied, target.textContent] = [text, "Copied"];
  }
  const action = button(copied === text ? "Copied" : "Copy", copy, { "data-key": "copy" });
  return html(
    "figure",
    { class: "copyable", "data-key": label },
    html("figcaption", {}, label, navigator.clipboard && action),
    html("pre", {}, text),
  );
}
