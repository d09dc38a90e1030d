// Who has used what.

import { get } from "./api.js";
import { toast } from "./dialogs.js";
import { h, patch } from "./dom.js";
import { capital, number, percent } from "./format.js";
import { keepFresh } from "./live.js";
import { card, choice, download, empty, jobLink, meter, paged, settings, table } from "./widgets.js";

const DIMENSIONS = ["user", "group", "queue", "account", "day", "job"].map((it) => [it, capital(it)]);
const PERIODS = [["1d", "24 hours"], ["7d", "7 days"], ["30d", "30 days"], ["365d", "365 days"]];
const ROWS_PER_PAGE = 100;
const DAY = 86400000;

const isDate = (text) => /^\d{4}-\d\d-\d\d$/.test(text) && !Number.isNaN(Date.parse(text));

export function usage(root, place) {
  const [chosen, change] = settings(place, ["by", "since", "to", "page"], render);
  let [rows, refusal] = [null, null];

  /** The last date belongs to the period, whereas the API's `until` does not. */
  function query() {
    const until = isDate(chosen.to) && new Date(Date.parse(chosen.to) + DAY).toISOString().slice(0, 10);
    return { by: chosen.by || "user", since: chosen.since || "30d", until };
  }

  function ask(changes) {
    [rows, refusal] = [null, null];
    change({ ...changes, page: "" });
    reload();
  }

  function dateInput(label, name) {
    const attributes = { type: "date", name, max: "9998-12-31", "aria-invalid": name === "since" && refusal?.field === "since" && "true" };
    const value = isDate(chosen[name]) && chosen[name];
    return h("label.inline.muted", { key: name }, label, h("input", { ...attributes, value, onchange: ({ target }) => ask({ [name]: target.value }) }));
  }

  function choosePeriod(since) {
    for (const input of root.querySelectorAll("[type=date]")) input.value = "";
    ask({ since, to: "" });
  }

  function render() {
    const { by, since } = query();
    const save = () => download(`xce-usage-by-${by}.csv`, "usage/csv", query()).catch((error) => toast(capital(error.message), "failed"));
    const [shown, pages] = paged(rows ?? [], chosen.page, ROWS_PER_PAGE, (page) => change({ page }));
    const why = refusal?.field === "since" ? `The start ${refusal.message.replace("since: ", "")}.` : refusal && capital(refusal.message);
    patch(
      root,
      h(
        "div.toolbar",
        h("h1", "Usage"),
        choice("By", DIMENSIONS, by, (it) => ask({ by: it })),
        choice("Period", PERIODS, chosen.to ? null : since, choosePeriod),
        dateInput("From", "since"),
        dateInput("to", "to"),
        h("button.end", { onclick: save, disabled: !rows }, "Export CSV"),
      ),
      card(
        "Hours held",
        pages,
        rows?.length ? report(shown, rows, by) : empty(why ?? (rows ? "Nothing ran in this period." : "Adding up…")),
        h("small.muted", "Efficiency is what attempts that have ended used of what they asked for.", by === "day" && " Days are in UTC."),
      ),
    );
  }

  async function load(signal) {
    [rows, refusal] = [await get("usage", query(), signal), null];
    render();
  }
  function onRefusal(error) {
    [rows, refusal] = [null, error];
    render();
  }
  render();
  const reload = keepFresh(place.signal, load, { onRefusal, version: () => null, every: 60000 });
}

function report(shown, all, by) {
  const most = all.reduce((largest, row) => Math.max(largest, row.cpu_hours), 0);
  const efficiency = (share) => share !== null && percent(share);
  const name = (row) => (by === "job" ? [jobLink({ id: row.job }), h("span.muted", ` ${row.user}`)] : (row[by] ?? h("span.muted", "none")));
  const cells = (row) => [
    name(row),
    meter(row.cpu_hours / most),
    number(row.cpu_hours),
    number(row.gpu_hours),
    number(row.attempts),
    efficiency(row.cpu_efficiency),
    efficiency(row.mem_efficiency),
    efficiency(row.gpu_efficiency),
  ];
  const headings = [capital(by), "~", "#CPU hours", "#GPU hours", "#Attempts", "#CPU efficiency", "#Memory efficiency", "#GPU efficiency"];
  return table(headings, shown, cells);
}
