// The cluster at a glance.

import { queueButtons } from "./actions.js";
import { h, patch } from "./dom.js";
import { counted, elapsed, localised, moment, number, percent, reference, size, span } from "./format.js";
import { loadPlots } from "./history.js";
import { live, onLive } from "./live.js";
import { stateOf, troubles } from "./slots.js";
import { card, empty, hostLink, hostPath, href, jobLink, meter, more, pill, remark, table } from "./widgets.js";

const [RUNNING_SHOWN, OTHERS_SHOWN] = [8, 5];
const [HOSTS_SHOWN, TROUBLES_SHOWN] = [1000, 5];

export function overview(root, place) {
  const plots = loadPlots(place, render);

  function render() {
    if (!live.tick) return;
    const left = h("div.stack", jobs(), queues(), resources());
    const right = h("div.stack", hosts(), controllers(), activity());
    patch(root, h("h1.unseen", "Overview"), tiles(), plots(), h("div.pair.uneven", left, right));
  }
  onLive(place.signal, render);
}

function tiles() {
  const [{ cluster }, load] = [live, live.samples.at(-1)];
  const tile = (label, link, value, note, share) =>
    h(
      "a.tile",
      { key: label, href: link },
      h("span.inline.muted", label, h("small.end", note)),
      h("b", value),
      share !== undefined && meter(share),
    );
  const resource = (label, field, show, link = href("hosts")) => {
    const [used, whole] = [load[`${field}_used`], load[field]];
    return (whole > 0 || field === "cpus") && tile(label, link, show(used), `of ${show(whole)}`, used / whole);
  };
  const { running, suspended, pending, held } = cluster.counts;
  const open = live.hosts.filter((host) => stateOf(host) === "ok").length;
  return h(
    "div.tiles",
    tile("Running", href("jobs", { state: "running" }), number(running), suspended > 0 && `+ ${number(suspended)} suspended`),
    tile("Pending", href("jobs", { state: "pending" }), number(pending), held > 0 && `+ ${number(held)} held`),
    resource("CPUs", "cpus", number),
    resource("Memory", "mem", size),
    resource("GPUs", "gpus", number, href("hosts", { show: "gpus" })),
    tile("Hosts ok", href("hosts"), number(open), `of ${number(cluster.hosts)}`),
  );
}

function jobs() {
  const running = live.running.slice(0, RUNNING_SHOWN);
  const others = live.jobs.filter((job) => job.state !== "running" && !running.some((it) => it.id === job.id)).slice(0, OTHERS_SHOWN);
  const cells = (job) => [
    jobLink(job, h("span.muted", `${job.id} `), job.name),
    job.user,
    pill(job.state),
    elapsed(job) !== null && span(elapsed(job)),
    remark(job),
  ];
  const rows = [...running, ...others];
  const content = rows.length
    ? table(["Job", "~User", "State", "#Time", "~Detail"], rows, cells, reference)
    : empty("No job yet. ", h("a", { href: href("submit") }, "Submit one"), ", or try ", h("code", "xcectl submit -- sleep 60"));
  const unlisted = new Set(live.slots.map((slot) => slot.id)).size - running.length;
  const aside = [rows.length > 0 && h("span.muted", "Running, and the newest"), h("a", { href: href("jobs") }, "All jobs")];
  return card("Jobs", aside, content, more(unlisted, "running jobs", href("jobs", { state: "running" })));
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
  const headings = ["Queue", "State", "~Policy", "~#Running", "~#Pending", "#"];
  return card("Queues", null, table(headings, live.queues, cells, (it) => it.name));
}

function resources() {
  const cells = (it) => [it.name, it.host_group ?? "all hosts", meter(it.used / it.count), `${it.used} of ${it.count}`];
  return live.resources.length > 0 && card("Shared resources", null, table(["Name", "For", "Use", "#"], live.resources, cells));
}

function hosts() {
  const square = (host) => {
    const share = host.cpus_used / Math.max(1, host.cpus);
    const title = `${host.name}: ${stateOf(host)}, ${percent(share)} of ${counted(host.cpus, "CPU")}`;
    return h("a", { key: host.name, href: hostPath(host.name), title, tabindex: -1, "data-state": stateOf(host), style: `--share: ${percent(share)}` });
  };
  // A worker that has left in good order, with no reason given, is no trouble.
  const troubled = live.hosts.filter((host) => troubles(host).length > 0 && (host.state !== "gone" || host.reason));
  const line = (host) => {
    const text = host.state === "ok" || !host.reason ? troubles(host)[0] : localised(host.reason);
    return h("p.line", { key: host.name }, pill(stateOf(host)), hostLink(host.name), h("span.muted", { title: troubles(host).join("\n") }, text));
  };
  return card(
    "Hosts",
    h("a", { href: href("hosts") }, "Map of slots"),
    live.hosts.length ? h("div.heat", live.hosts.slice(0, HOSTS_SHOWN).map(square)) : empty("No worker has joined."),
    more(live.hosts.length - HOSTS_SHOWN, "hosts", href("hosts")),
    troubled.slice(0, TROUBLES_SHOWN).map(line),
    more(troubled.length - TROUBLES_SHOWN, "hosts that are out or reserved", href("hosts", { show: "troubled" })),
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
    case "host": return [hostLink(event.host), ` is ${event.state}`, event.reason && `: ${event.reason}`];
    case "queue": return `queue ${event.queue} is ${event.open ? "open" : "closed"} and ${event.active ? "active" : "inactive"}`;
    case "administered": return `${event.user} ${event.action}`;
    case "leader": return `${event.leader} leads`;
    default: return [event.id && jobLink(event), ` ${event.kind}`];
  }
}

function activity() {
  const line = (event) =>
    h("p.line", { key: event.sequence }, h("time.muted", moment(event.at)), h("span", describeEvent(event)));
  return card("Activity", h("span.muted", `The latest ${counted(live.events.length, "event")}`), live.events.toReversed().map(line));
}
