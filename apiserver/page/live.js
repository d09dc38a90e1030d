// The one stream that keeps the page up to date.

import { events, get, pause, refused } from "./api.js";

/** The silence after which the stream is reopened. A round, or word of an outage, comes every second or so. */
const SILENCE_LIMIT = 7000;
const RETRY_PAUSE = 1000;
const SAMPLES = 3600;

export const NO_CONTROLLER = "The API server has lost the controller.";
export const NO_CONNECTION = "The connection is lost.";

/**
 * The latest data of each part of the overview. The object fires "change" after each round, and
 * when `problem` changes.
 */
export const live = Object.assign(new EventTarget(), { samples: [], problem: null, tick: null, skew: 0 });

/** The time by the server's clock. */
export const now = () => Date.now() + live.skew;

function announce(problem) {
  live.problem = problem;
  live.dispatchEvent(new Event("change"));
}

async function follow(signal) {
  const stop = new AbortController();
  const abort = () => stop.abort();
  // A browser has few connections for one server, so a hidden tab gives up its own.
  document.addEventListener("visibilitychange", abort, { signal: stop.signal });
  signal.addEventListener("abort", abort, { signal: stop.signal });
  let watchdog = setTimeout(abort, SILENCE_LIMIT);
  try {
    live.samples = (await get("samples", {}, stop.signal)).map(timed);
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

const timed = (sample) => ({ ...sample, at: Date.parse(sample.at) });

function take(name, data) {
  if (name === "error") return refused(data.error);
  if (name === "outage") return announce(NO_CONTROLLER);
  live[name] = data;
  if (name !== "tick") return;
  live.skew = Date.parse(data.at) - Date.now();
  live.samples = [...live.samples.slice(1 - SAMPLES), timed(data)];
  announce(null);
}

export async function stayConnected(signal) {
  while (!signal.aborted) {
    if (document.hidden) {
      await new Promise((resume) => document.addEventListener("visibilitychange", resume, { once: true }));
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
 * Calls `load` now, and again when `version` changes, which by default any event makes it do. A
 * slow `load` is called less often. Returns a function that calls `load` at once.
 */
export function keepFresh(signal, load, failed, version = lastEvent) {
  let [seen, due, running] = [null, 0, 0];
  async function run() {
    const started = performance.now();
    seen = version();
    running += 1;
    try {
      await load();
    } catch (error) {
      seen = null;
      if (!signal.aborted) failed(error);
    }
    running -= 1;
    due = started + Math.max(1900, 20 * (performance.now() - started));
  }
  // Reasons change with time too, as in "begins in 5m".
  const isStale = () => performance.now() > due + (seen === version() ? 10000 : 0);
  const runIfStale = () => {
    if (!live.problem && !running && isStale()) run();
  };
  live.addEventListener("change", runIfStale, { signal });
  run();
  return run;
}
