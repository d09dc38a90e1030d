// The small parts that the views share.

import { queryOf } from "./api.js";
import { h } from "./dom.js";
import { STATES, countsText, ended, number, reference, total } from "./format.js";

export const href = (path, query = {}) => `#/${path}?${queryOf(query)}`.replace(/\?$/, "");
export const jobLink = (job, ...content) =>
  h("a", { href: href(`jobs/${reference(job)}`) }, content.length ? content : reference(job));
export const hostLink = (name) => h("a", { href: href("hosts", { search: name }) }, name);
export const commas = (items) => items.map((item, place) => [place > 0 && ", ", item]);

export const pill = (state) => h("span.pill", { "data-state": state }, state);

export function card(title, aside, ...content) {
  return h("section.card", { key: title, "aria-label": title }, h("header", h("h2", title), aside), content);
}

export const empty = (...text) => h("p.empty", text);

/** A table. A heading that starts with `#` marks a column of numbers. */
export function table(headings, rows, cells, key = () => null) {
  const cell = (tag, place, content) => h(headings[place].startsWith("#") ? `${tag}.number` : tag, content);
  const head = h("tr", headings.map((heading, place) => cell("th", place, heading.replace("#", ""))));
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
  const text = isNews ? job.reason.text : job.hosts.join(", ");
  return h("span.muted", { title: text }, text);
}

export function pager(back, on, text) {
  return h(
    "div.inline",
    h("span.muted", text),
    h("button", { key: "back", disabled: !back, onclick: back }, "Previous"),
    h("button", { key: "on", disabled: !on, onclick: on }, "Next"),
  );
}
