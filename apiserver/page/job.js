// One job, array or element.

import { canRunAgain, jobButtons } from "./actions.js";
import { get, session } from "./api.js";
import { Elements } from "./array.js";
import { h, patch } from "./dom.js";
import { capital, commandLine, counted, date, elapsed, hasEnded, isWaiting, localised, moment, number, reference, size, span } from "./format.js";
import { UsageGauges } from "./gauges.js";
import { isUp, keepFresh, lastEvent, live, onLive } from "./live.js";
import { Log } from "./log.js";
import { card, commas, empty, facts, hostLink, href, jobLink, more, notice, pill, table } from "./widgets.js";

const DEPENDENCIES_SHOWN = 50;
/** The controller lists no more hosts than these for an array, and for a parallel job. */
const [ARRAY_HOSTS, GANG_HOSTS] = [16, 256];
const MIB = 1024 ** 2;

export function job(root, place) {
  const { id, signal } = place;
  const [above, left, right] = [h("div.stack"), h("div.stack"), h("div.stack")];
  const [log, gauges] = [new Log(id, signal), new UsageGauges(id, signal, render)];
  const elements = new Elements(place, () => reload());
  root.append(above, h("div.pair.uneven", h("div.stack", log.element, left), right));
  let [shown, why] = [null, null];

  const isOnSilentHost = (it) => it?.state === "running" && live.hosts?.some((host) => !isUp(host) && it.hosts.includes(host.name));

  async function load(loading) {
    const fresh = await get(`jobs/${id}`, {}, loading);
    const waits = isWaiting(fresh) || fresh.state === "suspended" || fresh.counts?.pending > 0 || isOnSilentHost(fresh);
    const asked = [waits ? get(`jobs/${id}/why`, {}, loading) : null, fresh.counts && elements.load(loading)];
    [shown, [why]] = [fresh, await Promise.all(asked)];
    gauges.follow(shown);
    render();
  }

  function render() {
    if (!shown) return;
    if (!shown.counts && (shown.stdout || shown.stderr) && shown.attempt > 0) log.show(shown);
    const title = h("h1", h("span.muted", `${shown.counts ? "Array" : "Job"} ${reference(shown)} `), shown.name);
    patch(
      above,
      h("div.toolbar", title, pill(shown.state), h("span.buttons", jobButtons(shown, reload))),
      explanation(shown, why),
      moreMemory(shown),
      shown.counts && elements.cards(shown),
    );
    // The details make way for the log, or for an array's attempts.
    const details = card("Details", null, describe(shown));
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
    return row ? JSON.stringify([row, isOnSilentHost(shown)]) : lastEvent();
  }
  function onRefusal(error) {
    shown = null;
    patch(root, empty(capital(error.message)));
  }
  const reload = keepFresh(signal, load, { onRefusal, version });
  onLive(signal, render);
}

function explanation(job, why) {
  const reason = why?.reason ?? job.reason;
  if (!reason || job.state === "done" || reason.code === "cancelled" || reason.code === "running") return null;
  const others = Object.values(why?.facts ?? {}).filter(Array.isArray).flat();
  const lead = job.state === "failed" ? "Why it failed" : hasEnded(job) ? "Why it ended" : "Why it waits";
  return notice(
    why ? "pending" : job.state,
    h("b", `${lead}: `),
    localised(reason.text),
    job.state !== "running" && why?.expected_start && `. Expected to start ${date(why.expected_start)}`,
    others.length > 0 && [". See ", commas(others.map((id) => jobLink({ id })))],
  );
}

/** After a job has run out of memory, an offer to run it again with twice as much, or all that it can get. */
function moreMemory(job) {
  const attempt = job.attempts.findLast((it) => it.reason?.code === "out_of_memory");
  const hasRunOut = job.counts ? job.counts.failed > 0 : job.state === "failed" && job.reason.code === "out_of_memory";
  if (!attempt || !hasRunOut || !job.options || !live.tick) return null;
  const valueOf = (name) => job.options.find((flag) => flag.startsWith(`--${name}=`))?.split("=")[1];
  const option = valueOf("mem-per-node") ? "mem_per_node" : "mem";
  const tasks = attempt.members.length > 0 ? attempt.cpus / Number(valueOf("cpus") ?? 1) : 1;
  const had = (attempt.mem ?? attempt.peak_mem) / (option === "mem" ? tasks : Math.max(1, attempt.members.length));
  const queueLimit = option === "mem" && live.queues.find((queue) => queue.name === job.queue)?.max_mem;
  const largestHost = Math.max(0, ...live.hosts.filter(isUp).map((host) => host.mem));
  const mebibytes = Math.floor(Math.min(Math.max(2 * had, job.suggested_mem ?? 0), queueLimit || Infinity, largestHost || Infinity) / MIB);
  const text = mebibytes % 1024 === 0 ? `${mebibytes / 1024}G` : `${mebibytes}M`;
  const ranOut = `${job.counts ? `Element ${attempt.index}` : "It"} ran out of memory with ${size(had)}. `;
  if (mebibytes * MIB <= had) return notice("pending", ranOut, `No host or job in queue ${job.queue} can have more.`);
  if (job.flow) return notice("pending", ranOut, "Give the step ", h("code", `${option} = "${text}"`), ", and run the workflow again.");
  const link = href(`jobs/${reference(job)}/again`, { [option]: text, state: job.counts && "failed" });
  const label = `Run ${job.counts ? "the failed elements " : ""}again with ${size(mebibytes * MIB)}`;
  return canRunAgain(job) && notice("pending", h("div.toolbar", h("span", ranOut), h("a.button.primary", { href: link }, label)));
}

