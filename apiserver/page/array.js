// An array's elements, a page at a time.

import { jobPage } from "./api.js";
import { STATES, capital } from "./format.js";
import { summary, timeline } from "./timeline.js";
import { card, choice, empty, pager } from "./widgets.js";

const ELEMENTS_PER_PAGE = 100;

export class Elements {
  state = "";
  /** The cursors of the pages up to this one. */
  trail = [undefined];
  page = { rows: [] };

  async load(id, signal) {
    const [state, after] = [this.state, this.trail.at(-1)];
    const page = await jobPage({ id, elements: true, state, after, limit: ELEMENTS_PER_PAGE }, signal);
    if (state === this.state && after === this.trail.at(-1)) this.page = page;
  }

  cards(job, reload) {
    const then = (edit) => (value) => {
      edit(value);
      reload();
    };
    const present = STATES.filter((state) => job.counts[state] || state === this.state);
    const states = [["", "All"], ...present.map((state) => [state, capital(state)])];
    const { rows, next } = this.page;
    const controls = [
      choice("State", states, this.state, then((state) => ([this.state, this.trail] = [state, [undefined]]))),
      (next || this.trail.length > 1) &&
        pager(this.trail.length > 1 && then(() => this.trail.pop()), next && then(() => this.trail.at(-1) === next || this.trail.push(next))),
    ];
    return [
      card("Progress", null, summary(job, job.started_at)),
      card("Timeline", controls, rows.length ? timeline(rows, (it) => `${it.id}_${it.index}`) : empty("No element matches.")),
    ];
  }
}
