// The one stream that keeps the page up to date, and the judgement of whether the page is.

import { events, pause, refused } from "./api.js";

/** A round, or word of an outage, comes every second or so. After this long the page is behind. */
const LATE = 3500;
/** The silence after which the stream is reopened. */
const SILENCE_LIMIT = 7000;
const RETRY_PAUSE = 1000;
const SAMPLES = 3600;
/** A view's own data is fetched no more often than this, and is late once an answer takes this long. */
const LOAD_INTERVAL = 1900;
const LOAD_TIMEOUT = 60000;

export const NO_CONTROLLER = "The API server has lost the controller.";
export const NO_CONNECTION = "The connection is lost.";

/**
 * The latest data of each part of the overview. The object fires "change" after each round, and
 * when `problem` changes. `samples` has the load of each round since `connectedAt`.
 */
export const live = Object.assign(new EventTarget(), { samples: [], problem: null, tick: null, skew: 0, connectedAt: 0 });

/** The loads of the present view: when each began, if it is under way, and why the last one failed. */
const loads = new Set();

/** The time by the server's clock. */
export const now = () => Date.now() + live.skew;

export function announce(problem = live.problem) {
  live.problem = problem;
  live.dispatchEvent(new Event("change"));
}

/** How far what is shown can be trusted: a word, a state for its colour, and an alert if it is wrong. */
export function freshness() {
  const failure = [...loads].find((load) => load.failure)?.failure;
  if (live.problem) return { word: "Offline", state: "failed", alert: live.problem };
  if (failure) return { word: "Not updated", state: "failed", alert: `This view is out of date, as ${failure}.` };
  const isSlow = [...loads].some((load) => load.since !== null && performance.now() - load.since > LOAD_INTERVAL);
  const isLate = !live.tick || now() - Date.parse(live.tick.at) > LATE;
  return isSlow || isLate ? { word: "Updating", state: "pending" } : { word: "Live", state: "done" };
}

async function follow(signal) {
  const stop = new AbortController();
  const abort = () => stop.abort();
  // A browser has few connections for one server, so a hidden tab gives up its own.
  document.addEventListener("visibilitychange", abort, { signal: stop.signal });
  signal.addEventListener("abort", abort, { signal: stop.signal });
  let watchdog = setTimeout(abort, SILENCE_LIMIT);
  try {
    for await (const [name, data] of events("overview", stop.signal)) {
      clearTimeout(watchdog);
      watchdog = setTimeout(abort, SILENCE_LIMIT);
      take(name, data);
    }
  } finally {
    clearTimeout(watchdog);
    abort();
  }
}

function take(name, data) {
  if (name === "error") return refused(data.error);
  if (name === "outage") return announce(NO_CONTROLLER);
  live[name] = data;
  if (name !== "tick") return;
  const at = Date.parse(data.at);
  if (live.problem || at - (live.samples.at(-1)?.at ?? 0) > SILENCE_LIMIT) [live.samples, live.connectedAt] = [[], at];
  live.skew = at - Date.now();
  live.samples = [...live.samples.slice(1 - SAMPLES), { ...capacity(), ...data, at }];
  announce(null);
}

export const isUp = (host) => !["unavail", "gone"].includes(host.state);

/** The memory and the working GPUs of the hosts that are up, and what jobs hold of them. */
function capacity() {
  const total = (amount) => live.hosts.filter(isUp).reduce((sum, host) => sum + amount(host), 0);
  return {
    mem: total((host) => host.mem),
    mem_used: total((host) => host.mem_used),
    gpus: total((host) => host.gpu_devices.filter((gpu) => gpu.state !== "failed").length),
    gpus_used: total((host) => host.gpus_used),
  };
}

export async function stayConnected(signal) {
  while (!signal.aborted) {
    if (document.hidden) {
      await new Promise((resume) => document.addEventListener("visibilitychange", resume, { once: true }));
      announce();
    }
    const status = await follow(signal).catch((error) => error.status);
    if (signal.aborted || document.hidden) continue;
    announce(status === 503 ? NO_CONTROLLER : NO_CONNECTION);
    await pause(RETRY_PAUSE);
  }
}

export const lastEvent = () => live.events?.at(-1)?.sequence ?? 0;

/** Calls `render` now, if there is data yet, and after each round. */
export function onLive(signal, render) {
  const renderIfReady = () => {
    if (live.tick) render();
  };
  live.addEventListener("change", renderIfReady, { signal });
  renderIfReady();
}

/**
 * Calls `load` now, again when `version` changes, which by default any event makes it do, and else
 * `every` so many milliseconds, since reasons such as "begins in 5m" change with time. `load` gets
 * the signal for its requests. A refusal goes to `onRefusal`, and any other failure is announced and
 * tried again. Returns a function that calls `load` at once, in place of a call that is under way.
 */
export function keepFresh(signal, load, { onRefusal, version = lastEvent, every = 10000 } = {}) {
  const status = { since: null, failure: null };
  let [seen, startedAt, stop] = [null, 0, new AbortController()];
  async function run() {
    stop.abort();
    const own = (stop = new AbortController());
    [seen, startedAt] = [version(), performance.now()];
    status.since ??= startedAt;
    let failure = null;
    try {
      await load(AbortSignal.any([signal, own.signal, AbortSignal.timeout(LOAD_TIMEOUT)]));
    } catch (error) {
      if (signal.aborted || own.signal.aborted) return;
      if (error.isFinal && onRefusal) onRefusal(error);
      else failure = error.message;
    }
    if (own === stop) Object.assign(status, { since: null, failure });
  }
  function runIfDue() {
    const wait = status.failure || seen !== version() ? LOAD_INTERVAL : every;
    if (!live.problem && status.since === null && performance.now() - startedAt > wait) run();
  }
  loads.add(status);
  signal.addEventListener("abort", () => loads.delete(status));
  live.addEventListener("change", runIfDue, { signal });
  run();
  return run;
}
