// The small parts that the views share.

import { queryOf, request } from "./api.js";
import { h } from "./dom.js";
import { STATES, countsText, ended, localised, number, reference, total } from "./format.js";

export const href = (path, query = {}) => `#/${path}?${queryOf(query)}`.replace(/\?$/, "");
export const jobLink = (job, ...content) =>
  h("a", { href: href(`jobs/${reference(job)}`) }, content.length ? content : reference(job));
export const hostPath = (name) => href(`hosts/${encodeURIComponent(name)}`);
export const hostLink = (name) => h("a", { href: hostPath(name) }, name);
export const commas = (items) => items.map((item, place) => [place > 0 && ", ", item]);

export const pill = (state) => h("span.pill", { "data-state": state }, state);

export function card(title, aside, ...content) {
  return h("section.card", { key: title, "aria-label": title }, h("header", h("h2", title), aside), content);
}

export const empty = (...text) => h("p.empty", text);

export const notice = (state, ...content) => h("div.notice", { "data-state": state }, content);

/** Says that a list goes on, and leads to the rest if `link` is given. */
export function more(count, what, link) {
  const text = `and ${number(count)} more ${what}`;
  return count > 0 && (link ? h("a.more", { href: link }, text) : h("span.more.muted", text));
}

/** Labelled values. One that is empty is left out. */
export function facts(rows) {
  const present = Object.entries(rows).filter(([, value]) => value);
  return h("dl", present.map(([label, value]) => h("div", { key: label }, h("dt", label), h("dd", value))));
}

/** A table. In front of a heading, `#` marks a column of numbers, and `~` one that a phone leaves out. */
export function table(headings, rows, cells, key = () => null) {
  const classes = headings.map((heading) => (/^~?#/.test(heading) ? ".number" : "") + (heading.startsWith("~") ? ".wide" : ""));
  const cell = (tag, place, content) => h(tag + classes[place], content);
  const head = h("tr", headings.map((heading, place) => cell("th", place, heading.replace(/^~?#?/, ""))));
  const body = rows.map((row) => h("tr", { key: key(row) }, cells(row).map((it, place) => cell("td", place, it))));
  return h("div.scrolls", h("table", h("thead", head), h("tbody", body)));
}

/** Elements by state, as one bar. */
export function progress(counts) {
  const parts = STATES.filter((state) => counts[state]);
  const bar = parts.map((state) => h("i", { key: state, "data-state": state, style: `flex-grow: ${counts[state]}` }));
  return h("span.progress", { role: "img", "aria-label": countsText(counts), title: countsText(counts) }, bar);
}

export function meter(share, state = "running") {
  return h("span.meter", h("i", { "data-state": state, style: `width: ${Math.min(1, share || 0) * 100}%` }));
}

/** Buttons of which one is chosen. `options` are `[value, label]`. */
export function choice(label, options, chosen, choose) {
  const button = ([value, text]) =>
    h("button", { key: value, type: "button", "aria-pressed": String(value === chosen), onclick: () => choose(value) }, text);
  return h("div.choice", { role: "group", "aria-label": label }, options.map(button));
}

/** A job's row in brief: how far an array is, or why a job waits or did not succeed. */
export function remark(job) {
  if (job.counts) {
    return h("span.inline", progress(job.counts), `${number(ended(job.counts))} / ${number(total(job.counts))}`);
  }
  const isNews = job.reason && job.state !== "done" && job.reason.code !== job.state;
  const text = isNews ? localised(job.reason.text) : job.hosts.join(", ");
  return h("span.muted", { title: text }, text);
}

/** Saves an answer of the API server as a file. */
export async function download(name, path, query) {
  const address = URL.createObjectURL(await (await request(path, { query })).blob());
  h("a", { href: address, download: name }).click();
  URL.revokeObjectURL(address);
}

/**
 * One page of `items`, and its pager if there are more. Pages count from 0. A page beyond the end
 * gives the last, as the list may have shrunk.
 */
export function paged(items, wanted, size, turn) {
  const page = Math.max(0, Math.min(Math.floor(wanted) || 0, Math.ceil(items.length / size) - 1));
  const [first, last] = [page * size, Math.min(items.length, (page + 1) * size)];
  const [back, on] = [page > 0 && (() => turn(page - 1)), last < items.length && (() => turn(page + 1))];
  return [items.slice(first, last), items.length > size && pager(back, on, `${number(first + 1)} to ${number(last)} of ${number(items.length)}`)];
}

/** The view's settings that live in its address. `change` stores some, and calls `changed`. */
export function settings({ query, remember }, names, changed) {
  const values = Object.fromEntries(names.map((name) => [name, query.get(name) ?? ""]));
  function change(changes) {
    remember(Object.assign(values, changes));
    changed();
  }
  return [values, change];
}

export function pager(back, on, text) {
  return h(
    "div.inline",
    h("span.muted", text),
    h("button", { key: "back", disabled: !back, onclick: back }, "Previous"),
    h("button", { key: "on", disabled: !on, onclick: on }, "Next"),
  );
}
