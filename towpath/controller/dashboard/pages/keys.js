// The keys that open the endpoint for models. Only admins may list them.

import { mayChat } from "../data/apps.js";
import { Polled } from "../data/polling.js";
import { html } from "../dom.js";
import { confirm, field } from "../parts/dialog.js";
import { badge, button, card, copyable, figure, muted, notice } from "../parts/elements.js";
import { remark, section, table } from "../parts/elements.js";
import { count, moment, money, some } from "../parts/format.js";
import { Pager } from "../parts/pager.js";
import { curl, endpointUrl } from "../parts/snippets.js";

/** The label of each limit's field. */
const LIMITS = {
  requests_per_minute: "Requests a minute",
  tokens_per_day: "Tokens a day",
  budget_per_month: "Budget a month",
  max_concurrent: "Requests at once",
  priority: "Priority",
};
const RANGES = { budget_per_month: { min: 0, step: "any" }, priority: { placeholder: "0" } };

function limits(key) {
  const set = Object.keys(LIMITS).filter((name) => name !== "budget_per_month" && key[name]);
  const line = (name) => html("p", {}, muted(`${LIMITS[name]} `), count(key[name]));
  return set.length ? set.map(line) : muted("none");
}

const COLUMNS = {
  Name: ({ name }) => html("strong", {}, name),
  State: ({ state, stopped_by: limit }) =>
    limit ? [badge("SPENT"), remark(LIMITS[limit])] : badge(state),
  Models: ({ models }) => (models ? some(models) : muted("all")),
  Limits: limits,
  "Spent this month": ({ spent, budget_per_month: budget }) =>
    figure([money(spent), budget && muted(` of ${money(budget)}`)]),
  Made: (key) => moment(key.created_at),
  Expires: (key) => (key.expires_at ? moment(key.expires_at) : muted("never")),
};

export function keysPage(context) {
  const { session, redraw } = context;
  if (!session.isAdmin) return () => notice("This page needs an admin's token.");
  const { api } = session;
  const pager = new Pager(50, redraw);
  const polled = new Polled(context, 5000, async () => ({
    ...(await api.get("v1/keys")),
    endpoint: await api.get("v1/endpoint"),
  }));
  const actions = (key) =>
    key.state !== "REVOKED" && [
      button("Edit", () => editKey(api, key, polled.refresh)),
      " ",
      button("Revoke", () => revokeKey(api, key, polled.refresh)),
    ];
  const columns = { ...COLUMNS, Actions: actions };

  return () => {
    if (!polled.value) return notice(polled.error);
    const { keys, endpoint, warnings = [] } = polled.value;
    const make = () => makeKey(session, endpoint, polled.refresh);
    const open = "No keys yet, so the models are open to every client.";
    const options = { key: ({ name }) => name, empty: endpoint.needs_key ? "No keys." : open };
    return section(
      "Keys",
      button("New key", make, { class: "primary" }),
      notice(polled.error),
      warnings.map((warning) => notice(warning)),
      card(table(pager.slice(keys), columns, options)),
      pager.controls(keys),
    );
  };
}

function keyFields(key = {}) {
  const limit = ([name, label]) => {
    const range = RANGES[name] ?? { min: 1 };
    return field(label, {
      name,
      type: "number",
      value: key[name],
      placeholder: "no limit",
      ...range,
    });
  };
  const models = { name: "models", value: key.models?.join(", "), placeholder: "all" };
  const expiry = key.expires_at ? moment(key.expires_at) : "never";
  return [
    field("Models, with commas between them", models),
    html("div", { class: "fields" }, Object.entries(LIMITS).map(limit)),
    field("Expires after: days, a time like 12h, or never", {
      name: "expires",
      placeholder: expiry,
    }),
  ];
}

/** What the API takes for these fields. */
function changesIn({ models, expires, ...values }, key = {}) {
  const changes = Object.fromEntries(
    Object.keys(LIMITS).map((name) => [name, values[name] === "" ? null : Number(values[name])]),
  );
  // A model's name may have a comma, which would not survive being read back from the field.
  if (models !== (key.models ?? []).join(", "))
    changes.models = models.trim() ? models.split(",").flatMap((each) => each.trim() || []) : null;
  const after = expires.trim().replace(/^[\d.]+$/, "$&d");
  if (after) changes.expires = after === "never" ? null : after;
  return changes;
}

const warn = (warnings) => (warnings.length ? warnings.map((warning) => notice(warning)) : null);

function makeKey(session, { route, needs_key: required }, onDone) {
  const closing = "With the first key, every request for a model needs one. That cannot be undone.";
  confirm({
    title: "New key",
    verb: "Make key",
    content: () => [
      field("Name", { name: "name", required: true, autocomplete: "off" }),
      keyFields(),
      !required && notice(closing),
    ],
    async run({ name, ...values }) {
      const wanted = { name: name.trim(), ...changesIn(values) };
      const key = await session.api.call("POST", "v1/keys", wanted);
      onDone();
      const { apps, nodes } = session.status;
      const model = (key.models ?? Object.values(apps).flatMap((app) => app.models)).find(mayChat);
      const messages = [{ role: "user", content: "Hello" }];
      const request = { url: endpointUrl(nodes, route), needsKey: true, model, messages };
      const expiry = key.expires_at ? `expires on ${moment(key.expires_at)}` : "never expires";
      return [
        copyable(`The secret of ${key.name}`, key.secret),
        remark(`Copy it now, since it cannot be shown again. It ${expiry}.`),
        model && copyable("Try it", `export OPENAI_API_KEY=${key.secret}\n${curl(request)}`),
        warn(key.warnings),
      ];
    },
  });
}

/** A key's name can be used again, so a dialog makes sure that it is still about the same key. */
function about(api, key) {
  const settings = ({ spent, stopped_by, state, ...rest } = {}) => rest;
  const isIt = ({ name, state }) => name === key.name && state !== "REVOKED";
  const subject = async () => settings((await api.get("v1/keys")).keys.find(isIt));
  return { subject, shown: settings(key) };
}

function editKey(api, key, onDone) {
  confirm({
    ...about(api, key),
    title: `Edit key ${key.name}`,
    verb: "Save",
    content: () => keyFields(key),
    async run(values) {
      const { warnings } = await api.call("PATCH", `v1/keys/${key.name}`, changesIn(values, key));
      onDone();
      return warn(warnings);
    },
  });
}

function revokeKey(api, key, onDone) {
  confirm({
    ...about(api, key),
    title: `Revoke key ${key.name}?`,
    verb: "Revoke",
    dangerous: true,
    content: () => html("p", {}, "Requests that carry it will be refused. That cannot be undone."),
    async run() {
      const { warnings } = await api.call("DELETE", `v1/keys/${key.name}`);
      onDone();
      return warn(warnings);
    },
  });
}
