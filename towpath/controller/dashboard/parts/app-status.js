// The parts of an app's status that both its card and its page show.

import { inState, isWaking, news, readiness, severity, wasRolledBack } from "../data/apps.js";
import { html } from "../dom.js";
import { badge, code, fact, muted, remark, table, tone } from "./elements.js";
import { count, counted, moment, plain, rate, some, sum } from "./format.js";
import { errorsFact, plot, presentRate } from "./traffic.js";

export function badges(app) {
  const state = isWaking(app) ? "WAKING" : app.state;
  const isDoubtful = severity(app) && tone(state) === "moving";
  return [
    wasRolledBack(app) && badge("ROLLED BACK"),
    badge(state, isDoubtful ? "warn" : tone(state)),
  ];
}

/** Where clients find the app, and which revision they get. */
export function subtitle(app) {
  const routes = app.route ? (app.hosts.length ? app.hosts : [""]).map((h) => h + app.route) : [];
  const parts = [
    app.kind !== "server" && app.kind,
    app.internal && "internal",
    routes.length > 0 && code(some(routes, 3)),
    app.models.length > 0 && ["model ", code(some(app.models, 3))],
    app.fallback.length > 0 && ["falls back to ", code(some(app.fallback, 3))],
    app.project && `project ${app.project}`,
    app.revision && `revision ${app.revision}`,
    app.home && `home ${app.home}`,
  ];
  const joined = parts.filter(Boolean).map((part, index) => [index > 0 && " · ", part]);
  return html("p", { class: "muted" }, joined);
}

/** A worker has no requests to count, and those for a provider pass no proxy that counts. */
export const hasTraffic = (app) => app.kind === "server" && !app.provider;

export function figures(app, traffic) {
  if (app.kind === "job") return runFigures(app);
  return hasTraffic(app) && requestFigures(app, traffic);
}

const runFigures = ({ last_run: last, next_run_at: next }) =>
  html(
    "dl",
    { class: "figures runs" },
    fact("Last run", last ? [badge(last.state), " ", moment(last.created_at)] : "none"),
    fact("Next run", next ? moment(next) : "when asked"),
  );

const requestFigures = (app, traffic) => [
  plot(traffic),
  html(
    "dl",
    { class: "figures" },
    fact("Requests/s", rate(presentRate(traffic))),
    fact("In flight", count(app.running)),
    fact("Queued", count(app.waiting)),
    errorsFact(traffic),
  ),
];

export function remarks(app) {
  const failing = app.blocked || app.failed_revision || app.state === "FAILED";
  return html(
    "div",
    { class: "remarks" },
    remark(news(app), failing ? "bad" : ""),
    app.output && html("pre", { class: "output" }, plain(app.output)),
    app.warnings.map((warning) => remark(warning, "warn")),
    app.notes.map((note) => remark(note)),
    comparison(app),
  );
}

function comparison(app) {
  const revisions = Object.entries(app.revisions).map(([number, each]) => ({ number, ...each }));
  if (revisions.length < 2) return null;
  const total = sum(revisions.map(({ requests }) => requests));
  const share = (requests) => total > 0 && muted(` (${((100 * requests) / total).toFixed(1)}%)`);
  return html(
    "div",
    { class: "comparison" },
    table(revisions, {
      Revision: ({ number, role }) => [`${number} `, muted(role)],
      Ready: ({ replicas }) => replicas,
      Requests: ({ requests }) => [count(requests), share(requests)],
      Errors: ({ errors }) => errors,
    }),
    app.compared_since && remark(`All counted since ${moment(app.compared_since)}`),
  );
}

export function replicaSummary(app) {
  if (app.provider) return ["Provider ", code(app.provider)];
  if (app.targets.length) return counted(app.targets.length, "target");
  const { ready, extra } = readiness(app);
  const asleep = inState(app, "SLEEPING");
  return [
    app.desired ? `${ready} of ${counted(app.desired, "replica")} ready` : "No replica wanted",
    extra && `${extra} extra`,
    asleep && `${asleep} asleep`,
  ]
    .filter(Boolean)
    .join(", ");
}

export const targetTable = (targets) => table(targets, { Address: code });

/** Takes pairs of id and status. `more` are further columns. */
export const replicaTable = (replicas, more = {}) =>
  table(
    replicas.map(([id, replica]) => ({ id, ...replica })),
    {
      Replica: ({ id, message }) => [code(id), remark(message)],
      State: ({ state }) => badge(state),
      Revision: ({ revision }) => `${revision}`,
      Node: ({ node }) => node,
      ...more,
    },
    { key: ({ id }) => id },
  );
