export const byId = (id) => document.getElementById(id);

// Strings become text nodes, so nothing from a model or a worker is ever parsed as markup.
export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}
