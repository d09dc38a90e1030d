// Who has used what.

import { get } from "./api.js";
import { h, patch } from "./dom.js";
import { capital, number, percent } from "./format.js";
import { card, choice, empty, meter, table } from "./widgets.js";

const DIMENSIONS = ["user", "group", "queue", "account"].map((it) => [it, capital(it)]);
const PERIODS = [["1d", "Day"], ["7d", "Week"], ["30d", "Month"], ["365d", "Year"]];

export function usage(root, { query, signal, remember }) {
  let chosen;

  async function show(wanted) {
    remember((chosen = wanted));
    render(empty("Adding up…"));
    const content = await get("usage", wanted, signal).then((rows) => report(rows, wanted.by), (error) => empty(error.message));
    if (chosen === wanted) render(content);
  }

  function render(content) {
    const by = choice("By", DIMENSIONS, chosen.by, (it) => show({ ...chosen, by: it }));
    const since = choice("Period", PERIODS, chosen.since, (it) => show({ ...chosen, since: it }));
    const note = h("span.muted", "Efficiency is what attempts that have ended used of what they asked for.");
    patch(root, h("div.toolbar", h("h1", "Usage"), by, since), card("Hours held", note, content));
  }
  show({ by: query.get("by") ?? "user", since: query.get("since") ?? "30d" });
}

function report(rows, by) {
  const efficiency = (share) => share !== null && percent(share);
  const cells = (row) => [
    row[by] ?? h("span.muted", "none"),
    meter(row.cpu_hours / rows[0].cpu_hours),
    number(row.cpu_hours),
    number(row.gpu_hours),
    number(row.attempts),
    efficiency(row.cpu_efficiency),
    efficiency(row.mem_efficiency),
  ];
  const headings = [capital(by), "", "#CPU hours", "#GPU hours", "#Attempts", "#CPU efficiency", "#Memory efficiency"];
  return rows.length ? table(headings, rows, cells) : empty("Nothing ran in this period.");
}
