// A bar for each GPU's memory, and the apps that wait for room.

import { html, svg } from "../dom.js";
import { appLink, badge, card, heading, muted, prose } from "../parts/elements.js";
import { remark, section, table } from "../parts/elements.js";
import { byName, size, some, sum } from "../parts/format.js";
import { Pager } from "../parts/pager.js";

export function gpusPage({ session, redraw }) {
  const [devicePager, waitingPager] = [new Pager(64, redraw), new Pager(20, redraw)];
  return () => {
    const { nodes, apps } = session.status;
    const devices = byName(nodes).flatMap(([node, { devices, state }]) =>
      byName(devices).map(([id, device]) => ({ ...device, id, node, state })),
    );
    const waiting = byName(apps).filter(([, app]) => app.lacks_room);
    const cards = devicePager.slice(devices).map(deviceCard);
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
        cards.length ? html("div", { class: "cards wide" }, cards) : remark("No node has a GPU."),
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

/** The parts of a device's memory. A replica takes what it declared, or what it uses if more. */
function segments({ replicas, foreign, memory }) {
  const taken = byName(replicas).map(([, { app, asleep, declared, measured }]) => ({
    kind: asleep ? "asleep" : "loaded",
    label: [appLink(app), asleep && " asleep"],
    bytes: Math.max(declared ?? 0, measured ?? 0),
    note: measured < declared && `, uses ${size(measured)}`,
  }));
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

function deviceCard(device) {
  const { node, id, name, memory, unified, state } = device;
  const parts = segments(device);
  const entry = ({ kind, label, bytes, note }) => {
    const amount = (memory > 0 || bytes > 0) && muted(size(bytes), note);
    return html("li", {}, html("i", { class: `swatch ${kind}` }), label, " ", amount);
  };
  const about = [name, memory ? size(memory) : "size unknown", unified && "unified"];
  return html(
    "article",
    { class: "card gpu", "data-key": `${node}/${id}` },
    heading(
      html("h3", {}, `${node} · GPU ${id}`),
      muted(about.filter(Boolean).join(", ")),
      state !== "ALIVE" && badge(state),
    ),
    memory > 0 && bar(parts),
    html("ul", { class: "legend" }, parts.map(entry)),
  );
}
