// A bar for each GPU's memory and for that of nodes with models, and the apps that wait for room.

import { member } from "../data/apps.js";
import { html, svg } from "../dom.js";
import { appLink, badge, card, code, heading, muted, prose } from "../parts/elements.js";
import { remark, section, table } from "../parts/elements.js";
import { byName, size, some, sum } from "../parts/format.js";
import { Pager } from "../parts/pager.js";

const EMPTY = "No node has a GPU, or holds a model in its own memory.";

export function gpusPage({ session, redraw }) {
  const [devicePager, waitingPager] = [new Pager(64, redraw), new Pager(20, redraw)];
  return () => {
    const { nodes, apps } = session.status;
    const devices = byName(nodes).flatMap(([node, { devices, state }]) =>
      byName(devices).map(([id, device]) => ({ ...device, id, node, state, title: `GPU ${id}` })),
    );
    devices.push(...mainMemories(session.status));
    const waiting = byName(apps).filter(([, app]) => app.lacks_room);
    const cards = devicePager.slice(devices).map((device) => deviceCard(device, apps));
    return [
      waiting.length > 0 &&
        section(
          "Waiting for room",
          null,
          card(waitingTable(waitingPager.slice(waiting))),
          waitingPager.controls(waiting),
        ),
      section(
        "GPUs",
        null,
        cards.length ? html("div", { class: "cards wide" }, cards) : remark(EMPTY),
        devicePager.controls(devices),
      ),
    ];
  };
}

const waitingTable = (apps) =>
  table(
    apps.map(([name, app]) => ({ name, ...app })),
    {
      App: ({ name }) => appLink(name),
      Models: ({ models }) => some(models),
      Queued: ({ waiting }) => waiting,
      Why: ({ message }) => prose(message),
    },
    { key: ({ name }) => name },
  );

/** The memory of each node that has a model on no GPU, described like a device. */
function mainMemories({ nodes, apps }) {
  const [held, withModels] = [new Map(), new Set()];
  for (const [app, { replicas, models, memory }] of Object.entries(apps)) {
    for (const [id, { node, gpus }] of Object.entries(replicas)) {
      const isModel = models.length > 0 && !gpus.length;
      if (isModel) withModels.add(node);
      if (!held.has(node)) held.set(node, {});
      if (isModel || memory) held.get(node)[id] = { app, declared: memory };
    }
  }
  return byName(nodes)
    .filter(([node]) => withModels.has(node))
    .map(([node, { memory, state }]) => {
      return { id: "memory", title: "memory", node, state, memory, replicas: held.get(node) };
    });
}

const KINDS = { RUNNING: "loaded", SLEEPING: "asleep", STARTING: "starting" };
const LEAVING = ["DRAINING", "STOPPING"];

/** A replica takes what it declared, or what it uses if that is more. */
function segment([id, { app, declared, measured }], apps) {
  const { models = [], replicas = {}, last_run: run } = member(apps, app) ?? {};
  const isRunningJob = run?.id === id && run.state === "RUNNING" && run.started_at;
  const { state = isRunningJob ? "RUNNING" : "STARTING", message } = replicas[id] ?? {};
  const kind = KINDS[state] ?? (LEAVING.includes(state) ? "leaving" : "broken");
  const word = { loaded: "", asleep: " asleep" }[kind] ?? [" ", badge(state)];
  return {
    kind,
    label: [appLink(app), models.length > 0 && [" ", code(some(models, 3))], word],
    bytes: Math.max(declared ?? 0, measured ?? 0),
    note: measured > 0 && measured < declared && `, uses ${size(measured)}`,
    reason: kind !== "loaded" && message,
  };
}

/** The parts of a device's memory. */
function segments({ replicas, foreign, memory }, apps) {
  const taken = byName(replicas).map((pair) => segment(pair, apps));
  taken.sort((a, b) => (a.kind === "asleep") - (b.kind === "asleep"));
  if (foreign) taken.push({ kind: "foreign", label: "other programs", bytes: foreign });
  if (!memory) return taken;
  const free = Math.max(0, memory - sum(taken.map(({ bytes }) => bytes)));
  return [...taken, { kind: "free", label: "free", bytes: free }];
}

function bar(parts) {
  const sizes = parts.map(({ bytes }) => bytes);
  const percent = (bytes) => `${(100 * bytes) / sum(sizes)}%`;
  const rectangles = parts.map(({ kind, bytes }, index) => {
    const x = percent(sum(sizes.slice(0, index)));
    return svg("rect", { class: kind, x, width: percent(bytes), height: "100%" });
  });
  return svg("svg", { class: "bar", "aria-hidden": "true" }, rectangles);
}

function deviceCard(device, apps) {
  const { node, id, title, name, memory, unified, state } = device;
  const parts = segments(device, apps);
  const entry = ({ kind, label, bytes, note, reason }) => {
    const amount = (bytes > 0 || kind === "free") && muted(size(bytes), note);
    const swatch = html("i", { class: `swatch ${kind}` });
    return html("li", {}, swatch, label, " ", amount, remark(reason));
  };
  const about = [name, memory ? size(memory) : "size unknown", unified && "unified"];
  return html(
    "article",
    { class: "card gpu", "data-key": `${node}/${id}` },
    heading(
      html("h3", {}, `${node} · ${title}`),
      muted(about.filter(Boolean).join(", ")),
      state !== "ALIVE" && badge(state),
    ),
    memory > 0 && bar(parts),
    html("ul", { class: "legend" }, parts.map(entry)),
  );
}
