// An app's spec, and what each of its revisions changed.

import { html } from "../dom.js";
import { rollBack } from "./actions.js";
import { button, card, code, fact, muted, section, table } from "./elements.js";
import { moment } from "./format.js";

const same = (a, b) => JSON.stringify(a) === JSON.stringify(b);
const written = (value) => code(typeof value === "string" ? value : JSON.stringify(value, null, 1));

function fieldList(fields) {
  const rows = fields.map(([name, value]) => fact(name, written(value)));
  return html("dl", { class: "spec" }, rows);
}

export function specSection(spec, defaults) {
  const isDefault = ([name, value]) => same(value, defaults[name]);
  const fields = Object.entries(spec).filter(([, value]) => value !== null);
  return section(
    "Spec",
    null,
    card(
      fieldList(fields.filter((each) => !isDefault(each))),
      html("details", {}, html("summary", {}, "Defaults"), fieldList(fields.filter(isDefault))),
    ),
  );
}

function changes(run, before) {
  if (!before) return written(run.command ?? run.provider ?? run.targets);
  const changed = Object.entries(run).filter(([name, value]) => !same(value, before[name]));
  if (!changed.length) return muted("no visible field");
  return changed.map(([name, value]) => html("p", {}, muted(`${name} `), written(value)));
}

export function revisionSection({ api, isAdmin }, name, app, revisions) {
  const oldestFirst = revisions.toSorted((a, b) => a.number - b.number);
  const rows = oldestFirst.map((each, index) => ({ ...each, before: oldestFirst[index - 1]?.run }));
  const role = ({ number, proven }) => {
    if (number === app.failed_revision) return html("span", { class: "bad" }, "failed");
    return muted(app.revisions[number]?.role ?? (proven ? "has served" : "never stable"));
  };
  const offer = ({ number, proven }) => {
    const label = `${number < app.revision ? "Roll back" : "Return"} to ${number}`;
    const isOther = number < app.revision || (number > app.revision && proven);
    return isOther && button(label, () => rollBack(api, name, number));
  };
  const columns = {
    Revision: (row) => [`${row.number} `, role(row)],
    Made: (row) => moment(row.created_at),
    Changed: ({ run, before }) => changes(run, before),
    ...(isAdmin && { Actions: offer }),
  };
  return section("Revisions", null, card(table(rows.reverse(), columns, { key: (r) => r.number })));
}
