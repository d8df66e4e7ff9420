export const byId = (id) => document.getElementById(id);

// Strings become text nodes, so nothing from a model or a worker is ever parsed as markup.
// Children and attributes that are null, undefined or false are left out.
function filled(made, attributes, children) {
  const isGiven = (value) => value != null && value !== false;
  const named = typeof attributes === "string" ? { class: attributes || null } : attributes;
  for (const [name, value] of Object.entries(named)) {
    if (isGiven(value)) setAttribute(made, name, value);
  }
  made.append(...children.filter(isGiven));
  return made;
}

function setAttribute(node, name, value) {
  if (name === "style") node.style.cssText = value; // the content policy forbids the attribute
  else node.setAttribute(name, value);
}

// `attributes` may be just the class.
export const element = (tag, attributes, ...children) =>
  filled(document.createElement(tag), attributes, children);

export const shape = (tag, attributes, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

export const icon = (name) =>
  shape("svg", { class: "icon", "aria-hidden": true }, shape("use", { href: `#icon-${name}` }));

// Buttons carry no listener of their own, so that `patch` may reuse them: see `onAction`.
export const iconButton = (action, label) =>
  element("button", { type: "button", "data-action": action, "aria-label": label, title: label },
    icon(action));

export const textButton = (action, label, className = "outlined") =>
  element("button", { type: "button", class: className, "data-action": action }, label);

export function onAction(container, handlers) {
  container.addEventListener("click", (event) => {
    const button = event.target.closest("[data-action]");
    // A double click's second half would hit whatever the first has put in the button's place.
    if (button && event.detail < 2) handlers[button.dataset.action]?.(button);
  });
}

// Makes the children from `first` on look like `wanted`. What is unchanged stays, and with it the
// selection, the focus and the layout.
export function patch(parent, wanted, first = 0) {
  const present = [...parent.childNodes].slice(first);
  const nodes = wanted.filter(Boolean).map((node) => (node.nodeType ? node : new Text(node)));
  nodes.forEach((node, index) => {
    const old = present[index];
    if (!old) parent.append(node);
    else if (old.nodeName !== node.nodeName) old.replaceWith(node);
    else if (old.nodeType === Node.TEXT_NODE) patchText(old, node.data);
    else if (!old.isEqualNode(node)) patchElement(old, node);
  });
  for (const old of present.slice(nodes.length)) old.remove();
}

function patchText(node, text) {
  if (text === node.data) return;
  if (text.startsWith(node.data)) node.appendData(text.slice(node.length));
  else node.data = text;
}

function patchElement(old, wanted) {
  for (const name of old.getAttributeNames()) {
    if (!wanted.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of wanted.attributes) {
    if (old.getAttribute(name) !== value) setAttribute(old, name, value);
  }
  patch(old, [...wanted.childNodes]);
}
