// Building the page. Strings only ever become text nodes, so nothing that users wrote is markup.

const HANDLERS = ["onclick", "oninput", "onkeydown", "onsubmit"];

const present = (children) => children.flat(Infinity).filter((child) => child || child === 0);

function build(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (HANDLERS.includes(name)) node[name] = value;
    else if (value || value === 0) node.setAttribute(name, value === true ? "" : value);
  }
  node.append(...present(children));
  return node;
}

export const html = (tag, attributes, ...children) =>
  build(document.createElement(tag), attributes, children);

export const svg = (tag, attributes, ...children) =>
  build(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

/**
 * Give `parent` these children. Elements that it already has are updated and not replaced, so
 * they keep their focus, selection, scroll position and typed text.
 */
export function show(parent, ...children) {
  const old = byIdentity(parent.childNodes);
  const wanted = byIdentity(present(children).map((c) => (c instanceof Node ? c : new Text(c))));
  for (const [identity, node] of old) if (!wanted.has(identity)) node.remove();
  let next = parent.firstChild;
  for (const [identity, node] of wanted) {
    const kept = old.get(identity);
    if (kept) update(kept, node);
    if (kept && kept === next) next = next.nextSibling;
    else parent.insertBefore(kept ?? node, next);
  }
}

/** A node is known by its tag, its `data-key`, and its place among siblings that share both. */
function byIdentity(nodes) {
  const [found, counts] = [new Map(), new Map()];
  for (const node of nodes) {
    const kind = `${node.nodeName} ${node.dataset?.key ?? ""}`;
    counts.set(kind, (counts.get(kind) ?? 0) + 1);
    found.set(`${counts.get(kind)} ${kind}`, node);
  }
  return found;
}

function update(old, wanted) {
  if (old instanceof Text) {
    if (old.data !== wanted.data) old.data = wanted.data;
    return;
  }
  for (const name of old.getAttributeNames()) {
    // Whether a list is open is the user's choice.
    if (name !== "open" && !wanted.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of wanted.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  for (const name of HANDLERS) if (old[name] !== wanted[name]) old[name] = wanted[name];
  const chosen = wanted instanceof HTMLSelectElement ? wanted.value : null;
  show(old, [...wanted.childNodes]);
  // An option that the user has once chosen no longer follows its `selected` attribute.
  if (chosen !== null && old.value !== chosen) old.value = chosen;
}
