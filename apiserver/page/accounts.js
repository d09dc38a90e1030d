// What each account holds, against its guarantees, its limits and its budget.

import { get } from "./api.js";
import { h, patch } from "./dom.js";
import { day, number, percent, size } from "./format.js";
import { keepFresh } from "./live.js";
import { empty, href, meter, paged, settings } from "./widgets.js";

const ACCOUNTS_PER_PAGE = 50;
const LABELS = new Map([["cpus", "CPUs"], ["mem", "Memory"], ["gpus", "GPUs"], ["jobs", "Jobs"]]);

export function accounts(root, place) {
  const [chosen, change] = settings(place, ["search", "page"], render);
  let all = [];

  function render() {
    const depths = new Map();
    for (const account of all) depths.set(account.name, account.parent ? depths.get(account.parent) + 1 : 0);
    const matches = (it) => [it.name, ...it.members].join(" ").toLowerCase().includes(chosen.search.trim().toLowerCase());
    const [shown, pages] = paged(all.filter(matches), chosen.page, ACCOUNTS_PER_PAGE, (page) => change({ page }));
    const oninput = ({ target }) => change({ search: target.value, page: "" });
    const search = h("input", { type: "search", value: chosen.search, placeholder: "Account or member", "aria-label": "Search accounts", oninput });
    const none = all.length ? "No account matches." : "This cluster has no accounts, so jobs are limited only by their queues.";
    patch(
      root,
      h("div.toolbar", h("h1", "Accounts"), all.length > 0 && search, pages, h("a.end", { href: href("usage", { by: "account" }) }, "Past usage")),
      shown.length ? shown.map((account) => accountCard(account, depths.get(account.name))) : empty(none),
    );
  }
  keepFresh(place.signal, async (signal) => {
    all = await get("accounts", {}, signal);
    render();
  });
}

function gauge(label, text, bar, note) {
  return h("div.resource", { key: label }, h("span.inline", h("span.muted", label), h("b.end", text)), bar, h("small.muted", note));
}

/** What is held, on a bar that ends at the limit and has a mark at the guarantee. */
function holding(account, measure) {
  const [held, guaranteed, most, each] = [account.held[measure] ?? 0, account.guaranteed[measure], account.max[measure], account.max_per_user[measure]];
  const show = measure === "mem" ? size : number;
  const scale = most ?? Math.max(held, guaranteed ?? 0);
  const isBounded = (most ?? guaranteed) !== undefined;
  const mark = guaranteed > 0 && h("i.mark", { style: `left: ${percent(Math.min(1, guaranteed / scale))}` });
  const notes = [
    guaranteed !== undefined && `${show(guaranteed)} guaranteed${held > guaranteed ? `, ${show(held - guaranteed)} borrowed` : ""}`,
    most !== undefined && `at most ${show(most)}`,
    each !== undefined && `${show(each)} for each user`,
  ];
  const bar = h("span.marked", meter(isBounded ? held / scale : 0, held >= most ? "pending" : "running"), mark);
  return gauge(LABELS.get(measure) ?? measure.replace(/^gpus:(.*)/, "$1 GPUs"), show(held), bar, notes.filter(Boolean).join(", ") || "no limit");
}

function budget({ budget: whole, budget_left: left }, kind, label) {
  if (!left || left[kind] === null) return null;
  const bar = meter(1 - left[kind] / whole[kind], left[kind] > 0 ? "running" : "failed");
  return gauge(label, number(Math.round(left[kind] * 10) / 10), bar, `left of ${number(whole[kind])}, until ${day(left.until)}`);
}

function accountCard(account, depth) {
  const bounded = [account.guaranteed, account.max, account.max_per_user].flatMap(Object.keys);
  const measures = new Set(["cpus", ...(account.held.gpus ? ["gpus"] : []), ...bounded]);
  const mark = h("i.mark", { style: `left: ${percent(account.share_fraction)}` });
  const standing = h("span.marked", meter(account.usage_fraction, account.standing > 1.001 ? "pending" : "done"), mark);
  return h(
    "section.card.account",
    { key: account.name, "aria-label": account.name, style: `--depth: ${depth}` },
    h("div", h("h2", account.name), account.parent && h("p.muted", `in ${account.parent}`), h("p.members.muted", account.members.map((it) => (it === "*" ? "everyone" : it)).join(", "))),
    h(
      "div.gauges",
      gauge("Recent use", percent(account.usage_fraction), standing, `its fair share is ${percent(account.share_fraction)}`),
      [...measures].map((measure) => holding(account, measure)),
      budget(account, "cpu_hours", "CPU hours"),
      budget(account, "gpu_hours", "GPU hours"),
    ),
  );
}
