// The list of jobs. The controller searches, pages arrive as they are needed, and only the rows in
// sight are elements.

import { selectionButtons } from "./actions.js";
import { jobPage, session } from "./api.js";
import { h, patch } from "./dom.js";
import { ago, capital, counted, date, elapsed, number, span } from "./format.js";
import { keepFresh, lastEvent, live, onLive } from "./live.js";
import { choice, empty, href, jobLink, pill, remark } from "./widgets.js";

const ROW_HEIGHT = 36;
const OVERSCAN = 10;
const PAGE_ROWS = 200;
/** The rows of a refreshed first page, which are as many as the live stream has of the newest jobs. */
const HEAD_ROWS = 100;
const TYPING_PAUSE = 150;
const HEADINGS = ["", "ID", "Name", "User", "Queue", "State", "CPUs", "Time", "Submitted", "Detail"];
const STATES = [
  ["", "All"], ["running", "Running"], ["pending", "Pending"], ["held,suspended", "Paused"],
  ["failed", "Failed"], ["cancelled", "Cancelled"], ["done", "Done"],
];

/** What the search box means: `user:NAME`, `queue:NAME`, an id to start from, and part of a name. */
function queryFor({ search, state, user, queue, oldest }) {
  const all = !state || /failed|cancelled|done/.test(state);
  const query = { all, state, user, queue, newest_first: !oldest };
  const words = search.trim().split(/\s+/).filter((word) => {
    const [, field, value] = word.match(/^(user|queue):(.*)/) ?? [];
    if (field) query[field] = value;
    return !field;
  });
  const [, id] = words.join(" ").match(/^#?(\d{1,15})(_\d*)?$/) ?? [];
  if (id) query.after = Math.max(0, Number(id) + (oldest ? -1 : 1));
  else query.search = words.join(" ").replace(/^"(.*)"$/, "$1");
  return query;
}

/** The rows that have been loaded for one query. */
class Listing {
  rows = [];
  isComplete = false;
  isLoading = false;
  failure = null;
  stop = new AbortController();

  constructor(query) {
    this.query = query;
    this.next = query.after;
    this.isPlain = query.newest_first && !["state", "user", "queue", "search", "after"].some((it) => query[it]);
  }

  fetch(more, signal = this.stop.signal) {
    return jobPage({ ...this.query, ...more }, signal);
  }

  async extend() {
    const after = this.next;
    const { rows, next } = await this.fetch({ after, limit: PAGE_ROWS });
    if (after !== this.next) return;
    this.rows.push(...rows);
    [this.next, this.isComplete] = [next, !next];
  }

  /** Puts a fresh first page in place of the old one. The rest stays if it follows without a gap. */
  renewHead({ rows, next }) {
    const isBeyond = (id) => (this.query.newest_first ? id < Number(next) : id > Number(next));
    const reached = this.rows.length > 0 && !isBeyond(this.rows[0].id);
    const isKnown = this.isComplete || isBeyond(Number(this.next));
    if (next && (reached || this.rows.length === 0) && isKnown) {
      this.rows = rows.concat(this.rows.filter((job) => isBeyond(job.id)));
    } else {
      [this.rows, this.next, this.isComplete] = [[...rows], next, !next];
    }
  }

  async renew([first, last], signal) {
    const id = this.rows.slice(first, last).map((job) => job.id).join(",");
    const { rows } = await jobPage({ id, limit: 1000 }, signal);
    const fresh = new Map(rows.map((job) => [job.id, job]));
    this.rows = this.rows.map((job) => fresh.get(job.id) ?? job);
  }
}

export function jobs(root, { query, signal, remember, kept }) {
  const filters = Object.fromEntries(["search", "state", "user", "queue", "oldest"].map((it) => [it, query.get(it) ?? ""]));
  const [toolbar, rowGroup, footer] = [h("div.toolbar"), h("div.rows", { role: "rowgroup" }), h("div.toolbar.footer")];
  const headings = h("div.row.headings", { role: "row" }, HEADINGS.map((it) => h("span", { role: "columnheader" }, it)));
  const scroller = h("div.card.listing", { role: "table", "aria-label": "Jobs", tabindex: -1, onkeydown: onKey }, headings, rowGroup);
  root.append(toolbar, scroller, footer);
  root.classList.add("fills");
  // Coming back to this entry of the history brings back its rows, its ticks and its place.
  let [listing, typing] = [kept.listing ?? new Listing(queryFor(filters)), null];
  const selected = (kept.selected ??= new Map());
  Object.assign(listing, { stop: new AbortController(), isLoading: false, failure: null });
  signal.addEventListener("abort", () => listing.stop.abort());

  function change(changes) {
    if (signal.aborted) return;
    remember(Object.assign(filters, changes));
    listing.stop.abort();
    listing = new Listing(queryFor(filters));
    scroller.scrollTop = 0;
    render();
    reload();
  }

  function inSight() {
    const first = Math.floor(scroller.scrollTop / ROW_HEIGHT);
    return [Math.max(0, first - OVERSCAN), first + Math.ceil(scroller.clientHeight / ROW_HEIGHT) + OVERSCAN];
  }

  async function loadMore() {
    const own = listing;
    own.isLoading = true;
    const failure = await own.extend().catch((error) => error);
    if (own !== listing || signal.aborted) return;
    Object.assign(own, { isLoading: false, failure });
    render();
  }

  function render() {
    Object.assign(kept, { listing, scrollTop: scroller.scrollTop });
    const [first, last] = inSight();
    const { rows, isComplete, isLoading, failure } = listing;
    if (last + PAGE_ROWS / 4 > rows.length && !isComplete && !isLoading && !failure) loadMore();
    rowGroup.style.height = rows.length ? `${rows.length * ROW_HEIGHT}px` : "";
    const shown = rows.slice(first, last).map((job, place) => row(job, first + place, tick(job)));
    patch(rowGroup, shown, isComplete && !rows.length && empty("No job matches."));
    const reach = listing.isLoading && listing.next ? `, looking past job ${listing.next}` : ", and more as you scroll";
    const status = failure ? capital(failure.message) : counted(rows.length, "job") + (isComplete ? "" : reach);
    patch(footer, h("span.muted", { role: "status" }, status), selected.size > 0 && selection());
    patch(toolbar, controls());
  }

  function toggleSelected(job) {
    if (!selected.delete(job.id) && session.owns(job)) selected.set(job.id, job);
    render();
  }

  function tick(job) {
    const state = { role: "checkbox", "aria-checked": String(selected.has(job.id)), "aria-label": `Select job ${job.id}` };
    return session.owns(job) && h("button.tick", { ...state, tabindex: -1, onclick: () => toggleSelected(job) });
  }

  function selection() {
    const clear = () => {
      selected.clear();
      render();
    };
    const buttons = selectionButtons([...selected.values()], (job) => selected.delete(job.id), () => reload());
    const listed = new Set(listing.rows.map((job) => job.id));
    const hidden = [...selected.keys()].filter((id) => !listed.has(id)).length;
    const count = `${selected.size} selected${hidden > 0 ? `, ${hidden} not in this list` : ""}`;
    return h("span.buttons", h("b", count), buttons, h("button", { onclick: clear }, "Clear"));
  }

  function controls() {
    const oninput = ({ target }) => {
      clearTimeout(typing);
      typing = setTimeout(change, TYPING_PAUSE, { search: target.value });
    };
    const onkeydown = (event) => {
      if (!["ArrowDown", "Enter"].includes(event.key)) return;
      event.preventDefault();
      rowGroup.querySelector("a")?.focus();
    };
    const toggle = (label, field, value) =>
      h("button", { key: label, "aria-pressed": String(filters[field] === value), onclick: () => change({ [field]: filters[field] === value ? "" : value }) }, label);
    const placeholder = "Name, id, user:NAME or queue:NAME";
    return [
      h("h1", "Jobs"),
      h("input", { type: "search", value: filters.search, placeholder, "aria-label": "Search jobs", oninput, onkeydown }),
      choice("State", STATES, filters.state, (state) => change({ state })),
      toggle("Mine", "user", session.claims.user),
      toggle("Oldest first", "oldest", "true"),
      filters.queue && toggle(`Queue ${filters.queue} ×`, "queue", filters.queue),
    ];
  }

  function onKey(event) {
    const from = Number(event.target.closest(".row")?.dataset.place ?? -1);
    if (["x", " "].includes(event.key) && event.target.matches(".row a")) {
      event.preventDefault();
      return toggleSelected(listing.rows[from]);
    }
    const page = Math.floor(scroller.clientHeight / ROW_HEIGHT) - 1;
    const step = { ArrowDown: 1, j: 1, ArrowUp: -1, k: -1, PageDown: page, PageUp: -page, Home: -Infinity, End: Infinity }[event.key];
    if (!step || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    const place = Math.max(0, Math.min(listing.rows.length - 1, from + step));
    // The headings cover one row.
    const least = (place + 2) * ROW_HEIGHT - scroller.clientHeight;
    scroller.scrollTop = Math.min(place * ROW_HEIGHT, Math.max(least, scroller.scrollTop));
    render();
    rowGroup.querySelector(`[data-place="${place}"] a`)?.focus({ preventScroll: true });
  }

  /** The first page is replaced only at the top, so that rows being read further down stay where they are. */
  const isAtTop = () => scroller.scrollTop < ROW_HEIGHT;

  async function refresh(loading) {
    const own = listing;
    own.failure = null;
    if (!isAtTop()) await own.renew(inSight(), loading);
    else if (!own.isPlain && !own.isLoading) own.renewHead(await own.fetch({ limit: HEAD_ROWS }, loading));
    if (!signal.aborted) render();
  }

  scroller.addEventListener("scroll", render, { passive: true });
  window.addEventListener("resize", render, { signal });
  rowGroup.style.height = `${listing.rows.length * ROW_HEIGHT}px`;
  scroller.scrollTop = kept.scrollTop ?? 0;
  render();
  // Rows that come into sight may have been loaded long ago.
  const reload = keepFresh(signal, refresh, { version: () => `${lastEvent()} ${inSight()}` });
  scroller.addEventListener("scrollend", reload);
  onLive(signal, () => {
    if (listing.isPlain && isAtTop() && !listing.isLoading) {
      listing.renewHead({ rows: live.jobs, next: live.jobs.length === HEAD_ROWS ? String(live.jobs.at(-1).id) : undefined });
    }
    render();
  });
}

function row(job, place, tick) {
  const cells = [
    tick,
    h("span.muted", job.id),
    [jobLink(job, job.name || "(no name)"), job.flow && h("a.tag", { href: href(`flows/${job.flow.id}`), tabindex: -1 }, job.flow.name)],
    job.user,
    job.queue,
    pill(job.state),
    number(job.cpus),
    elapsed(job) !== null && span(elapsed(job)),
    h("span.muted", { title: date(job.submitted_at) }, ago(job.submitted_at)),
    remark(job),
  ];
  const position = { key: job.id, role: "row", "data-place": place, style: `top: ${place * ROW_HEIGHT}px` };
  return h("div.row", position, cells.map((cell) => h("span", { role: "cell" }, cell)));
}
