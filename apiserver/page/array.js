// An array's elements, a page at a time.

import { jobPage } from "./api.js";
import { reference } from "./format.js";
import { stateChoice, summary, timeline } from "./timeline.js";
import { card, choice, empty, pager, settings } from "./widgets.js";

const ELEMENTS_PER_PAGE = 200;
/** A page with more elements than this is drawn as a dense chart, unless the user asks for the list. */
const FEW = 20;

export class Elements {
  page = { rows: [] };

  constructor(place, reload) {
    this.id = place.id;
    // `pages` has the cursors of the pages up to this one, after the first.
    [this.chosen, this.change] = settings(place, ["state", "form", "pages"], reload);
  }

  get cursors() {
    return this.chosen.pages.split(",").filter(Boolean);
  }

  async load(signal) {
    const query = { id: this.id, elements: true, state: this.chosen.state, after: this.cursors.at(-1), limit: ELEMENTS_PER_PAGE };
    this.page = await jobPage(query, signal);
  }

  cards(job) {
    const { chosen, change, cursors, page: { rows, next } } = this;
    const canBeDense = rows.length > FEW && rows.some((it) => it.started_at);
    const turnTo = (pages) => () => change({ pages: [...new Set(pages)].join(",") });
    const span = rows.length > 0 && `Indexes ${rows[0].index} to ${rows.at(-1).index}`;
    const controls = [
      canBeDense && choice("Form", [["", "Chart"], ["list", "List"]], chosen.form, (form) => change({ form })),
      stateChoice(job.counts, chosen.state, (state) => change({ state, pages: "" })),
      (next || cursors.length > 0) && pager(cursors.length > 0 && turnTo(cursors.slice(0, -1)), next && turnTo([...cursors, next]), span),
    ];
    const drawing = rows.length ? timeline(rows, reference, canBeDense && !chosen.form) : empty("No element matches.");
    return [card("Progress", null, summary(job)), card("Timeline", controls, drawing)];
  }
}
