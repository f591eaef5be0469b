// Signing in, and keeping the page in step with the STATUS and EVENTS feeds.

import { show } from "./dom.js";
import { follow } from "./feed.js";
import { Traffic } from "./traffic.js";
import { appCard, byName, emptyRow, eventRow, nodeRow, notice, totals } from "./views.js";

const TOKEN_KEY = "towpath-token";
const MOST_APPS = 60;
const MOST_EVENTS = 200;

const element = (id) => document.getElementById(id);
const main = document.querySelector("main");

let session = new AbortController();

function signOut(reason = "") {
  session.abort();
  sessionStorage.removeItem(TOKEN_KEY);
  for (const id of ["notices", "totals", "apps", "nodes", "events", "cluster"])
    show(element(id), []);
  main.hidden = element("sign-out").hidden = element("connection").hidden = true;
  element("sign-in").hidden = false;
  element("refusal").textContent = reason;
  element("token").focus();
}

function signIn(token) {
  if (!/^[ -~]+$/.test(token)) return signOut("A token has only ASCII characters; copy it again.");
  session.abort();
  session = new AbortController();
  const { signal } = session;
  sessionStorage.setItem(TOKEN_KEY, token);
  element("sign-in").hidden = true;
  element("sign-out").hidden = false;

  const traffic = new Traffic();
  let status = null;
  const draw = () => status && showStatus(status, traffic);
  element("filter").addEventListener("input", draw, { signal });

  const onValue = (value) => {
    if (!value.apps) return; // Not published yet.
    status = value;
    traffic.record(status.apps, status.time);
    draw();
  };
  const onTrouble = (sentence) => {
    if (sentence) traffic.interrupt();
    showConnection(sentence);
  };
  Promise.all([
    follow("STATUS", { token, signal, onValue, onTrouble }),
    follow("EVENTS", { token, signal, onValue: showEvents, onTrouble() {} }),
  ]).catch((error) => signOut(error.message));
}

function showConnection(trouble) {
  const connection = element("connection");
  const text = trouble ? `${trouble} Retrying…` : "live";
  if (connection.textContent !== text) connection.textContent = text;
  connection.className = `badge ${trouble ? "bad" : "good"}`;
  connection.hidden = false;
  main.classList.toggle("stale", Boolean(trouble));
}

function showStatus(status, traffic) {
  main.hidden = false;
  show(element("cluster"), [new Text(`cluster ${status.cluster}`)]);
  const state = status.state.toLowerCase().replace("_", " ");
  const failed = Object.keys(status.apps).filter((name) => status.apps[name].state === "FAILED");
  const notes = [
    failed.length > 0 && `Failed apps: ${failed.slice(0, 5).join(", ")}${failed[5] ? ", ..." : ""}`,
    status.state !== "RUNNING" && `The cluster is ${state}.`,
    status.message,
    ...status.notes,
  ];
  show(element("notices"), notes.filter(Boolean).map(notice));
  show(element("totals"), totals(status, traffic));
  showApps(status.apps, traffic);
  const nodes = byName(status.nodes).map(nodeRow);
  show(element("nodes"), nodes.length ? nodes : [emptyRow(10, "No agent has joined yet.")]);
}

function showApps(apps, traffic) {
  const wanted = element("filter").value.trim().toLowerCase();
  const matches = byName(apps).filter(([name]) => name.toLowerCase().includes(wanted));
  const cards = matches.slice(0, MOST_APPS).map(([name, app]) => appCard(name, app, traffic));
  show(element("apps"), cards);
  let rest = "";
  if (matches.length > MOST_APPS)
    rest = `${matches.length - MOST_APPS} more; filter by name to see them.`;
  else if (!matches.length)
    rest = wanted ? "No app has such a name." : "No apps yet. Add some with towpath apply.";
  element("apps-rest").textContent = rest;
}

function showEvents(events) {
  const newest = Object.values(events).sort((a, b) => b.sequence - a.sequence);
  const rows = newest.slice(0, MOST_EVENTS).map(eventRow);
  show(element("events"), rows.length ? rows : [emptyRow(4, "Nothing has happened yet.")]);
}

/** A fragment never reaches a server, and is taken out of the address bar at once. */
function tokenInAddress() {
  // A token is not form data: its plus signs are not spaces.
  const token = new URLSearchParams(location.hash.slice(1).replaceAll("+", "%2B")).get("token");
  if (token) history.replaceState(null, "", location.pathname);
  return token;
}

function start() {
  const token = tokenInAddress() || sessionStorage.getItem(TOKEN_KEY);
  if (token) signIn(token);
  else signOut();
}

element("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  const token = element("token").value.trim();
  element("token").value = "";
  signIn(token);
});
element("sign-out").addEventListener("click", () => signOut());
window.addEventListener("hashchange", start);
start();
