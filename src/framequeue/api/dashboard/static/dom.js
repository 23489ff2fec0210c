// Building and updating elements. Strings only ever become text nodes or attribute values.

const SVG_TAGS = new Set(["svg", "path"]);
const USERS_OWN = new Set(["open", "aria-busy"]); // What a click has set, and a refresh must leave.

const nodes = (children) =>
  children
    .flat(Infinity)
    .filter((child) => child !== null && child !== undefined && child !== false && child !== "")
    .map((child) => (child instanceof Node ? child : new Text(String(child))));

/** `h("a.quiet", {href}, "text")`. An element with a `key` keeps its identity through `update`. */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (name === "key" || name.startsWith("on")) element[name] = value;
    else if (name === "style") element.style.cssText = value;
    else if (value || value === 0 || value === "") element.setAttribute(name, value === true ? "" : value);
  }
  if (classes.length) element.classList.add(...classes);
  element.append(...nodes(children));
  return element;
}

/** Changes only what differs, so that focus, selection and open details outlast a refresh. */
export function update(parent, ...children) {
  const fresh = nodes(children);
  const wanted = new Set(fresh.map((node) => node.key));
  const keyed = new Map();
  for (const old of [...parent.childNodes].filter((node) => node.key)) {
    if (wanted.has(old.key)) keyed.set(old.key, old);
    else old.remove();
  }
  let cursor = parent.firstChild;
  for (const node of fresh) {
    const unkeyed = cursor?.key ? null : cursor;
    const old = node.key ? keyed.get(node.key) : unkeyed;
    if (old && old === cursor) cursor = cursor.nextSibling;
    else parent.insertBefore(old ?? node, cursor);
    if (old?.nodeName === node.nodeName) assimilate(old, node);
    else old?.replaceWith(node);
  }
  while (cursor?.nextSibling) cursor.nextSibling.remove();
  cursor?.remove();
}

function assimilate(old, node) {
  if (old instanceof Text) {
    if (old.data !== node.data) old.data = node.data;
  } else if (!old.fillsItself) {
    for (const name of new Set([...old.getAttributeNames(), ...node.getAttributeNames()])) {
      const value = node.getAttribute(name);
      if (USERS_OWN.has(name) || value === old.getAttribute(name)) continue;
      if (name === "style") old.style.cssText = node.style.cssText;
      else if (value === null) old.removeAttribute(name);
      else old.setAttribute(name, value);
    }
    old.onclick = node.onclick;
    update(old, [...node.childNodes]);
  }
}

/** Gives a maker of elements that fetch their own content, so many at a time, and only while they are shown. */
export function loader(atOnce) {
  const waiting = [];
  let running = 0;
  async function work() {
    if (running === atOnce) return;
    running++;
    while (waiting.length) {
      const [element, load] = waiting.shift();
      if (!element.isConnected) continue;
      try {
        update(element, await load());
      } catch (error) {
        element.title = error.message;
        element.classList.add("missing");
      }
    }
    running--;
  }
  return (selector, key, load) => {
    const element = Object.assign(h(selector, { key }), { fillsItself: true });
    waiting.push([element, load]);
    setTimeout(work);
    return element;
  };
}
