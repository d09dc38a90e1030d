// One job, array or element.

import { jobButtons } from "./actions.js";
import { get, session } from "./api.js";
import { Elements } from "./array.js";
import { h, patch } from "./dom.js";
import { clock, counted, date, elapsed, hasEnded, isWaiting, reference, size, span } from "./format.js";
import { UsageGauges } from "./gauges.js";
import { keepFresh, lastEvent, live, onLive } from "./live.js";
import { Log } from "./log.js";
import { card, commas, empty, hostLink, href, jobLink, pill, table } from "./widgets.js";

export function job(root, { id, signal }) {
  const [above, left, right] = [h("div.stack"), h("div.stack"), h("div.stack")];
  const [log, elements, gauges] = [new Log(id, signal), new Elements(), new UsageGauges(id, signal, render)];
  root.append(above, h("div.pair.uneven", h("div.stack", log.element, left), right));
  let [shown, why] = [null, null];

  async function load() {
    const fresh = await get(`jobs/${id}`, {}, signal);
    const waits = isWaiting(fresh) || fresh.state === "suspended" || fresh.counts?.pending > 0;
    const asked = [waits ? get(`jobs/${id}/why`, {}, signal) : null, fresh.counts && elements.load(id, signal)];
    [shown, [why]] = [fresh, await Promise.all(asked)];
    if (!shown.counts && (shown.stdout || shown.stderr) && shown.attempt > 0) log.show(shown);
    gauges.follow(shown);
    render();
  }

  function render() {
    if (!shown) return;
    const title = h("h1", h("span.muted", `${shown.counts ? "Array" : "Job"} ${reference(shown)} `), shown.name);
    patch(
      above,
      h("div.toolbar", title, pill(shown.state), h("span.buttons", jobButtons(shown, reload))),
      notice(shown, why),
      shown.counts && elements.cards(shown, reload),
    );
    // The details make way for the log, or for an array's attempts.
    const details = card("Details", null, facts(shown));
    const isAside = !log.element.hidden || (shown.counts && shown.attempts.length > 0);
    const script = shown.script && card("Script", null, h("pre.log", { tabindex: 0 }, shown.script));
    patch(left, !isAside && details, attempts(shown), members(shown), script);
    patch(right, !shown.counts && gauges.card(shown), isAside && details);
  }

  /**
   * A value that changes when the job may have. For one of the newest jobs, the live stream has its
   * row at no cost.
   */
  function version() {
    const row = live.jobs?.find((it) => it.id === parseInt(id));
    return row ? JSON.stringify(row) : shown && hasEnded(shown) ? "ended" : lastEvent();
  }
  function failed(error) {
    if (!shown) patch(above, empty(error.message));
  }
  const reload = keepFresh(signal, load, failed, version);
  onLive(signal, render);
}

function notice(job, why) {
  const reason = why?.reason ?? job.reason;
  if (!reason || job.state === "done" || job.state === "cancelled" && reason.code === "cancelled") return null;
  const others = Object.values(why?.facts ?? {}).filter(Array.isArray).flat();
  const lead = job.state === "failed" ? "Why it failed" : hasEnded(job) ? "Why it ended" : "Why it waits";
  return h(
    "p.notice",
    { "data-state": why ? "pending" : job.state },
    h("b", `${lead}: `),
    reason.text,
    job.state !== "running" && why?.expected_start && `. Expected to start ${date(why.expected_start)}`,
    others.length > 0 && [". See ", commas(others.map((id) => jobLink({ id })))],
  );
}

const quoted = (word) => (/^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`);

function facts(job) {
  const asked = [
    counted(job.cpus, "CPU"),
    job.mem && size(job.mem),
    job.gpus && counted(job.gpus, "GPU"),
    job.time_limit && span(job.time_limit),
    ...Object.entries(job.resources ?? {}).map(([name, count]) => `${name}=${count}`),
    ...(job.require ?? []),
  ];
  const wait = job.started_at && span((Date.parse(job.started_at) - Date.parse(job.submitted_at)) / 1000);
  const code = (text) => text && h("code", text);
  const rows = {
    Command: session.owns(job) ? code(job.function ?? job.command?.map(quoted).join(" ")) : h("span.muted", `Only ${job.user} and administrators see its command and output`),
    Owner: [job.user, " in ", h("a", { href: href("jobs", { queue: job.queue }) }, job.queue), job.priority !== 0 && `, priority ${job.priority}`],
    "Part of": job.index !== null ? jobLink({ id: job.id }, `array ${job.id}`) : job.flow && h("a", { href: href(`flows/${job.flow.id}`) }, `workflow ${job.flow.name}`),
    Request: asked.filter(Boolean).join(", "),
    Indexes: job.counts && job.array && job.array + (job.throttle ? `, ${job.throttle} at a time` : ""),
    After: job.dependencies?.length > 0 && commas(job.dependencies.slice(0, 50).map((it) => [jobLink(it), ` (${it.condition})`])),
    Submitted: date(job.submitted_at),
    Started: job.started_at && `${date(job.started_at)}, after ${wait}`,
    Ended: job.ended_at && date(job.ended_at) + (job.exit_code === null ? "" : `, with exit code ${job.exit_code}`),
    Hosts: job.hosts.length > 0 && commas(job.hosts.map(hostLink)),
    Folder: code(job.cwd),
    Output: code(job.stdout),
    Image: code(job.image),
    Checkpoints: job.checkpoints > 0 && `${job.checkpoints}, the last at ${date(job.checkpointed_at)}`,
    Account: job.account,
    Comment: job.comment,
  };
  const present = Object.entries(rows).filter(([, value]) => value);
  return h("dl", present.map(([label, value]) => h("div", { key: label }, h("dt", label), h("dd", value))));
}

function attempts(job) {
  const cells = (it) => [
    job.counts ? jobLink({ id: job.id, index: it.index }) : it.attempt,
    hostLink(it.host),
    h("span", { title: date(it.started_at) }, clock(it.started_at)),
    span(it.run_time ?? elapsed(it)),
    it.cpu_time !== null && span(it.cpu_time),
    it.peak_mem !== null && size(it.peak_mem),
    it.reason?.text ?? pill(job.state === "suspended" ? "suspended" : "running"),
  ];
  const headings = [job.counts ? "Element" : "Attempt", "Host", "Started", "#Time", "#CPU time", "#Peak memory", "Result"];
  const title = job.counts ? "Attempts that failed or run" : "Attempts";
  return job.attempts.length > 0 && card(title, null, table(headings, job.attempts, cells, (it) => `${it.index} ${it.attempt}`));
}

function members(job) {
  const all = job.counts ? [] : (job.attempts.at(-1)?.members ?? []);
  const cells = (it) => [it.member, hostLink(it.host), it.generation, it.rank, it.slots, clock(it.started_at), it.reason?.text ?? pill("running")];
  const headings = ["Member", "Host", "#Generation", "#Rank", "#Slots", "Started", "Result"];
  return all.length > 0 && card("Members", null, table(headings, all, cells, (it) => it.member));
}
