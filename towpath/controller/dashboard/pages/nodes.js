// Nodes and their proxies, with those in trouble first, and the certificates that they serve.

import { Polled } from "../data/polling.js";
import { html } from "../dom.js";
import { nodeButton } from "../parts/actions.js";
import { badge, card, code, muted, remark, section, table } from "../parts/elements.js";
import { eventSection } from "../parts/events.js";
import { byName, counted, moment } from "../parts/format.js";
import { nodeInTrouble } from "../parts/header.js";
import { Pager } from "../parts/pager.js";

const pairs = (members, separator) => Object.entries(members).map((pair) => pair.join(separator));

const COLUMNS = {
  Node: ({ name, labels }) => [
    html("strong", {}, name),
    html("p", { class: "muted" }, pairs(labels, "=").join(", ")),
  ],
  State: ({ state, message }) => [badge(state), remark(message)],
  Address: ({ address }) => code(address),
  Zone: ({ zone }) => zone,
  Replicas: ({ replicas }) => replicas,
  GPUs: ({ gpus }) => gpus.length,
  Proxy: ({ proxy }) => [
    [badge(proxy.state), " ", muted(proxy.kind)],
    remark(`${counted(proxy.reloads, "reload")}, ${counted(proxy.restarts, "restart")}`),
  ],
  "Listens on": ({ proxy }) => pairs(proxy.listeners, " ").map((each) => html("p", {}, code(each))),
};

const NEAR_END_S = 14 * 86400;

function certificateSection(certificates, now) {
  const end = ({ ends_at: at }) => {
    const kind = !at || at < now ? "bad" : at < now + NEAR_END_S && "warn";
    return html("span", { class: kind }, at ? moment(at) : "none yet");
  };
  const columns = {
    Host: ({ host, error }) => [code(host), remark(error, "bad")],
    Renewed: ({ own }) => (own ? "by you, in --tls-cert" : "automatically"),
    Ends: end,
  };
  const list = card(table(certificates, columns, { key: ({ host }) => host }));
  return certificates.length > 0 && section("Certificates", null, list);
}

export function nodesPage(context) {
  const { session, redraw } = context;
  const polled = new Polled(context, 5000, () => session.api.get("v1/certificates"));
  const pager = new Pager(50, redraw);
  const drain = (node) => nodeButton(session, node);
  const columns = session.isAdmin ? { ...COLUMNS, Actions: drain } : COLUMNS;
  const options = { key: ({ name }) => name, empty: "No nodes yet. Start `towpath agent`." };
  return () => {
    const nodes = byName(session.status.nodes)
      .map(([name, node]) => ({ name, ...node }))
      .sort((a, b) => nodeInTrouble(b) - nodeInTrouble(a));
    const list = card(table(pager.slice(nodes), columns, options));
    return [
      section("Nodes", null, list, pager.controls(nodes)),
      certificateSection(polled.value?.certificates ?? [], session.status.time),
      eventSection(session.events.filter((event) => event.node && !event.app)),
    ];
  };
}
