// Status and events, as elements.

import { html } from "./dom.js";
import { formatRate } from "./traffic.js";

const TONES = {
  good: ["RUNNING", "ALIVE", "HEALTHY"],
  moving: ["DEPLOYING", "CANARY", "STARTING"],
  warn: ["PENDING", "DEGRADED", "SILENT", "DRAINING", "STOPPING", "DELETING"],
  bad: ["FAILED", "UNHEALTHY", "BACKOFF", "LOST"],
};
const MOST_REPLICAS = 100;

const tone = (state) => Object.keys(TONES).find((name) => TONES[name].includes(state)) ?? "muted";
const badge = (state) => html("span", { class: `badge ${tone(state)}` }, state.toLowerCase());
const count = (number) => number.toLocaleString("en");
const cell = (...content) => html("td", {}, ...content);
const numberCell = (number) => html("td", { class: "number" }, count(number));
const code = (text) => html("code", {}, text);
const prose = (text) =>
  text.split(/`([^`]+)`/).map((part, index) => (index % 2 ? code(part) : part));
const fact = (label, ...value) => html("div", {}, html("dt", {}, label), html("dd", {}, ...value));
const running = (app) => Object.values(app.replicas).filter((r) => r.state === "RUNNING").length;
const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);
const outOf = (part, whole) => [count(part), html("small", {}, ` of ${count(whole)}`)];

export const byName = (members) =>
  Object.entries(members).sort(([a], [b]) => a.localeCompare(b, "en", { numeric: true }));

export const emptyRow = (columns, text) =>
  html("tr", {}, html("td", { colspan: columns, class: "muted" }, text));

export const notice = (text) => html("p", { class: "notice warn" }, prose(text));

export function totals(status, traffic) {
  const [apps, nodes] = [Object.values(status.apps), Object.values(status.nodes)];
  const proxies = nodes.map((node) => node.proxy.state).filter((state) => state !== "DISABLED");
  const rates = Object.keys(status.apps).map((name) => traffic.rate(name));
  return [
    fact("Apps", count(apps.length)),
    fact("Replicas running", outOf(sum(apps.map(running)), sum(apps.map((app) => app.desired)))),
    fact("Nodes alive", outOf(nodes.filter((node) => node.state === "ALIVE").length, nodes.length)),
    fact("Proxies healthy", outOf(proxies.filter((s) => s === "HEALTHY").length, proxies.length)),
    fact("Requests per second", formatRate(sum(rates))),
  ];
}

export function appCard(name, app, traffic) {
  const routes = app.route ? (app.hosts.length ? app.hosts : [""]).map((h) => h + app.route) : [];
  const revisions = Object.entries(app.revisions);
  return html(
    "article",
    { class: "card", "data-app": name },
    html("div", { class: "heading" }, html("h3", {}, name), badge(app.state)),
    html(
      "p",
      { class: "muted" },
      code(routes.join(", ")),
      app.revision && ` · revision ${app.revision}`,
      app.home && ` · home ${app.home}`,
    ),
    traffic.plot(name),
    html(
      "dl",
      {},
      fact("Requests/s", formatRate(traffic.rate(name))),
      fact("Running", count(app.running)),
      fact("Waiting", count(app.waiting)),
      fact("Errors", html("span", { class: app.errors ? "bad" : "" }, count(app.errors))),
    ),
    html(
      "div",
      { class: "remarks" },
      app.message && html("p", { class: app.blocked ? "bad" : "" }, prose(app.message)),
      app.output && html("p", { class: "muted" }, code(app.output)),
      app.warnings.map((warning) => html("p", { class: "bad" }, prose(warning))),
      app.notes.map((note) => html("p", { class: "muted" }, prose(note))),
      revisions.length > 1 && rollout(revisions),
    ),
    replicaList(name, app),
  );
}

function table(attributes, columns, rows) {
  const head = columns.map(([title, kind = ""]) => html("th", { class: kind }, title));
  return html(
    "table",
    attributes,
    html("thead", {}, html("tr", {}, head)),
    html("tbody", {}, rows),
  );
}

function rollout(revisions) {
  return table(
    { class: "rollout" },
    [["Revision"], ["Replicas", "number"], ["Requests", "number"], ["Errors", "number"]],
    revisions.map(([number, { role, replicas, requests, errors }]) =>
      html(
        "tr",
        {},
        cell(`${number} `, html("span", { class: role === "stable" ? "muted" : "moving" }, role)),
        [replicas, requests, errors].map(numberCell),
      ),
    ),
  );
}

function replicaList(name, app) {
  const all = byName(app.replicas);
  if (!all.length) return null;
  const replicas = all.slice(0, MOST_REPLICAS);
  const rows = replicas.map(([id, replica]) =>
    html(
      "tr",
      {},
      cell(code(id), replica.message && html("p", { class: "muted" }, prose(replica.message))),
      cell(`${replica.node}:${replica.port}`),
      cell(badge(replica.state)),
      numberCell(replica.restarts),
    ),
  );
  if (all.length > replicas.length)
    rows.push(emptyRow(4, `and ${all.length - replicas.length} more`));
  return html(
    "details",
    { "data-app": name },
    html(
      "summary",
      {},
      `${running(app)} of ${app.desired} replicas running `,
      replicas.map(([id, { state }]) =>
        html("i", { class: `dot ${tone(state)}`, title: `${id}: ${state}` }),
      ),
    ),
    table({}, [["Replica"], ["At"], ["State"], ["Restarts", "number"]], rows),
  );
}

export function nodeRow([name, node]) {
  const labels = Object.entries(node.labels).map(([key, value]) => `${key}=${value}`);
  const listeners = Object.entries(node.proxy.listeners).map((pair) => pair.join(" "));
  return html(
    "tr",
    { "data-node": name },
    cell(html("strong", {}, name), " ", html("span", { class: "muted" }, labels.join(", "))),
    cell(badge(node.state), node.message && html("p", { class: "muted" }, prose(node.message))),
    cell(code(node.address)),
    cell(node.zone),
    numberCell(node.replicas),
    numberCell(node.gpus.length),
    cell(badge(node.proxy.state), " ", html("span", { class: "muted" }, node.proxy.kind)),
    cell(code(listeners.join(", "))),
    numberCell(node.proxy.reloads),
    numberCell(node.proxy.restarts),
  );
}

export function eventRow(event) {
  const time = new Date(event.time * 1000);
  const today = time.toDateString() === new Date().toDateString();
  const subject = [event.replica ?? event.app, event.node].filter(Boolean).join(" on ");
  return html(
    "tr",
    {},
    html("td", { class: "muted brief" }, today ? time.toLocaleTimeString() : time.toLocaleString()),
    html("td", { class: "brief" }, event.action),
    html("td", { class: "brief" }, code(subject)),
    cell(prose(event.reason)),
  );
}
