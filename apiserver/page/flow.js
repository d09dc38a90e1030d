// One run of a workflow.

import { flowButtons } from "./actions.js";
import { get } from "./api.js";
import { h, patch } from "./dom.js";
import { date, number, span } from "./format.js";
import { keepFresh, now, onLive } from "./live.js";
import { summary, timeline } from "./timeline.js";
import { card, empty, jobLink, pager, pill } from "./widgets.js";

const STEPS_PER_PAGE = 200;
const FAILURES_SHOWN = 10;

export function flow(root, { id, signal }) {
  let [run, first] = [null, 0];

  function render() {
    if (!run) return;
    const { steps } = run;
    const last = Math.min(steps.length, first + STEPS_PER_PAGE);
    const turn = (by) => () => {
      first += by * STEPS_PER_PAGE;
      render();
    };
    const pages = steps.length > STEPS_PER_PAGE &&
      pager(first > 0 && turn(-1), last < steps.length && turn(1), `${first + 1} to ${last} of ${number(steps.length)}`);
    const length = span(((run.ended_at ? Date.parse(run.ended_at) : now()) - Date.parse(run.submitted_at)) / 1000);
    const failed = steps.filter((step) => step.state === "failed").slice(0, FAILURES_SHOWN);
    patch(
      root,
      h("div.toolbar", h("h1", h("span.muted", `Run ${run.id} `), run.name), pill(run.state), h("span.buttons", flowButtons(run, reload))),
      failed.map((step) => h("p.notice", { key: step.id, "data-state": "failed" }, jobLink(step, step.name), ` ${step.reason.text}`)),
      card("Progress", h("span.muted", `${steps[0].user}, ${date(run.submitted_at)}, ${length}`), summary(run)),
      card("Timeline", [h("span.muted", "A line is a wait for resources. The outlined steps set the run's length."), pages],
        timeline(steps.slice(first, last), (step) => step.name)),
    );
  }

  async function load() {
    run = await get(`flows/${id}`, {}, signal);
    render();
  }
  const reload = keepFresh(signal, load, (error) => {
    if (!run) patch(root, empty(error.message));
  });
  onLive(signal, render);
}
