// One app: its status, replicas, logs, revisions, spec and events.

import { followOutput, member, runsHere } from "../data/apps.js";
import { Polled } from "../data/polling.js";
import { html } from "../dom.js";
import { appButtons } from "../parts/actions.js";
import * as status from "../parts/app-status.js";
import { card, heading, muted, notice, section } from "../parts/elements.js";
import { eventSection } from "../parts/events.js";
import { byName } from "../parts/format.js";
import { followLogs } from "../parts/logs.js";
import { Pager } from "../parts/pager.js";
import { followRuns } from "../parts/runs.js";
import { revisionSection, specSection } from "../parts/spec.js";
import { recent } from "../parts/traffic.js";

const REPLICA_COLUMNS = {
  Port: ({ port }) => `${port || ""}`,
  GPUs: ({ gpus }) => gpus.join(", "),
  "In flight": ({ running }) => running,
  Restarts: ({ restarts }) => restarts,
};

export function appPage(context, name) {
  const { session, redraw } = context;
  const { api } = session;
  const find = () => member(session.status.apps, name);
  const exists = () => find() && find().state !== "DELETING";
  const pager = new Pager(50, redraw);
  const withOutput = followOutput(context, () => (find() ? [[name, find()]] : []));
  const hasLogs = () => session.isAdmin && exists() && runsHere(find());
  const runSection = followRuns(context, name, exists);
  const logSection = followLogs(context, name, hasLogs);
  const traffic = new Polled(context, 2000, () => api.get("v1/traffic", { app: name }));
  let defaults = null;
  const stored = new Polled(context, 2000, async () => {
    if (!exists()) return null;
    defaults ??= await api.get("v1/defaults");
    const { revisions } = await api.get(`v1/apps/${name}/revisions`);
    return { revisions, spec: await api.get(`v1/apps/${name}`) };
  });

  function replicaSection(app) {
    const isStatic = app.targets.length > 0;
    const all = isStatic ? app.targets : byName(app.replicas);
    const shown = pager.slice(all);
    return section(
      isStatic ? "Targets" : "Replicas",
      muted(status.replicaSummary(app)),
      card(isStatic ? status.targetTable(shown) : status.replicaTable(shown, REPLICA_COLUMNS)),
      pager.controls(all),
    );
  }

  return () => {
    const events = eventSection(session.events.filter((event) => event.app === name));
    if (!find()) return [notice(`There is no app ${name}.`), events];
    const app = withOutput(name, find());
    const history = recent(member(traffic.value?.apps, name), traffic.value?.step_s);
    const title = html("div", { class: "controls" }, html("h2", {}, name), status.badges(app));
    return [
      html(
        "article",
        { class: "card app whole" },
        heading(title, appButtons(session, name, app)),
        status.subtitle(app),
        status.figures(app, history),
        status.remarks(app),
      ),
      app.kind !== "job" && !app.provider && replicaSection(app),
      runSection(),
      hasLogs() && logSection(),
      notice(stored.error),
      stored.value && [
        revisionSection(session, name, app, stored.value.revisions),
        specSection(stored.value.spec, defaults),
      ],
      events,
    ];
  };
}
