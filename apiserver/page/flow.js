// One run of a workflow.

import { flowButtons } from "./actions.js";
import { get, request, session } from "./api.js";
import { h, patch } from "./dom.js";
import { capital, date, number, span } from "./format.js";
import { MOST_NODES, family, graph, layOut } from "./graph.js";
import { keepFresh, now, onLive } from "./live.js";
import { readable } from "./screen.js";
import { stateChoice, summary, timeline } from "./timeline.js";
import { card, empty, href, jobLink, more, notice, paged, pill, settings } from "./widgets.js";

const STEPS_PER_PAGE = 200;
const FAILURES_SHOWN = 3;
const [ERROR_BYTES, ERROR_LINES] = [2048, 8];

export function flow(root, place) {
  const { id, signal } = place;
  const [chosen, change] = settings(place, ["state", "step", "page"], render);
  let [run, layout] = [null, null];
  /** The end of the error stream of each failed attempt that is shown. */
  const errors = new Map();
  const attemptOf = (step) => `${step.id} ${step.attempt}`;
  const failures = () => run.steps.filter((step) => step.state === "failed");

  async function loadError(step) {
    errors.set(attemptOf(step), null);
    try {
      const response = await request(`jobs/${step.id}/logs`, { query: { stderr: true, tail: ERROR_BYTES }, signal });
      const lines = readable(await response.text()).trimEnd().split("\n");
      const isCut = lines.length > ERROR_LINES || Number(response.headers.get("XCE-Offset")) > 0;
      errors.set(attemptOf(step), (isCut ? "…\n" : "") + lines.slice(-ERROR_LINES).join("\n"));
      render();
    } catch (error) {
      // The step's own page says why its log was refused.
      if (!error.isFinal) errors.delete(attemptOf(step));
    }
  }

  function failure(step) {
    const error = errors.get(attemptOf(step));
    return notice("failed", jobLink(step, step.name), ` ${step.reason.text}`, error && h("pre.log", error));
  }

  function steps() {
    const found = run.steps.filter((step) => (!chosen.state || step.state === chosen.state) && (!chosen.step || family(step) === chosen.step));
    const [shown, pages] = paged(found, chosen.page, STEPS_PER_PAGE, (page) => change({ page }));
    const controls = [
      chosen.step && h("button", { "aria-pressed": "true", onclick: () => change({ step: "" }) }, `${chosen.step} ×`),
      stateChoice(run.counts, chosen.state, (state) => change({ state, page: "" })),
      pages,
    ];
    const key = h("small.muted", "A line is a wait for resources. The outlined steps set the run's length.");
    return card("Timeline", controls, shown.length ? [timeline(shown, (step) => step.name), key] : empty("No step matches."));
  }

  function render() {
    if (!run || signal.aborted) return;
    const length = span(((run.ended_at ? Date.parse(run.ended_at) : now()) - Date.parse(run.submitted_at)) / 1000);
    const tooLarge = empty(`The run has more than ${number(MOST_NODES)} kinds of step, which are too many to draw.`);
    patch(
      root,
      h("div.toolbar", h("h1", h("span.muted", `Run ${run.id} `), run.name), pill(run.state), h("span.buttons", flowButtons(run, reload))),
      failures().slice(0, FAILURES_SHOWN).map(failure),
      more(failures().length - FAILURES_SHOWN, "failed steps", href(`flows/${id}`, { state: "failed" })),
      card("Progress", h("span.muted", `${run.steps[0].user}, ${date(run.submitted_at)}, ${length}`), summary(run)),
      card("Graph", null, layout ? graph(layout, id) : tooLarge),
      steps(),
    );
  }

  async function load(loading) {
    const isFirst = !run;
    run = await get(`flows/${id}`, {}, loading);
    layout = layOut(run.steps);
    for (const step of failures().slice(0, FAILURES_SHOWN)) {
      if (session.owns(step) && !errors.has(attemptOf(step))) loadError(step);
    }
    render();
    if (isFirst && (chosen.state || chosen.step) && !place.kept.scrollY) root.lastChild.scrollIntoView();
  }
  function onRefusal(error) {
    run = null;
    patch(root, empty(capital(error.message)));
  }
  const reload = keepFresh(signal, load, { onRefusal });
  onLive(signal, render);
}
