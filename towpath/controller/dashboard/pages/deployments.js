// What each deployment changed, with a way back. An admin also sees the names of the secrets.

import { member } from "../data/apps.js";
import { Polled } from "../data/polling.js";
import { html } from "../dom.js";
import { confirm } from "../parts/dialog.js";
import { appLink, badge, button, card, code, muted, notice } from "../parts/elements.js";
import { section, table } from "../parts/elements.js";
import { byName, count, moment, some } from "../parts/format.js";
import { Pager } from "../parts/pager.js";

const MOST_APPS = 8;

/** A paragraph for each of the first few apps. */
function perApp(apps, describe) {
  const all = byName(apps);
  return [
    all.slice(0, MOST_APPS).map(([name, each]) => html("p", {}, describe(name, each))),
    all.length > MOST_APPS && html("p", {}, muted(`and ${count(all.length - MOST_APPS)} more`)),
  ];
}

const changes = ({ apps, fields }) =>
  perApp(apps, (name, revision) => {
    const changed = member(fields, name);
    const what = revision === null ? "deleted" : changed ? some(changed) : "created";
    return [appLink(name), revision && ` at ${revision}`, what && muted(`: ${what}`)];
  });

const COLUMNS = {
  Deployment: ({ id, project }) => [
    html("strong", {}, `${id}`),
    project && muted(` of ${project}`),
  ],
  Outcome: ({ outcome }) => badge(outcome === "RUNNING" ? "DEPLOYING" : outcome),
  When: ({ at }) => moment(at),
  By: ({ by }) => by,
  Message: ({ message, commit }) => [message, commit && html("p", {}, code(commit))],
  Changes: changes,
};

const SECRET_COLUMNS = {
  Name: ({ name }) => code(name),
  Set: (secret) => moment(secret.set_at),
  By: ({ by }) => by,
  "Used by": ({ apps }) => (apps.length ? some(apps) : muted("no app")),
};

function effect({ name, action, revision, fields }) {
  if (action === "deleted") return html("span", { class: "bad" }, `${name} is deleted.`);
  if (action === "unchanged") return `${name} stays as it is.`;
  const restored = fields.length ? `, with its earlier ${some(fields)}` : "";
  return `${name} is then at revision ${revision}${restored}.`;
}

function undo(api, id, onDone) {
  let shown = [];
  confirm({
    title: `Undo deployment ${id}?`,
    verb: "Undo",
    dangerous: true,
    async subject() {
      const last = (await api.get("v1/deployments")).deployments.at(-1).id;
      const { apps } = await api.call("POST", "v1/undo?dry_run=1", { id });
      return {
        last,
        apps: byName(apps).map(([name, { action, revision, fields }]) => {
          return { name, action, revision, fields };
        }),
      };
    },
    async preview({ apps }) {
      shown = apps;
    },
    content: () => shown.map((each) => html("p", {}, effect(each))),
    async run() {
      await api.call("POST", "v1/undo", { id });
      onDone();
    },
  });
}

export function deploymentsPage(context) {
  const { api, isAdmin } = context.session;
  const [pager, secretPager] = [new Pager(20, context.redraw), new Pager(20, context.redraw)];
  const polled = new Polled(context, 2000, async () => ({
    ...(await api.get("v1/deployments")),
    ...(isAdmin && (await api.get("v1/secrets"))),
  }));
  const offer = ({ id }) => button("Undo", () => undo(api, id, polled.refresh));
  const columns = isAdmin ? { ...COLUMNS, Actions: offer } : COLUMNS;

  return () => {
    if (!polled.value) return notice(polled.error);
    const [deployments, secrets] = [polled.value.deployments.toReversed(), polled.value.secrets];
    const options = { key: ({ id }) => id, empty: "None yet. Make one with `towpath apply`." };
    const ofSecrets = { key: ({ name }) => name, empty: "None. `towpath secret set` makes one." };
    return [
      notice(polled.error),
      section(
        "Deployments",
        null,
        card(table(pager.slice(deployments), columns, options)),
        pager.controls(deployments),
      ),
      secrets &&
        section(
          "Secrets",
          null,
          card(table(secretPager.slice(secrets), SECRET_COLUMNS, ofSecrets)),
          secretPager.controls(secrets),
        ),
    ];
  };
}
