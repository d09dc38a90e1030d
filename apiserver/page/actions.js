// The buttons that change something, with their questions and their results.

import { request, session } from "./api.js";
import { h } from "./dom.js";
import { capital, counted, hasEnded, reference } from "./format.js";

const TOAST_TIME = 6000;

export function toast(text, state = "done") {
  const element = h("p.toast", { "data-state": state }, text);
  document.getElementById("toasts").append(element);
  setTimeout(() => element.remove(), TOAST_TIME);
}

/** Resolves to the values of `inputs`, which are `[name, label, example]`, or to null if dismissed. */
export function ask(title, content, confirmation, inputs = []) {
  const fields = inputs.map(([name, label, placeholder]) =>
    h("label", label, h("input", { name, placeholder, autocomplete: "off" })),
  );
  const back = h("button", { type: "button", onclick: () => dialog.close() }, confirmation ? "Back" : "Close");
  const buttons = h("footer", back, confirmation && h("button.primary", { value: "yes" }, confirmation));
  const form = h("form", { method: "dialog" }, h("h2", title), content, fields, buttons);
  const dialog = h("dialog", { "aria-label": title }, form);
  document.body.append(dialog);
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.addEventListener("close", () => {
      const values = [...new FormData(form)].filter(([, value]) => value.trim());
      dialog.remove();
      resolve(dialog.returnValue === "yes" ? Object.fromEntries(values) : null);
    });
  });
}

/**
 * An action's button. With a `warning` or `inputs` it opens a dialog first. `send` resolves to the
 * result's text.
 */
function button({ label, subject, warning, inputs, send, done }) {
  async function onclick() {
    const title = `${label} ${subject}`;
    const values = warning || inputs ? await ask(`${title}?`, warning && h("p", warning), title, inputs) : {};
    if (!values) return;
    try {
      toast(`${title}: ${await send(values)}`);
    } catch (error) {
      toast(`${title}: ${error.message}`, "failed");
    }
    done?.();
  }
  return h(label === "Cancel" ? "button.danger" : "button", { key: label, onclick }, label);
}

/** Sends a change, and resolves to the text for its toast. */
async function change(method, path, body) {
  const response = await request(path, { method, body });
  const { affected } = response.status === 200 ? await response.json() : {};
  return affected > 1 ? `done, for ${counted(affected, "element")}` : "done";
}

const post = (path, body) => change("POST", path, body);

const RERUN = "It runs again from the start.";
const KILLING = "What runs gets TERM, and KILL after the grace period.";
const OPTIONS = [
  ["time", "Time limit", "2h30m"],
  ["priority", "Priority", "0"],
  ["queue", "Queue"],
  ["cpus", "CPUs", "4"],
  ["mem", "Memory", "8G"],
];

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
    has("running") && verb("signal", { inputs: [["signal", "Signal", "USR1"]] }),
    has("running") && job.elastic && !job.counts && verb("resize", {
      inputs: [["size", "Members", "4"]],
      send: ({ size }) => post(`${path}/resize`, { size: /^\d+$/.test(size) ? Number(size) : size }),
    }),
    !hasEnded(job) && verb("update", { inputs: OPTIONS, send: (body) => change("PATCH", path, body) }),
    job.counts?.failed > 0 && verb("requeue", {
      label: "Retry failed",
      subject: `elements of job ${job.id}`,
      send: () => post(`${path}/requeue`, { state: ["failed"] }),
    }),
    (hasEnded(job) || has("running", "suspended")) && verb("requeue", { warning: RERUN }),
    !hasEnded(job) && verb("cancel", { warning: KILLING }),
  ];
}

/** Sends a verb for each job. A job whose state does not allow the verb is left alone. */
async function postAll(jobs, verb) {
  let refusals = 0;
  for (const job of jobs) {
    try {
      await post(`jobs/${job.id}/${verb}`);
    } catch (error) {
      if (error.status !== 409) throw error;
      refusals += 1;
    }
  }
  return refusals ? `done, but for ${counted(refusals, "job")} in another state` : "done";
}

export function flowButtons(flow, done) {
  const steps = flow.steps.filter((step) => !hasEnded(step) && session.owns(step)).reverse();
  const warning = `${counted(steps.length, "step")} will be cancelled.`;
  const send = () => postAll(steps, "cancel");
  return steps.length > 0 && button({ label: "Cancel", subject: `run ${flow.id}`, warning, send, done });
}

export function selectionButtons(jobs, done) {
  const verb = (name, warning) =>
    button({ label: capital(name), subject: counted(jobs.length, "job"), warning, done, send: () => postAll(jobs, name) });
  return [verb("hold"), verb("release"), verb("suspend"), verb("resume"), verb("requeue", RERUN), verb("cancel", KILLING)];
}

function adminButton(kind, name, verb, more) {
  const send = (values) => post(`${kind}s/${encodeURIComponent(name)}/${verb}`, values);
  return session.claims.admin && button({ label: capital(verb), subject: `${kind} ${name}`, send, ...more });
}

export function hostButtons({ name, state }) {
  const inputs = [["reason", "Reason"]];
  const warning = "Its worker exits once its jobs have ended.";
  return [
    ["closed", "draining"].includes(state) && adminButton("host", name, "open"),
    state === "ok" && adminButton("host", name, "close", { inputs }),
    ["ok", "closed"].includes(state) && adminButton("host", name, "drain", { inputs, warning }),
  ];
}

export function queueButtons({ name, open, active }) {
  const verb = (word, warning) => adminButton("queue", name, word, { warning });
  return [
    open ? verb("close", "It refuses new jobs.") : verb("open"),
    active ? verb("inactivate", "It starts no more jobs.") : verb("activate"),
  ];
}
