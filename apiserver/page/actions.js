// The buttons that change something, with their questions and their results.

import { ApiError, pause, request, session } from "./api.js";
import { ask, tell, toast } from "./dialogs.js";
import { h } from "./dom.js";
import { capital, counted, hasEnded, reference, size, span } from "./format.js";
import { announce, isUp } from "./live.js";
import { href } from "./widgets.js";

/**
 * A button often gives way to its opposite, as Hold does to Release. So no button works for this
 * long after a click, which outlasts a double click.
 */
const REST = 700;
let isResting = false;

/**
 * An action's button. With a `warning` or `fields` it opens a dialog first. `send` resolves to the
 * result's text, or to nothing if it has reported the result itself.
 */
function button({ label, subject, warning, fields, send, done }) {
  const action = `${label} ${subject}`;
  async function act(values) {
    try {
      const result = await send(values);
      if (result) toast(`${action}: ${result}`);
    } finally {
      done?.();
    }
  }
  async function onclick(event) {
    if (isResting || event.detail > 1) return;
    if (warning || fields) return ask(action, warning, fields ?? [], act);
    isResting = true;
    announce();
    act({}).catch((error) => toast(`${action}: ${error.message}`, "failed"));
    await pause(REST);
    isResting = false;
    announce();
  }
  const isDangerous = ["Cancel", "Remove"].includes(label);
  return h(isDangerous ? "button.danger" : "button", { key: label, onclick, "aria-disabled": isResting && "true" }, label);
}

const isInDoubt = (error) => [0, 502, 504].includes(error.status);

/** Sends a change, and resolves to the text for its toast. */
async function change(method, path, body) {
  const response = await request(path, { method, body }).catch((error) => {
    throw isInDoubt(error) ? new ApiError(error.status, `${error.message}, so the change may or may not have been made`) : error;
  });
  const { affected } = response.status === 200 ? await response.json() : {};
  if (affected === 0) throw new ApiError(409, "nothing has changed");
  return affected > 1 ? `done, for ${counted(affected, "element")}` : "done";
}

const post = (path, body) => change("POST", path, body);

const RERUN = "It runs again from the start.";
const KILLING = "What runs gets TERM, and KILL after the grace period.";

function updateFields(job) {
  const present = (value) => (value ? `now ${value}` : "");
  return [
    { name: "time", label: "Time limit", placeholder: present(job.time_limit && span(job.time_limit)) },
    { name: "priority", label: "Priority", placeholder: present(`${job.priority}`) },
    { name: "queue", label: "Queue", placeholder: present(job.queue) },
    { name: "cpus", label: "CPUs", placeholder: present(job.cpus) },
    { name: "mem", label: "Memory", placeholder: present(job.mem && size(job.mem)) },
  ];
}

/** Only its owner can copy a job. A workflow's step is run again by its workflow. */
export const canRunAgain = (job) => job.user === session.claims.user && !job.flow;

/** The verbs that can do something to the job as it is now. */
export function jobButtons(job, done) {
  if (!session.owns(job)) return [];
  const [subject, path] = [`job ${reference(job)}`, `jobs/${reference(job)}`];
  const has = (...states) => states.some((state) => (job.counts ? job.counts[state] > 0 : job.state === state));
  const verb = (name, more) =>
    button({ label: capital(name), subject, done, send: (values) => post(`${path}/${name}`, values), ...more });
  return [
    has("pending") && verb("hold"),
    has("held") && verb("release"),
    has("running") && verb("suspend"),
    has("suspended") && verb("resume"),
    has("running") && job.checkpoint_dir && verb("checkpoint"),
    has("running") && verb("signal", { fields: [{ name: "signal", label: "Signal", placeholder: "USR1" }] }),
    has("running") && job.elastic && !job.counts && verb("resize", {
      fields: [{ name: "size", label: "Members", placeholder: "4" }],
      send: ({ size: text }) => post(`${path}/resize`, { size: /^\d+$/.test(text) ? Number(text) : text }),
    }),
    !hasEnded(job) && verb("update", { fields: updateFields(job), send: (body) => change("PATCH", path, body) }),
    job.counts?.failed > 0 && verb("requeue", {
      label: "Retry failed",
      subject: `elements of job ${job.id}`,
      send: () => post(`${path}/requeue`, { state: ["failed"] }),
    }),
    (hasEnded(job) || has("running", "suspended")) && verb("requeue", { warning: RERUN }),
    hasEnded(job) && canRunAgain(job) && h("a.button", { key: "again", href: href(`${path}/again`) }, "Run again with changes"),
    !hasEnded(job) && verb("cancel", { warning: KILLING }),
  ];
}

