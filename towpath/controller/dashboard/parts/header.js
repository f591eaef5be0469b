// The bar that stays at the top: the way to each page, and whether the data is current.

import { troubledApps } from "../data/apps.js";
import { html, show } from "../dom.js";
import { prose } from "./elements.js";
import { count, duration } from "./format.js";

// A controller that works answers at least every two seconds.
const STALE_AFTER_S = 5;

const element = (id) => document.getElementById(id);

export const nodeInTrouble = ({ state, blocked, proxy }) =>
  blocked || ["SILENT", "LOST"].includes(state) || proxy.state === "UNHEALTHY";

function links({ status, isAdmin }, current) {
  const link = (page, title, troubled = 0) =>
    html(
      "a",
      { href: `#/${page}`, "aria-current": page === current && "page" },
      title,
      troubled > 0 && html("span", { class: "badge bad", title: "in trouble" }, count(troubled)),
    );
  return [
    link("apps", "Apps", Object.keys(troubledApps(status)).length),
    link("deployments", "Deployments"),
    link("nodes", "Nodes", Object.values(status.nodes).filter(nodeInTrouble).length),
    link("gpus", "GPUs"),
    link("usage", "Usage"),
    link("requests", "Requests"),
    isAdmin && [link("keys", "Keys"), link("chat", "Chat")],
  ];
}

function showConnection(session) {
  const ageS = session ? (Date.now() - session.heardAt) / 1000 : 0;
  const cause = session?.trouble || (ageS > STALE_AFTER_S && "The controller does not answer.");
  const age = session?.status ? ` What you see is ${duration(ageS)} old.` : "";
  const state = cause ? ["bad", "not live"] : session?.status && ["good", "live"];
  show(element("connection"), state && html("span", { class: `badge ${state[0]}` }, state[1]));
  show(element("warning"), cause && prose(`${cause}${age} Retrying…`));
  document.body.classList.toggle("stale", Boolean(cause));
}

/** `session` is null while nobody is signed in. */
export function showHeader(session, page) {
  const status = session?.status;
  show(element("pages"), status && links(session, page));
  show(element("cluster"), status && `cluster ${status.cluster} · ${session.role}`);
  element("sign-out").hidden = !session;
  showConnection(session);
}
