// The changes that an admin can make to apps and nodes.

import { html } from "../dom.js";
import { confirm, field } from "./dialog.js";
import { button } from "./elements.js";
import { counted } from "./format.js";

const text = (sentence) => html("p", {}, sentence);

const replacing = ({ restarts }) =>
  restarts ? ` That replaces ${counted(restarts, "replica")}.` : "";

/**
 * A dry run with the body `tried` tells what the change would do, and `describe` puts that into
 * elements. `body` makes the body of the real request.
 */
function changeApp(api, name, command, { describe, tried = {}, body = () => ({}), ...dialog }) {
  const path = `v1/apps/${name}/${command}`;
  let change = null;
  confirm({
    ...dialog,
    content: () => change && describe(change),
    async preview() {
      change = await api.call("POST", `${path}?dry_run=1`, tried);
      return change.warnings;
    },
    async run(values) {
      await api.call("POST", path, body(values, change));
    },
  });
}

const scale = (api, name, { desired }) =>
  changeApp(api, name, "scale", {
    title: `Scale ${name}?`,
    verb: "Scale",
    tried: { replicas: desired },
    describe: () =>
      field("Replicas", { name: "count", type: "number", min: 0, value: desired, required: true }),
    body: ({ count }) => ({ replicas: Number(count) }),
  });

const restart = (api, name) =>
  changeApp(api, name, "restart", {
    title: `Restart ${name}?`,
    verb: "Restart",
    describe: (change) =>
      text(`The same spec is rolled out as revision ${change.revision}.${replacing(change)}`),
  });

/** `revision` is the canary that the page showed. Another may have replaced it since. */
const promote = (api, name, revision) =>
  changeApp(api, name, "promote", {
    title: `Promote the canary of ${name}?`,
    verb: "Promote",
    tried: { revision },
    describe: (change) =>
      text(`Revision ${change.revision} gets all requests.${replacing(change)}`),
    body: () => ({ revision }),
  });

/** Without a revision, the controller picks the last one that served. */
export const rollBack = (api, name, revision) =>
  changeApp(api, name, "rollback", {
    title: `Roll back ${name}?`,
    verb: "Roll back",
    dangerous: true,
    tried: { revision },
    describe: (change) => text(`It returns to revision ${change.revision}.${replacing(change)}`),
    body: (_, change) => ({ revision: change.revision }),
  });

export function appButtons({ api, isAdmin }, name, app) {
  if (!isAdmin || app.state === "DELETING") return null;
  const hasCanary = Object.values(app.revisions).some(({ role }) => role === "canary");
  return [
    !app.targets.length && [
      button("Scale", () => scale(api, name, app)),
      button("Restart", () => restart(api, name)),
    ],
    app.revision > 1 && button("Roll back", () => rollBack(api, name)),
    hasCanary && button("Promote", () => promote(api, name, app.revision), { class: "primary" }),
  ];
}

export function nodeButton(api, { name, state, replicas }) {
  const draining = ["DRAINING", "DRAINED"].includes(state);
  const verb = draining ? "Undrain" : "Drain";
  const effect = draining
    ? "It takes requests and new replicas again."
    : `Its proxy stops taking requests, and its replicas (${replicas}) move to other nodes.`;
  return button(verb, () =>
    confirm({
      title: `${verb} node ${name}?`,
      verb,
      dangerous: !draining,
      content: () => text(effect),
      async run() {
        await api.call("POST", `v1/nodes/${name}/${verb.toLowerCase()}`);
      },
    }),
  );
}
