// The changes that an admin can make to apps and nodes.

import { runsHere, servingNodes } from "../data/apps.js";
import { html } from "../dom.js";
import { confirm, field } from "./dialog.js";
import { button, notice } from "./elements.js";
import { counted, some } from "./format.js";

const text = (sentence) => html("p", {}, sentence);

const replacing = ({ restarts }) =>
  restarts ? ` That replaces ${counted(restarts, "replica")}.` : "";

const specAndRevision = async (api, name) => ({
  spec: await api.get(`v1/apps/${name}`),
  revision: (await api.get(`v1/apps/${name}/revisions`)).current,
});

/**
 * A dry run tells what the change would do, and `describe` puts that into elements. The dry run and
 * the real request have the same `body`.
 */
function changeApp(api, name, command, { describe, body = {}, ...dialog }) {
  const path = `v1/apps/${name}/${command}`;
  let change = null;
  confirm({
    subject: () => specAndRevision(api, name),
    ...dialog,
    content: () => change && describe(change),
    async preview() {
      change = await api.call("POST", `${path}?dry_run=1`, body);
      return change.warnings;
    },
    async run() {
      await api.call("POST", path, body);
    },
  });
}

/** It begins with what the spec has, so that confirming it as it is changes nothing. */
function scale(api, name) {
  let replicas = null;
  const isRange = () => typeof replicas === "object";
  const number = (label, name, value, min) =>
    field(label, { name, type: "number", min, value, required: true });
  const outage = `With no replica ${name} is down, and no request wakes it.`;
  confirm({
    title: `Scale ${name}?`,
    verb: "Scale",
    subject: () => specAndRevision(api, name),
    preview: ({ spec }) => void ({ replicas } = spec),
    content({ count }) {
      if (replicas === null) return null;
      if (!isRange())
        return [number("Replicas", "count", replicas, 0), count === "0" && notice(outage)];
      return [
        number("Fewest replicas", "min", replicas.min, 0),
        number("Most replicas", "max", replicas.max, 1),
      ];
    },
    async run({ count, min, max }) {
      const wanted = isRange()
        ? { ...replicas, min: Number(min), max: Number(max) }
        : Number(count);
      await api.call("POST", `v1/apps/${name}/scale`, { replicas: wanted });
    },
  });
}

const restart = (api, name) =>
  changeApp(api, name, "restart", {
    title: `Restart ${name}?`,
    verb: "Restart",
    describe: (change) =>
      text(`The same spec is rolled out as revision ${change.revision}.${replacing(change)}`),
  });

/** The controller refuses if another canary has replaced the one that the page showed. */
const promote = (api, name, { revision, revisions }) =>
  changeApp(api, name, "promote", {
    title: `Promote the canary of ${name}?`,
    verb: "Promote",
    body: { revision },
    subject: null,
    describe: (change) => [
      text(`Revision ${change.revision} gets all requests.${replacing(change)}`),
      !revisions[revision].replicas && notice("It has no ready replica, so it is untried."),
    ],
  });

/** Without a revision, the controller picks the last one that served. */
export const rollBack = (api, name, revision) =>
  changeApp(api, name, "rollback", {
    title: `Roll back ${name}?`,
    verb: "Roll back",
    dangerous: true,
    body: { revision },
    async subject() {
      const change = await api.call("POST", `v1/apps/${name}/rollback?dry_run=1`, { revision });
      return [await specAndRevision(api, name), change.revision, Object.keys(change.together)];
    },
    describe: (change) => [
      text(
        // If a secret has changed since, the controller makes a new revision with today's.
        revision && revision !== change.revision
          ? `It returns to revision ${revision}, as ${change.revision}.${replacing(change)}`
          : `It returns to revision ${change.revision}.${replacing(change)}`,
      ),
      Object.keys(change.together).map((other) =>
        text(`${other} has its source, and returns too.`),
      ),
    ],
  });

const runNow = (api, name) =>
  confirm({
    title: `Run ${name} now?`,
    verb: "Run now",
    subject: () => specAndRevision(api, name),
    content: () => text("It runs once, beside its schedule."),
    async run() {
      await api.call("POST", `v1/apps/${name}/runs`, {});
    },
  });

export function appButtons({ api, isAdmin }, name, app) {
  if (!isAdmin || app.state === "DELETING") return null;
  const hasCanary = Object.values(app.revisions).some(({ role }) => role === "canary");
  return [
    app.kind === "job" && button("Run now", () => runNow(api, name), { class: "primary" }),
    runsHere(app) &&
      app.kind !== "job" && [
        button("Scale", () => scale(api, name)),
        button("Restart", () => restart(api, name)),
      ],
    app.revision > 1 && button("Roll back", () => rollBack(api, name)),
    hasCanary && button("Promote", () => promote(api, name, app), { class: "primary" }),
  ];
}

/** What stops if this node is drained. */
function losses(status, name) {
  const isLastProxy = servingNodes(status).join() === name;
  const hasOthers = Object.keys(status.nodes).some(
    (other) => other !== name && status.nodes[other].state === "ALIVE",
  );
  const apps = Object.keys(status.apps).filter((app) =>
    Object.values(status.apps[app].replicas).some(({ node }) => node === name),
  );
  const routed = Object.keys(status.apps).filter((app) => status.apps[app].route);
  return {
    routes: isLastProxy ? routed : [],
    moving: hasOthers ? apps : [],
    stranded: hasOthers ? [] : apps,
  };
}

function drainEffects({ routes, moving, stranded }) {
  return [
    text("Its proxy stops taking requests."),
    moving.length > 0 && text(`Replicas of ${some(moving)} move, if another node has room.`),
    stranded.length > 0 && text(`No other node can take the replicas of ${some(stranded)}.`),
    routes.length > 0 &&
      notice(
        "No other proxy serves. Its health check fails at once, and when its replicas have left, " +
          `every route goes down: ${some(routes)}.`,
        "bad",
      ),
  ];
}

export function nodeButton(session, { name, state }) {
  const draining = ["DRAINING", "DRAINED"].includes(state);
  const verb = draining ? "Undrain" : "Drain";
  const subject = () => !draining && losses(session.status, name);
  return button(verb, () => {
    const shown = subject();
    confirm({
      title: `${verb} node ${name}?`,
      verb,
      dangerous: !draining,
      subject,
      shown,
      content: () =>
        draining ? text("It takes requests and replicas again.") : drainEffects(shown),
      async run() {
        await session.api.call("POST", `v1/nodes/${name}/${verb.toLowerCase()}`);
      },
    });
  });
}
