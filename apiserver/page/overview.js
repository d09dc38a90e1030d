// The cluster at a glance.

import { queueButtons } from "./actions.js";
import { h, patch } from "./dom.js";
import { clock, counted, elapsed, number, percent, reference, size, span, sum } from "./format.js";
import { inService } from "./hosts.js";
import { live, onLive } from "./live.js";
import { plot } from "./plot.js";
import { card, choice, empty, hostLink, href, jobLink, meter, pill, remark, table } from "./widgets.js";

const MINUTE = 60000;
const RANGES = [[MINUTE, "1m"], [10 * MINUTE, "10m"], [60 * MINUTE, "1h"]];
const LOAD = [
  { field: "cpus_used", label: "CPUs in use", state: "running" },
  { field: "cpus", label: "in all", state: "cancelled", isLimit: true },
];
const QUEUE = [
  { field: "pending", label: "pending", state: "pending" },
  { field: "running", label: "running", state: "running" },
];
const JOBS_SHOWN = 9;
const HOSTS_SHOWN = 1000;

let chosenRange = null;

export function overview(root, { signal }) {
  const pointer = {
    at: null,
    move(at) {
      pointer.at = at;
      render();
    },
  };

  function plots() {
    const end = live.samples.at(-1).at;
    const known = end - live.samples[0].at;
    const range = chosenRange ?? (known > 2 * MINUTE ? 10 * MINUTE : MINUTE);
    const ranges = choice("Period", RANGES, range, (it) => {
      chosenRange = it;
      render();
    });
    const draw = (series) => plot(live.samples, series, [end - range, end], pointer);
    return h("div.pair", card("Load", null, draw(LOAD)), card("Queue length", ranges, draw(QUEUE)));
  }

  function render() {
    const left = h("div.stack", jobs(), queues(), resources());
    const right = h("div.stack", hosts(), controllers(), activity());
    patch(root, h("h1.unseen", "Overview"), tiles(), plots(), h("div.pair.uneven", left, right));
  }
  onLive(signal, render);
}

function tiles() {
  const { cluster, hosts: all } = live;
  const up = all.filter((host) => !["unavail", "gone"].includes(host.state)).map(inService);
  const tile = (label, link, value, note, share) =>
    h(
      "a.tile",
      { key: label, href: link },
      h("span.inline.muted", label, h("small.end", note)),
      h("b", value),
      share !== undefined && meter(share),
    );
  const resource = (label, field, show) => {
    const [used, whole] = [sum(up, (it) => it[`${field}_used`]), sum(up, (it) => it[field])];
    return (whole > 0 || field === "cpus") && tile(label, href("hosts"), show(used), `${show(whole)} in all`, used / whole);
  };
  const { running, suspended, pending, held } = cluster.counts;
  return h(
    "div.tiles",
    tile("Running", href("jobs", { state: "running" }), number(running), suspended > 0 && `+ ${number(suspended)} suspended`),
    tile("Pending", href("jobs", { state: "pending" }), number(pending), held > 0 && `+ ${number(held)} held`),
    resource("CPUs", "cpus", number),
    resource("Memory", "mem", size),
    resource("GPUs", "gpus", number),
    tile("Hosts ok", href("hosts"), number(cluster.hosts_ok), `${number(cluster.hosts)} in all`),
  );
}

function jobs() {
  // What runs comes first, and then the newest.
  const rows = live.jobs.toSorted((a, b) => (b.state === "running") - (a.state === "running")).slice(0, JOBS_SHOWN);
  const cells = (job) => [
    jobLink(job, h("span.muted", `${job.id} `), job.name),
    job.user,
    pill(job.state),
    elapsed(job) !== null && span(elapsed(job)),
    remark(job),
  ];
  const content = rows.length
    ? table(["Job", "User", "State", "#Time", "Detail"], rows, cells, reference)
    : empty("No job yet. Try ", h("code", "xcectl submit -- sleep 60"));
  return card("Jobs", h("a", { href: href("jobs") }, "All jobs"), content);
}

function queues() {
  const cells = (queue) => [
    h("a", { href: href("jobs", { queue: queue.name }) }, queue.name),
    [!queue.open && pill("closed"), !queue.active && pill("inactive"), queue.open && queue.active && pill("ok")],
    queue.policy,
    number(queue.counts.running),
    number(queue.counts.pending),
    h("span.buttons", queueButtons(queue)),
  ];
  const headings = ["Queue", "State", "Policy", "#Running", "#Pending", "#"];
  return card("Queues", null, table(headings, live.queues, cells, (it) => it.name));
}

function resources() {
  const cells = (it) => [it.name, it.host_group ?? "all hosts", meter(it.used / it.count), `${it.used} of ${it.count}`];
  return live.resources.length > 0 && card("Shared resources", null, table(["Name", "For", "Use", "#"], live.resources, cells));
}

function hosts() {
  const square = (host) => {
    const share = host.cpus_used / Math.max(1, host.cpus);
    const title = `${host.name}: ${host.state}, ${percent(share)} of ${counted(host.cpus, "CPU")}`;
    const link = { key: host.name, href: href("hosts", { search: host.name }), title, tabindex: -1 };
    return h("a", { ...link, "data-state": host.state, style: `--share: ${percent(share)}` });
  };
  const unhealthy = live.hosts.filter((host) => !["ok", "gone"].includes(host.state)).slice(0, 5);
  return card(
    "Hosts",
    h("a", { href: href("hosts") }, "Map of slots"),
    live.hosts.length ? h("div.heat", live.hosts.slice(0, HOSTS_SHOWN).map(square)) : empty("No worker has joined."),
    unhealthy.map((host) => h("p.line", { key: host.name }, pill(host.state), hostLink(host.name), h("span.muted", host.reason))),
  );
}

function controllers() {
  const { candidates } = live.cluster;
  const cells = (it) => [it.name, pill(it.role), number(it.lag)];
  return candidates.length > 1 && card("Controllers", null, table(["Name", "Role", "#Entries behind"], candidates, cells));
}

function describeEvent(event) {
  switch (event.kind) {
    case "submitted": return [jobLink(event), ` submitted by ${event.user}`];
    case "started": return [jobLink(event), ` started on ${event.host}`];
    case "ended": return [jobLink(event), event.state === "failed" ? ` failed: ${event.reason.text}` : ` ${event.state}`];
    case "host": return [hostLink(event.host), ` is ${event.state}`];
    case "queue": return `queue ${event.queue} is ${event.open ? "open" : "closed"} and ${event.active ? "active" : "inactive"}`;
    case "administered": return `${event.user} ${event.action}`;
    case "leader": return `${event.leader} leads`;
    default: return [event.id && jobLink(event), ` ${event.kind}`];
  }
}

function activity() {
  const line = (event) =>
    h("p.line", { key: event.sequence }, h("time.muted", clock(event.at)), h("span", describeEvent(event)));
  return card("Activity", null, live.events.toReversed().map(line));
}
