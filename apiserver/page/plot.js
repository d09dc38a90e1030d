// A plot of samples over time.

import { h } from "./dom.js";
import { clock, date, day, shortDay } from "./format.js";

const [WIDTH, HEIGHT] = [1000, 100];
const [HOUR, DAY] = [3600000, 86400000];

/** The least of 2, 4, 6, 8, 10, 20 and so on that reaches `value`, so that its half is whole. */
function ceiling(value) {
  const unit = 10 ** Math.floor(Math.log10(Math.max(1, value)));
  return [1, 2, 4, 6, 8, 10].map((factor) => factor * unit).find((it) => it >= Math.max(2, value));
}

function timeLabel(time, length) {
  if (length <= HOUR) return clock(time);
  return length <= 7 * DAY ? `${shortDay(time)} ${clock(time).slice(0, 5)}` : day(time);
}

/** Splits the samples where they are more than `gap` apart, since nothing is known of that time. */
function unbrokenRuns(samples, gap) {
  const runs = [];
  for (const [place, sample] of samples.entries()) {
    if (place === 0 || sample.at - samples[place - 1].at > gap) runs.push([]);
    runs.at(-1).push(sample);
  }
  return runs;
}

/**
 * `series` are `{field, label, state, isLimit}`, and `show` formats their values. `step` is the most
 * time between two samples. `pointer` is `{at, move}`: the share of the width that is pointed at,
 * which plots have in common.
 */
export function plot(samples, series, { start, end, step, pointer }, show) {
  // Only the last sample before the start is kept, and it is drawn at the left edge.
  const first = Math.max(0, samples.findLastIndex((sample) => sample.at <= start));
  const shown = samples.slice(first).filter((sample) => sample.at >= start - step);
  const most = Math.max(0, ...series.flatMap(({ field }) => shown.map((sample) => sample[field])));
  const top = series.some((it) => it.isLimit) && most > 0 ? 2 * Math.ceil(most / 2) : ceiling(most);
  const x = (sample) => ((Math.max(0, sample.at - start) / (end - start)) * WIDTH).toFixed(1);
  const y = (value) => (HEIGHT - (value / top) * HEIGHT).toFixed(1);
  const runs = unbrokenRuns(shown, Math.max(10000, 2.5 * step));
  const paths = series.map(({ field, state, isLimit }) => {
    const trace = (run) => run.map((sample) => `${x(sample)},${y(sample[field])}`).join("L");
    const area = (run) => `M${x(run[0])},${HEIGHT}L${trace(run)}V${HEIGHT}Z`;
    return [
      !isLimit && h("path.area", { "data-state": state, d: runs.map(area).join("") }),
      h(isLimit ? "path.limit" : "path.trace", { "data-state": state, d: runs.map((run) => `M${trace(run)}`).join("") }),
    ];
  });

  const pointed = pointer.at === null ? null : shown.find((sample) => sample.at >= start + pointer.at * (end - start));
  const read = pointed ?? shown.at(-1);
  const legend = series.map(({ field, label, state }) =>
    h("span.key", { "data-state": state }, h("b", show(read?.[field] ?? 0)), ` ${label}`),
  );
  const drawing = h(
    "svg",
    {
      viewBox: `0 0 ${WIDTH} ${HEIGHT}`,
      preserveAspectRatio: "none",
      role: "img",
      "aria-label": `${series.map((it) => it.label).join(" and ")} over time, at most ${show(most)}`,
      onpointermove: (event) => {
        const box = event.currentTarget.getBoundingClientRect();
        pointer.move((event.clientX - box.left) / box.width);
      },
      onpointerleave: () => pointer.move(null),
    },
    [0, HEIGHT / 2, HEIGHT].map((level) => h("line.rule", { x2: WIDTH, y1: level, y2: level })),
    paths,
    pointed && h("line.cursor", { x1: x(pointed), x2: x(pointed), y2: HEIGHT }),
  );
  return h(
    "div.plot",
    h("div.legend", legend, pointed && h("span.muted", `at ${date(pointed.at)}`)),
    h("div.levels", [top, top / 2, 0].map((level) => h("span", show(level)))),
    drawing,
    h("div.times", [start, (start + end) / 2, end].map((time) => h("span", timeLabel(time, end - start)))),
  );
}
