// What the pages share: making elements, formatting figures, and calling the server.

export const byId = (id) => document.getElementById(id);

const SVG_TAGS = new Set(["svg", "path", "line"]);

// A child that is a string becomes a text node, so nothing is ever read as HTML.
export function element(tag, attributes, ...children) {
  const made = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children.flat().filter((child) => child || child === 0));
  return made;
}

export const quiet = (...text) => element("span", { class: "quiet" }, ...text);

// Changes only the nodes that differ, so a selection or the focus outlasts a refresh.
export function update(parent, ...children) {
  children.forEach((child, index) => {
    const old = parent.childNodes[index];
    if (!old) parent.append(child);
    else if (old.cloneNode().isEqualNode(child.cloneNode())) update(old, ...child.childNodes);
    else old.replaceWith(child);
  });
  while (parent.childNodes.length > children.length) parent.lastChild.remove();
}

// Each column is a heading, a function that gives a row's cell, and perhaps a class.
export function table(rows, columns, textIfEmpty) {
  if (!rows.length) return element("p", { class: "quiet" }, textIfEmpty);
  const heading = ([title, , kind = ""]) => element("th", { scope: "col", class: kind }, title);
  const cells = (row) =>
    columns.map(([title, read, kind = ""]) =>
      element("td", { "data-title": title, class: kind }, read(row)),
    );
  return element(
    "table",
    {},
    element("thead", {}, element("tr", {}, columns.map(heading))),
    element(
      "tbody",
      {},
      rows.map((row) => element("tr", {}, cells(row))),
    ),
  );
}

export function setOptions(select, names) {
  update(select, ...names.map((name) => element("option", { value: name }, name)));
}

const unlessMissing = (format) => (value) => (value == null ? "–" : format(value));
const ROUNDED = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

export const number = unlessMissing((value) => ROUNDED.format(Math.round(value * 100) / 100));
export const percent = unlessMissing((share) =>
  share > 0 && share < 0.005 ? "<1%" : `${Math.round(share * 100)}%`,
);
export const duration = unlessMissing((seconds) => {
  if (seconds < 1) return `${number(seconds * 1000)} ms`;
  if (seconds < 120) return `${Number(seconds.toFixed(seconds < 10 ? 1 : 0))} s`;
  if (seconds < 7200) return `${Math.round(seconds / 60)} min`;
  return seconds < 172800 ? `${Math.round(seconds / 3600)} h` : `${Math.round(seconds / 86400)} d`;
});
export const timeOfDay = (at) => new Date(at * 1000).toLocaleTimeString([], { hourCycle: "h23" });
export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;

// The browser forgets it with the tab.
export const apiKey = {
  get: () => sessionStorage.getItem("rayloom-key") ?? "",
  set: (key) => sessionStorage.setItem("rayloom-key", key.trim()),
};

// The path is relative, so that the pages work under any prefix. A body makes it a POST.
export function request(path, { body, signal, headers = {} } = {}) {
  // No key has other characters, and `fetch` would throw as if the server were gone.
  const key = apiKey.get().replace(/[^\x20-\xff]/g, "?");
  if (key) headers = { ...headers, Authorization: `Bearer ${key}` };
  if (body !== undefined) headers = { ...headers, "Content-Type": "application/json" };
  const method = body === undefined ? "GET" : "POST";
  return fetch(path, { method, headers, body, signal, cache: "no-store" });
}

export async function problemOf(reply) {
  const answer = await reply.json().catch(() => null);
  return answer?.error?.message ?? `The answer had the status ${reply.status}.`;
}

export async function* textOf(reply) {
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let part = await reader.read(); !part.done; part = await reader.read()) yield part.value;
}
