// Signing in and out, and showing the page that the address names.
//
// A page is a function of a context and of the rest of the address. It starts what it needs to
// load, and returns a function that draws it. That function is called again after every change.

import { isDown } from "./data/apps.js";
import { Session } from "./data/session.js";
import { html, show } from "./dom.js";
import { appPage } from "./pages/app.js";
import { appsPage } from "./pages/apps.js";
import { chatPage } from "./pages/chat.js";
import { deploymentsPage } from "./pages/deployments.js";
import { gpusPage } from "./pages/gpus.js";
import { keysPage } from "./pages/keys.js";
import { nodesPage } from "./pages/nodes.js";
import { requestsPage } from "./pages/requests.js";
import { usagePage } from "./pages/usage.js";
import { notice } from "./parts/elements.js";
import { showHeader } from "./parts/header.js";

const TOKEN_KEY = "towpath-token";
const PAGES = new Map([
  ["apps", (context, name) => (name ? appPage(context, name) : appsPage(context))],
  ["deployments", deploymentsPage],
  ["nodes", nodesPage],
  ["gpus", gpusPage],
  ["usage", usagePage],
  ["requests", requestsPage],
  ["keys", keysPage],
  ["chat", chatPage],
]);

const element = (id) => document.getElementById(id);

let session = null;
let page = null;
let drawDue = false;

function redraw() {
  if (!drawDue) requestAnimationFrame(draw);
  drawDue = true;
}

function draw() {
  drawDue = false;
  if (session?.status) page ??= openPage();
  showHeader(session, page?.name);
  const content = page && [clusterNotices(session.status), page.draw()];
  show(document.querySelector("main"), page && html("div", { "data-key": page.hash }, content));
}

function clusterNotices(status) {
  const { state, message, notes } = status;
  const words = state.toLowerCase().replace("_", " ");
  const shutdown = state !== "RUNNING" && `The cluster is ${words}.`;
  const outage = isDown(status) && "No proxy serves, so no request reaches any app.";
  return [notice(outage, "bad"), [shutdown, message, ...notes].map((text) => notice(text))];
}

function openPage() {
  const [, wanted, argument] = location.hash.split("?")[0].split("/");
  const name = PAGES.has(wanted) ? wanted : "apps";
  const left = new AbortController();
  const context = { session, redraw, signal: left.signal };
  document.title = `${argument || name} · Towpath`;
  return { name, hash: location.hash, left, draw: PAGES.get(name)(context, argument) };
}

function closePage() {
  page?.left.abort();
  page = null;
  for (const dialog of document.querySelectorAll("dialog")) dialog.close();
  redraw();
}

/** `next` may be null. */
function replaceSession(next) {
  closePage();
  session?.end();
  session = next;
  element("sign-in").hidden = Boolean(next);
}

function signOut(reason = "") {
  replaceSession(null);
  sessionStorage.clear();
  element("refusal").textContent = reason;
  element("token").focus();
}

function signIn(token) {
  if (!/^[ -~]+$/.test(token)) return signOut("A token has only ASCII characters; copy it again.");
  replaceSession(new Session(token, redraw));
  if (token !== sessionStorage.getItem(TOKEN_KEY)) sessionStorage.clear();
  sessionStorage.setItem(TOKEN_KEY, token);
  session.run().catch((error) => signOut(error.message));
}

/** A fragment never reaches a server, and is taken out of the address bar at once. */
function tokenInAddress() {
  // A token is not form data: its plus signs are not spaces.
  const token = new URLSearchParams(location.hash.slice(1).replaceAll("+", "%2B")).get("token");
  if (token) history.replaceState(null, "", location.pathname);
  return token;
}

function onAddress() {
  const token = tokenInAddress() || (!session && sessionStorage.getItem(TOKEN_KEY));
  if (token) signIn(token);
  else if (session) closePage();
  else signOut();
  scrollTo(0, 0);
}

element("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  const token = element("token").value.trim();
  element("token").value = "";
  signIn(token);
});
element("sign-out").addEventListener("click", () => signOut());
window.addEventListener("hashchange", onAddress);
// The age of the data must go on counting while the controller is silent.
setInterval(() => showHeader(session, page?.name), 500);
onAddress();
