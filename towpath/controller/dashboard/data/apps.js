// What an app's status means: whether it is in trouble, and how many of its replicas are ready.

import { Polled } from "./polling.js";

const BROKEN_REPLICA = ["UNHEALTHY", "BACKOFF", "LOST"];
const TAKING_REQUESTS = ["HEALTHY", "DRAINING"];

/** Users choose names, and `constructor` is a fine one. */
export const member = (object, name) =>
  object && Object.hasOwn(object, name) ? object[name] : undefined;

/** Whether Towpath runs the app's command, and not someone else. */
export const runsHere = (app) => !app.targets.length && !app.provider;

export const inState = (app, ...states) =>
  Object.values(app.replicas).filter((replica) => states.includes(replica.state)).length;

/** The stable revision serves again, so the app's state alone looks healthy. */
export const wasRolledBack = (app) =>
  Boolean(app.failed_revision) && app.failed_revision !== app.revision;

/** 0 for an app that needs nobody's attention, and more for worse trouble. */
export function severity(app) {
  if (app.state === "FAILED") return 3;
  if (app.state === "DEGRADED" || app.blocked || app.failed_revision) return 2;
  return app.warnings.length || inState(app, ...BROKEN_REPLICA) ? 1 : 0;
}

/** It is on its way up from zero, perhaps by a swap, and nothing holds it back for long. */
export const isWaking = (app) =>
  ["PENDING", "DEPLOYING"].includes(app.state) &&
  app.revisions[app.revision]?.role === "stable" &&
  !severity(app) &&
  !app.message.includes("has a higher priority") &&
  !inState(app, "RUNNING");

/** Its message. That a waking replica does not answer yet is left out, as it reads as an error. */
export const news = (app) => (isWaking(app) ? app.message.split("; replica ")[0] : app.message);

export const servingNodes = ({ nodes }) =>
  Object.keys(nodes).filter((name) => nodes[name].proxy.state === "HEALTHY");

/** Some app has a public route, and no proxy takes requests for it. */
export const isDown = (status) =>
  status.state === "RUNNING" &&
  !Object.values(status.nodes).some(({ proxy }) => TAKING_REQUESTS.includes(proxy.state)) &&
  Object.values(status.apps).some((app) => app.route);

export function troubledApps(status) {
  const [apps, down] = [Object.entries(status.apps), isDown(status)];
  return Object.fromEntries(apps.filter(([, app]) => severity(app) || (down && app.route)));
}

/** A rollout runs more replicas than are wanted. They are counted apart, as `extra`. */
export function readiness(app) {
  const running = inState(app, "RUNNING");
  return { ready: Math.min(running, app.desired), extra: Math.max(0, running - app.desired) };
}

const NOT_FOR_CHAT = /embed|rerank|minilm|\b(bge|e5|gte|tts)\b|whisper/i;

/** Whether a model's name does not rule out a chat. */
export const mayChat = (model) => !NOT_FOR_CHAT.test(model);

/** The same states as `towpath models` shows. */
export function modelState(app) {
  if (["FAILED", "STOPPED"].includes(app.state)) return app.state;
  if (app.provider || app.targets.length || inState(app, "RUNNING")) return "LOADED";
  if (app.desired) return "WAITING";
  return inState(app, "SLEEPING") ? "ASLEEP" : "IDLE";
}

const mayHaveOutput = (app) =>
  app.message || Object.values(app.replicas).some((replica) => replica.message);

/**
 * Readers and admins share one status feed, so it has nothing that replicas wrote. For an admin,
 * this fetches that for the apps which `shown()` lists as pairs of name and status. It returns a
 * function that adds it to an app's status.
 */
export function followOutput(context, shown) {
  const { session } = context;
  if (!session.isAdmin) return (_, app) => app;
  const polled = new Polled(context, 1000, () => {
    const query = shown().flatMap(([name, app]) => (mayHaveOutput(app) ? [["app", name]] : []));
    return query.length ? session.api.get("v1/status", query) : null;
  });
  return (name, app) => {
    const full = member(polled.value?.apps, name);
    if (full?.state !== app.state || full.revision !== app.revision || !mayHaveOutput(app))
      return app;
    const replicas = Object.entries(app.replicas).map(([id, replica]) => {
      const same = full.replicas[id]?.state === replica.state;
      return [id, same ? { ...replica, message: full.replicas[id].message } : replica];
    });
    const { message, output } = full;
    return { ...app, message, output, replicas: Object.fromEntries(replicas) };
  };
}
