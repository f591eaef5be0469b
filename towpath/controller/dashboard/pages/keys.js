// The keys that open the endpoint for models. Only admins may list them.

import { Polled } from "../data/polling.js";
import { html } from "../dom.js";
import { confirm, field } from "../parts/dialog.js";
import { badge, button, card, copyable, muted, notice } from "../parts/elements.js";
import { remark, section, table } from "../parts/elements.js";
import { moment, some } from "../parts/format.js";
import { Pager } from "../parts/pager.js";

const COLUMNS = {
  Name: ({ name }) => html("strong", {}, name),
  State: ({ state }) => badge(state),
  Models: ({ models }) => (models ? some(models) : muted("all")),
  "Requests a minute": (key) => key.requests_per_minute ?? muted("no limit"),
  "Tokens a day": (key) => key.tokens_per_day ?? muted("no limit"),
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
    required: (await api.get("v1/endpoint")).needs_key,
  }));
  const revoke = ({ name, state }) =>
    state !== "REVOKED" && button("Revoke", () => revokeKey(api, name, polled.refresh));
  const columns = { ...COLUMNS, Actions: revoke };

  return () => {
    if (!polled.value) return notice(polled.error);
    const { keys, required, warnings = [] } = polled.value;
    const make = () => makeKey(api, required, polled.refresh);
    const empty = required ? "No keys." : "No keys yet, so the models are open to every client.";
    return section(
      "Keys",
      button("New key", make, { class: "primary" }),
      notice(polled.error),
      warnings.map((warning) => notice(warning)),
      card(table(pager.slice(keys), columns, { key: ({ name }) => name, empty })),
      pager.controls(keys),
    );
  };
}

const limit = (label, name) =>
  field(label, { name, type: "number", min: 1, placeholder: "no limit" });

function makeKey(api, required, onDone) {
  const closing = "With the first key, every request for a model needs one. That cannot be undone.";
  confirm({
    title: "New key",
    verb: "Make key",
    content: () => [
      field("Name", { name: "name", required: true, autocomplete: "off" }),
      field("Models, with commas between them", { name: "models", placeholder: "all" }),
      limit("Requests a minute", "requests"),
      limit("Tokens a day", "tokens"),
      field("Expires after, like 30d", { name: "expires", placeholder: "never" }),
      !required && notice(closing),
    ],
    async run({ name, models, requests, tokens, expires }) {
      const named = models.split(",").flatMap((model) => model.trim() || []);
      const key = await api.call("POST", "v1/keys", {
        name: name.trim(),
        models: models.trim() ? named : null,
        requests_per_minute: Number(requests) || null,
        tokens_per_day: Number(tokens) || null,
        expires: expires.trim() || null,
      });
      onDone();
      return [
        copyable(`The secret of ${key.name}`, key.secret),
        remark("Copy it now, since it cannot be shown again."),
        key.warnings.map((warning) => notice(warning)),
      ];
    },
  });
}

function revokeKey(api, name, onDone) {
  confirm({
    title: `Revoke key ${name}?`,
    verb: "Revoke",
    dangerous: true,
    content: () => html("p", {}, "Requests that carry it will be refused. That cannot be undone."),
    async run() {
      const { warnings } = await api.call("DELETE", `v1/keys/${name}`);
      onDone();
      return warnings.length ? warnings.map((warning) => notice(warning)) : null;
    },
  });
}