function describe(job) {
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
  const after = job.dependencies ?? [];
  const hasMoreHosts = job.hosts.length >= (job.counts ? ARRAY_HOSTS : GANG_HOSTS);
  return facts({
    Command: job.command ? code(job.function ?? commandLine(job.command)) : !session.owns(job) && h("span.muted", `Only ${job.user} and administrators see its command and output`),
    Owner: [job.user, " in ", h("a", { href: href("jobs", { queue: job.queue }) }, job.queue), job.priority !== 0 && `, priority ${job.priority}`],
    "Part of": job.index !== null ? jobLink({ id: job.id }, `array ${job.id}`) : job.flow && h("a", { href: href(`flows/${job.flow.id}`) }, `workflow ${job.flow.name}`),
    Request: asked.filter(Boolean).join(", "),
    Indexes: job.counts && job.array && job.array + (job.throttle ? `, ${job.throttle} at a time` : ""),
    After: after.length > 0 && [commas(after.slice(0, DEPENDENCIES_SHOWN).map((it) => [jobLink(it), ` (${it.condition})`])), " ", more(after.length - DEPENDENCIES_SHOWN, "jobs")],
    Submitted: date(job.submitted_at),
    Started: job.started_at && `${date(job.started_at)}, after ${wait}`,
    Ended: job.ended_at && date(job.ended_at) + (job.exit_code === null ? "" : `, with exit code ${job.exit_code}`),
    Hosts: job.hosts.length > 0 && [commas(job.hosts.map(hostLink)), hasMoreHosts && h("span.muted", " and perhaps more")],
    Folder: code(job.cwd),
    Output: code(job.stdout),
    Errors: job.stderr !== job.stdout && code(job.stderr),
    Image: code(job.image),
    Checkpoints: job.checkpoints > 0 && `${job.checkpoints}, the last at ${date(job.checkpointed_at)}`,
    Account: job.account,
    Comment: job.comment,
  });
}

/** What the controller has left out of a job's attempts. */
function omissions(job) {
  if (!job.counts) return job.attempts[0].attempt > 1 && h("p.muted", `The first ${number(job.attempts[0].attempt - 1)} attempts are left out.`);
  const running = new Set(job.attempts.filter((it) => it.ended_at === null).map((it) => it.index));
  const failed = new Set(job.attempts.map((it) => it.index)).size - running.size;
  const list = (state) => href(`jobs/${job.id}`, { state, form: "list" });
  return [
    more(job.counts.failed - failed, "failed elements", list("failed")),
    more(job.counts.running + job.counts.suspended - running.size, "running elements", list("running")),
  ];
}

function attempts(job) {
  const cells = (it) => [
    job.counts ? jobLink({ id: job.id, index: it.index }) : it.attempt,
    [hostLink(it.host), it.gpus.length > 0 && h("span.muted", `, GPU ${it.gpus.join(", ")}`)],
    moment(it.started_at),
    span(it.run_time ?? elapsed(it)),
    it.cpu_time !== null && span(it.cpu_time),
    it.peak_mem !== null && size(it.peak_mem),
    it.reason ? h("span.wraps", it.reason.text) : pill(job.state === "suspended" ? "suspended" : "running"),
  ];
  const headings = [job.counts ? "Element" : "Attempt", "Host", "~Started", "#Time", "~#CPU time", "~#Peak memory", "Result"];
  const title = job.counts ? "Attempts that failed or run" : "Attempts";
  return job.attempts.length > 0 && card(title, null, table(headings, job.attempts, cells, (it) => `${it.index} ${it.attempt}`), omissions(job));
}

function members(job) {
  const all = job.counts ? [] : (job.attempts.at(-1)?.members ?? []);
  const cells = (it) => [it.member, hostLink(it.host), it.generation, it.rank, it.slots, moment(it.started_at), it.reason?.text ?? pill("running")];
  const headings = ["Member", "Host", "~#Generation", "#Rank", "~#Slots", "~Started", "Result"];
  return all.length > 0 && card("Members", null, table(headings, all, cells, (it) => it.member));
}
