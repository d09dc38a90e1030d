// The form that submits a job, or runs an ended one again with changes.

import { get, jobOptions, request } from "./api.js";
import { toast } from "./dialogs.js";
import { h, patch } from "./dom.js";
import { field, filledIn, form, valuesOf } from "./form.js";
import { capital, commandLine, localised } from "./format.js";
import { keepFresh, live } from "./live.js";
import { randomKey } from "./place.js";
import { card, empty, href, jobLink } from "./widgets.js";

/** The options that always have a field, with their labels and examples. */
const USUAL = {
  name: ["Name"],
  queue: ["Queue"],
  account: ["Account"],
  cwd: ["Folder", "your home"],
  cpus: ["CPUs", "1"],
  mem: ["Memory", "such as 8G, or auto"],
  time: ["Time limit", "such as 2h30m"],
  gpus: ["GPUs", "such as 1, or 0.5"],
  gpu_model: ["GPU model", "any"],
  array: ["Array", "such as 1-100"],
};
/** These options were about the earlier submission, and the controller leaves them out of a copy. */
const NOT_COPIED = ["key", "hold", "now", "begin"];
const FRESH_ENV = { name: "fresh_env", label: "Use a fresh environment", isFlag: true, hint: "In place of the variables that the earlier job inherited" };

const flagName = (name) => `--${name.replaceAll("_", "-")}`;

/** A job's program and options as the form's values. An option that is repeated has a line for each use. */
function valuesFor(job) {
  const values = { command: (job.script ?? commandLine(job.command)).trim() };
  for (const flag of job.options) {
    const [, dashed, value = true] = flag.match(/^--([^=]+)(?:=(.*))?$/s);
    const name = dashed.replaceAll("-", "_");
    if (!NOT_COPIED.includes(name)) values[name] = values[name] ? `${values[name]}\n${value}` : value;
  }
  return values;
}

/** One line runs under `sh -c`, and more are a script. A script keeps the earlier one's name and arguments. */
function program(text, earlier) {
  if (!text) return { command: [] };
  if (earlier?.script) return { script: `${text}\n`, command: earlier.command };
  return text.includes("\n") ? { script: `${text}\n` } : { command: ["sh", "-c", text] };
}

function newJob({ command, ...options }) {
  const name = !command.includes("\n") && command.split(/\s/)[0].split("/").at(-1);
  return { ...filledIn({ name }), ...filledIn(options), ...program(command) };
}

/** Only what differs is sent, so the rest stays exactly as it was. */
function changes({ command, ...options }, before, earlier, isList) {
  const differing = Object.keys(options).filter((name) => String(options[name] || "") !== String(before[name] ?? "").trim());
  const isDependency = (name) => name.startsWith("after_");
  // One new dependency takes the place of all the old ones.
  const names = differing.some(isDependency) ? [...differing, ...Object.keys(options).filter(isDependency)] : differing;
  return {
    ...filledIn(Object.fromEntries(names.map((name) => [name, options[name]]))),
    ...(command !== before.command && program(command, earlier)),
    without: names.filter((name) => name in before && (!options[name] || isList(name))),
  };
}

export function submit(root, { id, query, signal, kept }) {
  let isShown = false;
  async function load(loading) {
    if (isShown) return;
    const asked = [jobOptions(loading), get("queues", {}, loading), get("accounts", {}, loading), id && get(`jobs/${id}`, {}, loading)];
    const [options, queues, accounts, earlier] = await Promise.all(asked);
    if (earlier && !earlier.options) return patch(root, empty(`Only ${earlier.user} can run job ${id} again.`));
    const models = new Set(live.hosts?.flatMap((host) => host.gpu_devices.map((gpu) => gpu.model)).filter(Boolean));
    const choices = { queue: queues.map((it) => it.name), account: accounts.map((it) => it.name), gpu_model: [...models] };
    const what = query.get("state") ? `the ${query.get("state")} elements of job ` : "job ";
    const title = earlier ? ["Run ", what, jobLink(earlier), " again"] : "Submit a job";
    root.replaceChildren(h("div.stack.narrow", h("h1", title), jobForm({ id, earlier, options, choices, query, kept })));
    root.querySelector(query.has("mem") ? "[name=mem]" : "textarea")?.focus({ preventScroll: true });
    isShown = true;
  }
  keepFresh(signal, load, { onRefusal: (error) => patch(root, empty(capital(error.message))) });
}

