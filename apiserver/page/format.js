// Formatting numbers, sizes, times and jobs.

import { now } from "./live.js";

export const STATES = ["done", "failed", "cancelled", "running", "suspended", "pending", "held"];

export const hasEnded = (job) => ["done", "failed", "cancelled"].includes(job.state);
export const isWaiting = (job) => ["pending", "held"].includes(job.state);
export const reference = (job) => (job.index === null || job.index === undefined ? `${job.id}` : `${job.id}_${job.index}`);
export const sum = (items, amount = (it) => it) => items.reduce((total, it) => total + amount(it), 0);
export const total = (counts) => sum(Object.values(counts));
export const ended = (counts) => counts.done + counts.failed + counts.cancelled;

const numbers = new Intl.NumberFormat("en", { maximumFractionDigits: 2 });
const clocks = new Intl.DateTimeFormat("en-GB", { timeStyle: "medium" });
const shortDays = new Intl.DateTimeFormat("en-GB", { day: "numeric", month: "short" });
const dates = new Intl.DateTimeFormat("sv", { dateStyle: "short", timeStyle: "medium" });

export const number = (value) => numbers.format(value);
export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
export const percent = (share) => `${Math.round(share * 100)}%`;
export const clock = (time) => clocks.format(new Date(time));
export const date = (time) => time && dates.format(new Date(time));
export const day = (time) => date(time).slice(0, 10);
/** A time with its day, and the year too if that is not the present one. */
export const moment = (time) => (day(time).startsWith(day(now()).slice(0, 4)) ? `${shortDays.format(new Date(time))} ${clock(time)}` : date(time));
export const shortDay = (time) => shortDays.format(new Date(time));
/** The controller's words, with their times in the reader's zone. */
export const localised = (text) => text?.replace(/\d{4}-\d\d-\d\dT[\d:.]+Z/g, (time) => (Date.parse(time) ? date(time) : time));

export function size(bytes) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(1, bytes)) / 10));
  return `${Number((bytes / 1024 ** power).toFixed(1))} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

export function span(seconds) {
  if (seconds < 1) return `${Math.round(Math.max(0, seconds) * 1000)}ms`;
  if (seconds < 10) return `${Number(seconds.toFixed(1))}s`;
  const parts = [[seconds / 86400, "d"], [(seconds / 3600) % 24, "h"], [(seconds / 60) % 60, "m"], [seconds % 60, "s"]];
  const leading = parts.slice(parts.findIndex(([amount]) => amount >= 1)).slice(0, 2);
  return leading.filter(([amount]) => amount >= 1).map(([amount, unit]) => Math.floor(amount) + unit).join(" ");
}

export function ago(time) {
  const seconds = (now() - Date.parse(time)) / 1000;
  return seconds < 10 ? "just now" : `${span(seconds).split(" ")[0]} ago`;
}

/** The seconds from a job's start to its end, or to now. Null while the job waits. */
export function elapsed(job) {
  if (!job.started_at || isWaiting(job)) return null;
  const start = Date.parse(job.started_at);
  return job.ended_at ? (Date.parse(job.ended_at) - start) / 1000 : Math.max(1, Math.floor((now() - start) / 1000));
}

const quoted = (word) => (/^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`);

/** A command's words as a shell would take them. */
export function commandLine(words) {
  const isShellLine = words.length === 3 && words[0] === "sh" && words[1] === "-c";
  return isShellLine ? words[2] : words.map(quoted).join(" ");
}

export const capital = (text) => text[0].toUpperCase() + text.slice(1);

export function countsText(counts) {
  return STATES.filter((state) => counts[state]).map((state) => `${number(counts[state])} ${state}`).join(", ");
}