/**
 * Sends a verb for each job, and stops at the first outage. `changed` gets each job that has changed.
 * Unless all have, a dialog says what became of each.
 */
async function postAll(jobs, verb, changed) {
  const [done, refusals, untried] = [[], [], [...jobs]];
  let outage = null;
  while (untried.length > 0 && !outage) {
    const job = untried.shift();
    try {
      await post(`jobs/${job.id}/${verb}`);
      done.push(job);
      changed?.(job);
    } catch (error) {
      const line = `Job ${job.id}: ${error.message}`;
      if (error.isFinal) refusals.push(line);
      else outage = line;
    }
  }
  if (done.length === jobs.length) return "done";
  const ids = (label, some) => some.length > 0 && h("p", h("b", `${label}: `), some.map((job) => job.id).join(", "));
  const lines = (label, some) => some.length > 0 && h("div", h("b", `${label}:`), some.map((line) => h("p", line)));
  const title = `${capital(verb)}: ${done.length === 0 && !outage ? "nothing has changed" : `${done.length} of ${counted(jobs.length, "job")} changed`}`;
  tell(title, h("div.report", ids("Changed", done), lines("Refused", refusals), lines("Cut off", outage ? [outage] : []), ids("Not tried", untried)));
}

export function flowButtons(flow, done) {
  const steps = flow.steps.filter((step) => !hasEnded(step) && session.owns(step)).reverse();
  const warning = `${counted(steps.length, "step")} will be cancelled.`;
  const send = () => postAll(steps, "cancel");
  return steps.length > 0 && button({ label: "Cancel", subject: `run ${flow.id}`, warning, send, done });
}

export function selectionButtons(jobs, changed, done) {
  const verb = (name, warning) =>
    button({ label: capital(name), subject: counted(jobs.length, "job"), warning, done, send: () => postAll(jobs, name, changed) });
  return [verb("hold"), verb("release"), verb("suspend"), verb("resume"), verb("requeue", RERUN), verb("cancel", KILLING)];
}

function adminButton(kind, name, verb, more) {
  const send = (values) => post(`${kind}s/${encodeURIComponent(name)}/${verb}`, values);
  return session.claims.admin && button({ label: capital(verb), subject: `${kind} ${name}`, send, ...more });
}

export function hostButtons(host) {
  const { name, state } = host;
  const fields = [{ name: "reason", label: "Reason" }];
  const removal = "The cluster forgets the host, and runs its jobs again elsewhere. Do this only if they have surely stopped.";
  return [
    state !== "ok" && adminButton("host", name, "open"),
    (state === "ok" || !isUp(host)) && adminButton("host", name, "close", { fields }),
    ["ok", "closed"].includes(state) && adminButton("host", name, "drain", { fields, warning: "Its worker exits once its jobs have ended." }),
    !isUp(host) && adminButton("host", name, "remove", { warning: removal }),
  ];
}

/** `taken` are the reservations that exist, since a new one of the same name would replace one. */
export function reserveButton(host, taken) {
  const fields = [
    { name: "name", label: "Name", placeholder: "repairs" },
    { name: "begin", label: "From", placeholder: "now, or +2h" },
    { name: "time", label: "For", placeholder: "4h" },
    { name: "users", label: "Users", placeholder: "nobody, or ann,@students" },
  ];
  function send({ users, ...rest }) {
    if (taken.some((it) => it.name === rest.name)) throw new ApiError(409, "another reservation has this name", "name");
    return post("reservations", { ...rest, hosts: [host.name], users: users?.split(/[\s,]+/).filter(Boolean) });
  }
  return adminButton("host", host.name, "reserve", { fields, send });
}

export function endButton({ name, hosts }) {
  return adminButton("reservation", name, "end", { warning: `It ends for ${hosts.join(", ")}.` });
}

export function queueButtons({ name, open, active }) {
  const verb = (word, warning) => adminButton("queue", name, word, { warning });
  return [
    open ? verb("close", "It refuses new jobs.") : verb("open"),
    active ? verb("inactivate", "It starts no more jobs.") : verb("activate"),
  ];
}
