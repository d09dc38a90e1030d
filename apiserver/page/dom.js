// Building elements, and updating them in place. Strings only ever become text nodes.

const SVG_TAGS = new Set(["svg", "path", "line"]);
const HANDLERS = ["onclick", "oninput", "onchange", "onkeydown", "onsubmit", "onpointermove", "onpointerleave"];
/** Control characters but tab and line feed, and the marks that reorder text. */
const ACTIVE = /(?![\t\n])[\p{Cc}\u2028-\u202e\u2066-\u2069]/gu;

export function printable(text) {
  return String(text).replace(ACTIVE, (it) => `\\u{${it.codePointAt(0).toString(16)}}`);
}

/** Makes an element, as in `h("a.big", {href}, "text")`. The attributes may be left out, and so may any child. */
export function h(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  const element = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  element.classList.add(...classes);
  const attributes = rest[0]?.constructor === Object ? rest.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (value === undefined || value === null || value === false) continue;
    if (HANDLERS.includes(name)) element[name] = value;
    else if (name === "style") element.style.cssText = value;
    else element.setAttribute(name === "key" ? "data-key" : name, value === true ? "" : printable(value));
  }
  element.append(...nodes(rest));
  return element;
}

function nodes(children) {
  const present = children.flat(Infinity).filter((it) => it !== undefined && it !== null && it !== false);
  return present.map((child) => (child instanceof Node ? child : document.createTextNode(printable(child))));
}

const identity = (node) => `${node.nodeName} ${node.dataset?.key ?? ""}`;

/** Makes `parent` hold these children. Existing nodes are reused where they can be, which keeps the focus. */
export function patch(parent, ...children) {
  const spare = new Map();
  for (const node of parent.childNodes) {
    if (!spare.has(identity(node))) spare.set(identity(node), []);
    spare.get(identity(node)).push(node);
  }
  const wanted = nodes(children).map((fresh) => {
    const old = spare.get(identity(fresh))?.shift();
    return old ? update(old, fresh) : fresh;
  });
  for (const node of [...spare.values()].flat()) node.remove();
  let place = parent.firstChild;
  for (const node of wanted) {
    if (node === place) place = place.nextSibling;
    else parent.insertBefore(node, place);
  }
}

function update(old, fresh) {
  if (old instanceof Text) {
    if (old.data !== fresh.data) old.data = fresh.data;
    return old;
  }
  for (const name of old.getAttributeNames()) {
    if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) === value) continue;
    if (name === "style") old.style.cssText = value;
    else old.setAttribute(name, value);
  }
  for (const name of HANDLERS) {
    if (old[name] !== fresh[name]) old[name] = fresh[name];
  }
  patch(old, [...fresh.childNodes]);
  return old;
}
