// Building the page. Strings only ever become text nodes, so nothing that users wrote is markup.

function build(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.flat().filter((child) => child || child === 0));
  return node;
}

export const html = (tag, attributes, ...children) =>
  build(document.createElement(tag), attributes, children);

export const svg = (tag, attributes, ...children) =>
  build(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

/** Give `parent` these children. What is already right stays, with its focus and selection. */
export function show(parent, children) {
  const old = [...parent.childNodes];
  children.forEach((child, index) => {
    if (index < old.length) reconcile(old[index], child);
    else parent.append(child);
  });
  for (const surplus of old.slice(children.length)) surplus.remove();
}

function reconcile(old, wanted) {
  // Whether a list is unfolded is the reader's choice, not part of the status.
  if (old.open && wanted.dataset?.app === old.dataset.app) wanted.open = true;
  if (old.isEqualNode(wanted)) return;
  if (old.cloneNode().isEqualNode(wanted.cloneNode())) show(old, [...wanted.childNodes]);
  else old.replaceWith(wanted);
}
