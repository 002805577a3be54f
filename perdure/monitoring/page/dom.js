// Building elements, and updating the page in place. The job's text only ever goes into text nodes.

const $ = (id) => document.getElementById(id);

// `kind` gives the element a colour, through page.css. `key` identifies it from one update to the next.
function node(tag, { kind, key, style, ...properties }, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  if (kind) made.dataset.kind = kind;
  if (key) made.dataset.key = key;
  Object.assign(made.style, style);
  made.append(...children.filter(Boolean));
  return made;
}

const faint = (...children) => node("span", { className: "faint" }, ...children);
const unbroken = (text) => node("span", { className: "unbroken" }, text);
const tag = (kind, text = kind) => node("span", { className: "tag", kind }, text);
const row = (...children) => node("div", { className: "row" }, ...children);

// Give `parent` these children. What is there already is changed and not replaced, so that an open stack stays open,
// and the focus and the selection stay where they are.
function update(parent, ...children) {
  updateChildren(parent, node("div", {}, ...children));
}

function updateChildren(parent, wanted) {
  const identity = (child) => `${child.nodeName} ${child.dataset?.key ?? ""}`;
  const unused = [...parent.childNodes];
  const pairs = [...wanted.childNodes].map((fresh) => {
    const index = unused.findIndex((child) => identity(child) === identity(fresh));
    return [index < 0 ? null : unused.splice(index, 1)[0], fresh];
  });
  for (const child of unused) child.remove();
  pairs.forEach(([live, fresh], index) => {
    if (live) updateNode(live, fresh);
    if (parent.childNodes[index] !== (live ?? fresh)) parent.insertBefore(live ?? fresh, parent.childNodes[index]);
  });
}

function updateNode(live, fresh) {
  if (live.nodeType === Node.TEXT_NODE) {
    const isSelected = !getSelection().isCollapsed && getSelection().containsNode(live, true);
    if (live.data !== fresh.data && !isSelected) live.data = fresh.data;
    return;
  }
  for (const name of ["class", "data-kind"]) {
    if (live.getAttribute(name) === fresh.getAttribute(name)) continue;
    if (fresh.hasAttribute(name)) live.setAttribute(name, fresh.getAttribute(name));
    else live.removeAttribute(name);
  }
  if (live.style.cssText !== fresh.style.cssText) live.style.cssText = fresh.style.cssText;
  updateChildren(live, fresh);
}