function jobForm({ id, earlier, options, choices, query, kept }) {
  const described = new Map(options.map((option) => [option.name, option]));
  const state = query.get("state");
  const before = earlier ? valuesFor(earlier) : {};
  const suggested = Object.fromEntries([...query].filter(([name]) => ["mem", "mem_per_node"].includes(name)));
  const start = kept.draft ?? { ...before, ...suggested };
  // The controller picks the elements when only a part of an array is run again.
  const isOffered = (name) => name !== "array" || !(state || (earlier && earlier.index !== null));

  function optionField(name) {
    const { help, isFlag, isList } = described.get(name);
    const [label, example] = USUAL[name] ?? [flagName(name)];
    const placeholder = example ?? { queue: choices.queue[0], account: "your default", name: "the program's" }[name];
    const hint = name in suggested ? `It was ${before[name] ?? "not limited"}` : !(name in USUAL) && help.replace("may be repeated", "one on each line");
    return field({ name, label, placeholder, hint, isFlag, rows: isList && 2, value: start[name], choices: choices[name] });
  }
  const further = h("div.fields", Object.keys(start).filter((name) => described.has(name) && !(name in USUAL)).map(optionField));

  /** The option's input, which is added if the form lacks it. */
  function inputFor(name) {
    if (!element.elements.namedItem(name) && described.has(name)) further.append(optionField(name));
    return element.elements.namedItem(name);
  }
  function onchange({ target }) {
    inputFor(target.value)?.focus();
    target.value = "";
  }
  const addable = options.filter(({ name }) => !(name in USUAL)).map(({ name }) => h("option", { value: name }, flagName(name)));
  const adder = h("select", { "aria-label": "Add an option", onchange }, h("option", { value: "" }, "Add an option…"), addable);

  // A repeat of the same request keeps its key, so that an answer that was lost cannot make two jobs.
  let last = { text: null, key: null };
  async function send(values) {
    const isList = (name) => described.get(name)?.isList;
    const body = earlier ? { ...changes(values, before, earlier, isList), state: state?.split(",") } : newJob(values);
    for (const name of Object.keys(body).filter(isList)) body[name] = body[name].split("\n").filter((line) => line.trim());
    if (last.text !== JSON.stringify(body)) last = { text: JSON.stringify(body), key: randomKey() };
    try {
      const response = await request(earlier ? `jobs/${id}/resubmit` : "jobs", { method: "POST", body, key: last.key });
      const submitted = await response.json();
      toast(`Job ${submitted.id} is submitted.`);
      for (const warning of submitted.warnings) toast(capital(localised(warning)), "pending");
      location.assign(href(`jobs/${submitted.id}`));
    } catch (error) {
      if (error.field === "script") error.field = "command";
      if (error.field) inputFor(error.field);
      if (!error.isFinal) error.message += ". Submit again: the same form cannot make a second job";
      throw error;
    }
  }

  const hint = earlier ? "The job keeps the variables that it had." : "One line for the shell, or a whole script, which may have #XCE lines.";
  const rows = Math.min(16, Math.max(4, (start.command ?? "").split("\n").length));
  const content = [
    card("What to run", null, field({ name: "command", label: earlier?.script ? "Script" : "Command", value: start.command, rows, hint, placeholder: "python train.py --epochs 10" })),
    card("Options", adder, h("div.fields", Object.keys(USUAL).filter(isOffered).map(optionField)), further, earlier && field({ ...FRESH_ENV, value: start.fresh_env })),
  ];
  const element = form(content, h("button.primary", earlier ? "Submit the new job" : "Submit"), send);
  element.addEventListener("input", () => (kept.draft = valuesOf(element)));
  return element;
}
