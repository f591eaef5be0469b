// Nodes and their proxies, with those in trouble first.

import { html } from "../dom.js";
import { nodeButton } from "../parts/actions.js";
import { badge, card, code, muted, remark, section, table } from "../parts/elements.js";
import { eventSection } from "../parts/events.js";
import { byName, counted } from "../parts/format.js";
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

export function nodesPage({ session, redraw }) {
  const pager = new Pager(50, redraw);
  const drain = (node) => nodeButton(session.api, node);
  const columns = session.isAdmin ? { ...COLUMNS, Actions: drain } : COLUMNS;
  const options = { key: ({ name }) => name, empty: "No nodes yet. Start `towpath agent`." };
  return () => {
    const nodes = byName(session.status.nodes)
      .map(([name, node]) => ({ name, ...node }))
      .sort((a, b) => nodeInTrouble(b) - nodeInTrouble(a));
    const list = card(table(pager.slice(nodes), columns, options));
    return [
      section("Nodes", null, list, pager.controls(nodes)),
      eventSection(session.events.filter((event) => event.node && !event.app)),
    ];
  };
}
