// The first page: totals, a card for each app with those in trouble first, and events.

import { followOutput, member, readiness, severity, troubledApps } from "../data/apps.js";
import { addressFilters } from "../data/filters.js";
import { Polled } from "../data/polling.js";
import { html } from "../dom.js";
import * as status from "../parts/app-status.js";
import { appLink, choice, fact, heading, remark, search } from "../parts/elements.js";
import { section, tone } from "../parts/elements.js";
import { eventSection } from "../parts/events.js";
import { byName, count, rate, sum } from "../parts/format.js";
import { Pager } from "../parts/pager.js";
import { presentRate, recent } from "../parts/traffic.js";

const CARDS = 60;
const MOST_REPLICAS = 20;

export function appsPage(context) {
  const { session, redraw } = context;
  const [filter, setFilter] = addressFilters({ text: "", only: ["all", "trouble"] }, () => {
    pager.rewind();
    onChange();
  });
  const pager = new Pager(CARDS, onChange);
  const shown = () => pager.slice(matching(session.status, filter));
  const withOutput = followOutput(context, shown);
  const traffic = new Polled(context, 2000, () => {
    const query = shown().map(([name]) => ["app", name]);
    return session.api.get("v1/traffic", query);
  });

  function onChange() {
    traffic.refresh();
    redraw();
  }

  const controls = () => [
    choice("Show", { all: "All", trouble: "In trouble" }, filter.only, (only) =>
      setFilter({ only }),
    ),
    search("Filter apps", filter.text, (text) => setFilter({ text }), "Name, model or state"),
  ];

  return () => {
    const { apps } = session.status;
    const matches = matching(session.status, filter);
    const history = (series) => recent(series, traffic.value?.step_s);
    const cards = pager
      .slice(matches)
      .map(([name, app]) =>
        appCard(name, withOutput(name, app), history(member(traffic.value?.apps, name))),
      );
    const none = Object.keys(apps).length
      ? "No app matches."
      : "No apps yet. Add some with `towpath apply`.";
    return [
      totals(session.status, history(traffic.value?.total)),
      section(
        "Apps",
        controls(),
        cards.length ? html("div", { class: "cards" }, cards) : remark(none),
        pager.controls(matches),
      ),
      eventSection(session.events),
    ];
  };
}

function matching(cluster, { text, only }) {
  const words = (name, app) => [name, app.kind, app.state, ...app.models].join(" ").toLowerCase();
  return byName(only === "all" ? cluster.apps : troubledApps(cluster))
    .filter(([name, app]) => words(name, app).includes(text.toLowerCase()))
    .sort(
      ([, a], [, b]) => severity(b) - severity(a) || status.hasTraffic(b) - status.hasTraffic(a),
    );
}

function totals(cluster, traffic) {
  const [apps, nodes] = [Object.values(cluster.apps), Object.values(cluster.nodes)];
  const proxies = nodes.map((node) => node.proxy.state).filter((state) => state !== "DISABLED");
  const outOf = (part, whole, kind = part < whole && "warn") => [
    html("span", { class: kind }, count(part)),
    html("small", {}, ` of ${count(whole)}`),
  ];
  const troubled = Object.keys(troubledApps(cluster)).length;
  const ready = sum(apps.map((app) => readiness(app).ready));
  const wanted = sum(apps.map((app) => app.desired));
  return html(
    "dl",
    { class: "totals" },
    fact("Apps in trouble", outOf(troubled, apps.length, troubled > 0 && "bad")),
    fact("Replicas ready", outOf(ready, wanted, ready < wanted && troubled > 0 && "warn")),
    fact("Nodes alive", outOf(nodes.filter((node) => node.state === "ALIVE").length, nodes.length)),
    fact("Proxies healthy", outOf(proxies.filter((s) => s === "HEALTHY").length, proxies.length)),
    fact("Requests per second", rate(presentRate(traffic))),
  );
}

function appCard(name, app, traffic) {
  const kind = ["", "doubtful", "troubled", "troubled"][severity(app)];
  return html(
    "article",
    { class: `card app ${kind}`, "data-key": name },
    heading(html("h3", {}, appLink(name)), status.badges(app)),
    status.subtitle(app),
    status.figures(app, traffic),
    status.remarks(app),
    app.provider && html("p", { class: "muted" }, status.replicaSummary(app)),
    app.kind !== "job" && !app.provider && replicaList(app),
  );
}

function replicaList(app) {
  const replicas = byName(app.replicas).slice(0, MOST_REPLICAS);
  const dots = replicas.map(([id, { state }]) =>
    html("i", { class: `dot ${tone(state)}`, title: `${id}: ${state.toLowerCase()}` }),
  );
  const total = app.targets.length || Object.keys(app.replicas).length;
  return html(
    "details",
    {},
    html("summary", {}, status.replicaSummary(app), " ", dots),
    app.targets.length
      ? status.targetTable(app.targets.slice(0, MOST_REPLICAS))
      : status.replicaTable(replicas),
    total > MOST_REPLICAS && remark(`The app's page has all ${count(total)}.`),
  );
}
