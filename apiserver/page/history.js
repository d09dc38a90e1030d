// The plots of load and queue length, over the last minute or up to a year.

import { get } from "./api.js";
import { h } from "./dom.js";
import { number, size } from "./format.js";
import { keepFresh, live } from "./live.js";
import { plot } from "./plot.js";
import { card, choice, settings } from "./widgets.js";

const MINUTE = 60000;
const [HOUR, DAY] = [60 * MINUTE, 1440 * MINUTE];
const PERIODS = new Map([["1m", MINUTE], ["10m", 10 * MINUTE], ["1h", HOUR], ["1d", DAY], ["7d", 7 * DAY], ["30d", 30 * DAY], ["1y", 365 * DAY]]);
const RESOURCES = new Map([["cpus", "CPUs"], ["mem", "Memory"], ["gpus", "GPUs"]]);
const QUEUE = [
  { field: "pending", label: "pending", state: "pending" },
  { field: "running", label: "running", state: "running" },
];

/** Returns a function that draws the two plots. `changed` is called when they need drawing again. */
export function loadPlots(place, changed) {
  const [chosen, change] = settings(place, ["period", "resource"], changed);
  let past = { step: 0, means: [] };
  const pointer = {
    at: null,
    move(at) {
      pointer.at = at;
      changed();
    },
  };

  async function load(signal) {
    const length = Math.max(HOUR, PERIODS.get(chosen.period) ?? 0);
    const { step, means } = await get("load", { since: `${length / MINUTE}m` }, signal);
    past = { step: step * 1000, means: means.map((mean) => ({ ...mean, at: Date.parse(mean.at) })) };
    changed();
  }
  const reload = keepFresh(place.signal, load, { version: () => live.connectedAt, every: MINUTE });

  function choosePeriod(period) {
    change({ period });
    reload();
  }

  return () => {
    const present = live.samples.at(-1);
    // A new cluster gets a period that its short past can fill.
    const known = present.at - (past.means[0] ?? live.samples[0]).at;
    const period = PERIODS.has(chosen.period) ? chosen.period : known < 2 * MINUTE ? "1m" : known < 20 * MINUTE ? "10m" : "1h";
    // The short periods have a sample for each second since the page connected.
    const recent = PERIODS.get(period) <= HOUR ? live.samples : [present];
    const samples = [...past.means.filter((mean) => mean.at < recent[0].at), ...recent];
    const frame = { start: present.at - PERIODS.get(period), end: present.at, step: past.step, pointer };

    const resource = RESOURCES.has(chosen.resource) ? chosen.resource : "cpus";
    const offered = [...RESOURCES].filter(([name]) => name !== "gpus" || samples.some((it) => it.gpus > 0));
    const series = [
      { field: `${resource}_used`, label: resource === "mem" ? "in use" : `${RESOURCES.get(resource)} in use`, state: "running" },
      { field: resource, label: "in all", state: "cancelled", isLimit: true },
    ];
    return h(
      "div.pair",
      card("Load", choice("Resource", offered, resource, (it) => change({ resource: it })), plot(samples, series, frame, resource === "mem" ? size : number)),
      card("Queue length", choice("Period", [...PERIODS.keys()].map((it) => [it, it]), period, choosePeriod), plot(samples, QUEUE, frame, number)),
    );
  };
}
