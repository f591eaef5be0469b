// An app's runs: a job's own, `pre_deploy` commands, and those of `towpath run`.

import { Polled } from "../data/polling.js";
import { html } from "../dom.js";
import { confirm } from "./dialog.js";
import { badge, button, card, code, remark, section, table } from "./elements.js";
import { duration, moment } from "./format.js";
import { Pager } from "./pager.js";

const COLUMNS = {
  Run: ({ id, message }) => [code(id), remark(message)],
  State: ({ state }) => badge(state),
  Why: ({ purpose, by }) => (by ? `${purpose} by ${by}` : purpose),
  Node: ({ node }) => node,
  Began: (run) => moment(run.started_at ?? run.created_at),
  Took: (run) => run.started_at && run.ended_at && duration(run.ended_at - run.started_at),
};

const cancel = (api, id) =>
  confirm({
    title: `End run ${id}?`,
    verb: "End run",
    dangerous: true,
    content: () => html("p", {}, "Its process is stopped, and the run counts as failed."),
    async run() {
      await api.call("DELETE", `v1/runs/${id}`);
    },
  });

/** Follows the runs while `wanted()`. Returns a function that draws them, if there are any. */
export function followRuns(context, name, wanted) {
  const { api, isAdmin } = context.session;
  const pager = new Pager(10, context.redraw);
  const polled = new Polled(context, 2000, () => wanted() && api.get("v1/runs", { app: name }));
  const end = ({ id, state }) => state === "RUNNING" && button("End", () => cancel(api, id));
  const columns = isAdmin ? { ...COLUMNS, Actions: end } : COLUMNS;
  return () => {
    const runs = polled.value?.runs?.toReversed() ?? [];
    const list = card(table(pager.slice(runs), columns, { key: ({ id }) => id }));
    return runs.length > 0 && section("Runs", null, list, pager.controls(runs));
  };
}
