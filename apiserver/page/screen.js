// The text of a log on the page. New text is only ever added at the end, and old text is dropped only
// while the user neither reads further up nor has a selection.

import { h, printable } from "./dom.js";

/** How much of a log's end is shown. */
export const TAIL = 256 * 1024;
/** The screen grows to this size under a reader, and then pauses. */
const MOST_SHOWN = 4 * TAIL;
/** The size of the blocks that the text is cut into, so that the browser lays out only the new ones. */
const BLOCK = 8 * 1024;
const DRAW_PAUSE = 150;
/** What follows ESC in a colour code or a cursor movement, which a page has no use for. */
const CONTROL_SEQUENCE = /^\[[0-9;?]*[A-Za-z]/;

/** The text much as a terminal would leave it: a line that was written over shows its last state. */
export function readable(text) {
  const [start, ...escaped] = text.split("\x1b");
  const plain = start + escaped.map((part) => (CONTROL_SEQUENCE.test(part) ? part.replace(CONTROL_SEQUENCE, "") : `\x1b${part}`)).join("");
  return printable(plain.split("\n").map((line) => line.split("\r").findLast(Boolean) ?? "").join("\n"));
}

export class Screen {
  element = h("pre.log", { tabindex: 0, "aria-label": "Output" });

  constructor(changed) {
    this.changed = changed;
    this.clear();
  }

  clear() {
    this.element.replaceChildren();
    // `open` is the raw text of the last block, which may still change. `waiting` has yet to be drawn,
    // and after a gap it does not follow on from what is shown.
    Object.assign(this, { open: "", waiting: "", shown: 0, hasGap: false, isCut: false, isPaused: false });
  }

  get isEmpty() {
    return !this.waiting && !this.element.firstChild;
  }

  /** Says that the next text does not follow the last, and whether anything comes before it. */
  skip(isCut) {
    Object.assign(this, { waiting: "", hasGap: true, isCut });
    this.write("");
  }

  write(text) {
    this.waiting += text;
    if (this.waiting.length > 2 * TAIL) Object.assign(this, { waiting: this.waiting.slice(-TAIL), hasGap: true, isCut: true });
    this.timer ??= setTimeout(() => this.draw(), DRAW_PAUSE);
  }

  goToEnd() {
    getSelection().removeAllRanges();
    this.element.scrollTop = this.element.scrollHeight;
  }

  draw() {
    const { element } = this;
    const selection = getSelection();
    const hasSelection = !selection.isCollapsed && selection.containsNode(element, true);
    const isFollowing = !hasSelection && element.scrollTop + element.clientHeight >= element.scrollHeight - 20;
    this.timer = null;
    this.isPaused = !isFollowing && (this.hasGap || this.shown + this.waiting.length > MOST_SHOWN);
    if (this.isPaused) {
      // The timer goes on, to notice when the reader is back at the end.
      if (element.isConnected) this.write("");
    } else {
      this.append();
      if (isFollowing) this.keepEnd();
    }
    this.changed();
  }

  append() {
    if (this.hasGap) {
      this.element.replaceChildren();
      Object.assign(this, { open: "", shown: 0, hasGap: false });
    }
    let rest = this.open + this.waiting;
    if (!this.waiting) return;
    let block = this.open ? this.element.lastChild : null;
    [this.open, this.waiting] = ["", ""];
    while (rest) {
      // A block ends with a line. Only an endless line is cut elsewhere.
      const end = rest.indexOf("\n", BLOCK) + 1 || (rest.length > TAIL ? TAIL : 0);
      this.fill(block ?? this.element.appendChild(h("div", "")), readable(end ? rest.slice(0, end) : rest));
      [block, this.open, rest] = end ? [null, "", rest.slice(end)] : [null, rest, ""];
    }
  }

  /** Changes only the end of a block's text that differs, which leaves a selection before it alone. */
  fill({ firstChild: node }, text) {
    const old = node.data;
    let same = 0;
    while (same < old.length && old[same] === text[same]) same += 1;
    node.replaceData(same, old.length - same, text.slice(same));
    this.shown += text.length - old.length;
  }

  keepEnd() {
    const { element } = this;
    while (element.firstChild !== element.lastChild && this.shown - element.firstChild.textContent.length >= TAIL) {
      this.shown -= element.firstChild.textContent.length;
      element.firstChild.remove();
      this.isCut = true;
    }
    element.scrollTop = element.scrollHeight;
  }
}
