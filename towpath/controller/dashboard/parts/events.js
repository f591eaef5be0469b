// The controller's decisions, and the reason for each.

import { html } from "../dom.js";
import { appLink, muted, prose, section, table } from "./elements.js";
import { moment } from "./format.js";

const MOST_EVENTS = 100;

function subject({ app, replica, node }) {
  if (!app) return node;
  return [appLink(app, replica), node && muted(` on ${node}`)];
}

export function eventSection(events) {
  const columns = {
    Time: ({ time }) => muted(moment(time)),
    Action: ({ action }) => action,
    Subject: subject,
    Reason: ({ reason }) => prose(reason),
  };
  const options = { key: ({ sequence }) => sequence, empty: "No recent events." };
  const list = table(events.slice(0, MOST_EVENTS), columns, options);
  return section("Events", null, html("div", { class: "card events", tabindex: 0 }, list));
}
