// An array's elements, a page at a time.

import { jobPage } from "./api.js";
import { STATES, capital, reference } from "./format.js";
import { summary, timeline } from "./timeline.js";
import { card, choice, empty, pager } from "./widgets.js";

const ELEMENTS_PER_PAGE = 200;
/** A page with more elements than this is drawn as a dense chart, unless the user asks for the list. */
const FEW = 20;

export class Elements {
  state = "";
  isListed = false;
  /** The cursors of the pages up to this one. */
  cursors = [undefined];
  page = { rows: [] };

  async load(id, signal) {
    const [state, after] = [this.state, this.cursors.at(-1)];
    const page = await jobPage({ id, elements: true, state, after, limit: ELEMENTS_PER_PAGE }, signal);
    if (state === this.state && after === this.cursors.at(-1)) this.page = page;
  }

  cards(job, reload) {
    const then = (edit) => (value) => {
      edit(value);
      reload();
    };
    const present = STATES.filter((state) => job.counts[state] || state === this.state);
    const states = [["", "All"], ...present.map((state) => [state, capital(state)])];
    const { rows, next } = this.page;
    const canBeDense = rows.length > FEW && rows.some((it) => it.started_at);
    const advance = () => {
      if (this.cursors.at(-1) !== next) this.cursors.push(next);
    };
    const controls = [
      canBeDense && choice("Form", [[false, "Chart"], [true, "List"]], this.isListed, then((it) => (this.isListed = it))),
      choice("State", states, this.state, then((state) => ([this.state, this.cursors] = [state, [undefined]]))),
      (next || this.cursors.length > 1) &&
        pager(this.cursors.length > 1 && then(() => this.cursors.pop()), next && then(advance)),
    ];
    const drawing = rows.length ? timeline(rows, reference, canBeDense && !this.isListed) : empty("No element matches.");
    return [card("Progress", null, summary(job)), card("Timeline", controls, drawing)];
  }
}
