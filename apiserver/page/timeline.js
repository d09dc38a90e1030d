// Jobs as bars on a common axis of time, and how far a set of them has got.

import { h } from "./dom.js";
import { STATES, capital, elapsed, ended, hasEnded, moment, number, percent, reference, span, total } from "./format.js";
import { now } from "./live.js";
import { choice, href, jobLink, progress } from "./widgets.js";

/**
 * Draws a bar for each job, and a line for the wait of a job with `ready_at`. A dense timeline has
 * thin bars and no labels.
 */
export function timeline(jobs, label, isDense) {
  const endOf = (job) => (job.ended_at ? Date.parse(job.ended_at) : now());
  const hasRun = (job) => elapsed(job) !== null;
  const starts = jobs.flatMap((job) => [job.ready_at, hasRun(job) && job.started_at]).filter(Boolean).map(Date.parse);
  const start = Math.min(now(), ...starts);
  const end = Math.max(start + 1, ...jobs.filter((job) => hasRun(job) || job.ready_at).map(endOf));
  const share = (time) => `${((100 * time) / (end - start)).toFixed(2)}%`;
  const bar = (kind, state, from, to) =>
    h(`i.${kind}`, { "data-state": state, style: `left: ${share(from - start)}; width: ${share(Math.max(0, to - from))}` });

  function lane(job) {
    const began = hasRun(job) ? Date.parse(job.started_at) : endOf(job);
    const bars = [
      job.ready_at && bar("wait", "pending", Date.parse(job.ready_at), began),
      hasRun(job) && bar(job.critical ? "run.critical" : "run", job.state, began, endOf(job)),
    ];
    const title = [label(job), job.state, job.reason?.text, job.hosts.join(", ")].filter(Boolean).join(", ");
    if (isDense) return h("a.track", { key: reference(job), href: href(`jobs/${reference(job)}`), title, tabindex: -1 }, bars);
    const track = h("span.track", bars);
    const isPlain = hasRun(job) && ["done", "running"].includes(job.state) && job.reason?.code !== "cached";
    const note = isPlain ? span(elapsed(job)) : job.reason?.code === "cached" ? "cached" : job.state;
    return h("div.lane", { key: reference(job), title }, jobLink(job, label(job)), track, h("span.key", { "data-state": job.state }, note));
  }
  const ticks = [moment(start), ...[1, 2, 3, 4].map((quarter) => `+${span(((end - start) * quarter) / 4000)}`)];
  const times = h("div.times", ticks.map((tick) => h("span", tick)));
  if (isDense) return h("div.timeline.dense", { style: `--lanes: ${jobs.length}` }, times, jobs.map(lane));
  return h("div.timeline", starts.length > 0 && h("div.lane", h("span"), times), h("div.lanes", jobs.map(lane)));
}

/** A filter by the states that occur. */
export function stateChoice(counts, chosen, choose) {
  const present = STATES.filter((state) => counts[state] || state === chosen);
  return choice("State", [["", "All"], ...present.map((state) => [state, capital(state)])], chosen, choose);
}

/**
 * The progress of an array or a run. Only an array gets a forecast, as only its elements are alike
 * enough for one.
 */
export function summary(whole) {
  const { counts } = whole;
  const [done, all] = [ended(counts), total(counts)];
  const rate = (counts.done + counts.failed) / ((now() - Date.parse(whole.started_at)) / 1000);
  const left = !hasEnded(whole) && counts.running > 0 && rate > 0 && `about ${span(Math.ceil((all - done) / rate))} left`;
  const keys = STATES.filter((state) => counts[state]).map((state) =>
    h("span.key", { key: state, "data-state": state }, h("b", number(counts[state])), ` ${state}`),
  );
  const share = percent(Math.floor((100 * done) / all) / 100);
  return [h("div.large", progress(counts)), h("div.legend", keys, h("span.muted.end", `${share} of ${number(all)}`, left && `, ${left}`))];
}
