// A job's output, followed as it is written.

import { toast } from "./actions.js";
import { ApiError, chunks, pause, request } from "./api.js";
import { h, printable, patch } from "./dom.js";
import { hasEnded, size } from "./format.js";
import { choice } from "./widgets.js";

const TAIL_BYTES = 256 * 1024;
const RETRY_PAUSE = 2000;
/** What follows ESC in a colour code or a cursor movement, which a page has no use for. */
const CONTROL_SEQUENCE = /^\[[0-9;?]*[A-Za-z]/;

/** The text much as a terminal would leave it: a line that was written over shows its last state. */
function readable(text) {
  const [start, ...escaped] = text.split("\x1b");
  const plain = start + escaped.map((part) => (CONTROL_SEQUENCE.test(part) ? part.replace(CONTROL_SEQUENCE, "") : `\x1b${part}`)).join("");
  return printable(plain.split("\n").map((line) => line.split("\r").findLast(Boolean) ?? "").join("\n"));
}

export class Log {
  header = h("header");
  screen = h("pre.log", { tabindex: 0, "aria-label": "Output" });
  element = h("section.card", { "aria-label": "Log", hidden: true }, this.header, this.screen);
  source = { stderr: false, member: undefined };
  stop = new AbortController();
  status = null;

  constructor(id, signal) {
    this.path = `jobs/${id}/logs`;
    this.signal = signal;
    signal.addEventListener("abort", () => this.stop.abort());
    // As for the live stream, a hidden tab gives up its connection.
    const restartIfShown = () => {
      if (this.job) this.restart();
    };
    document.addEventListener("visibilitychange", restartIfShown, { signal });
  }

  /** Shows the log of the job as it is now. The log restarts if the job has begun another attempt. */
  show(job) {
    const isNew = !this.job || (this.status === "Complete" && (!hasEnded(job) || job.attempt > this.job.attempt));
    this.job = job;
    this.element.hidden = false;
    if (isNew) this.restart();
    this.renderHeader();
  }

  restart(change) {
    Object.assign(this.source, change);
    this.stop.abort();
    this.stop = new AbortController();
    if (!document.hidden && !this.signal.aborted) this.follow(this.stop.signal);
  }

  async follow(signal) {
    const decoder = new TextDecoder();
    let offset = null;
    [this.text, this.isCut] = ["", false];
    while (!signal.aborted) {
      try {
        this.report("Live");
        const place = offset === null ? { tail: TAIL_BYTES } : { offset };
        const response = await request(this.path, { query: { ...this.source, ...place, follow: true }, signal });
        const start = Number(response.headers.get("XCE-Offset"));
        if (start !== offset) [this.text, this.isCut] = ["", start > 0];
        offset = start;
        this.append("");
        for await (const chunk of chunks(response)) {
          offset += chunk.length;
          this.append(decoder.decode(chunk, { stream: true }));
        }
        return this.report("Complete");
      } catch (error) {
        if (signal.aborted) return;
        this.report(error instanceof ApiError ? error.message : "Reconnecting");
        // A 409 means that the worker is away, which is worth a retry.
        if (error.status < 500 && error.status !== 409) return;
        await pause(RETRY_PAUSE);
      }
    }
  }

  append(text) {
    this.isCut ||= this.text.length + text.length > TAIL_BYTES;
    this.text = (this.text + text).slice(-TAIL_BYTES);
    this.frame ??= requestAnimationFrame(() => {
      const { screen } = this;
      const isAtEnd = screen.scrollTop + screen.clientHeight >= screen.scrollHeight - 20;
      const [shown, wanted] = [screen.textContent, readable(this.text)];
      // Appending, unlike replacing, keeps the user's selection.
      if (wanted.startsWith(shown)) screen.append(wanted.slice(shown.length));
      else screen.textContent = wanted;
      if (isAtEnd) screen.scrollTop = screen.scrollHeight;
      this.frame = null;
      this.renderHeader();
    });
  }

  report(status) {
    this.status = status;
    this.renderHeader();
  }

  async download() {
    try {
      const blob = await (await request(this.path, { query: this.source })).blob();
      const address = URL.createObjectURL(blob);
      h("a", { href: address, download: `xce-${this.path.split("/")[1]}.log` }).click();
      URL.revokeObjectURL(address);
    } catch (error) {
      toast(error.message, "failed");
    }
  }

  renderHeader() {
    const { job, source } = this;
    const members = job.attempts.at(-1)?.members ?? [];
    const onchange = ({ target }) => this.restart({ member: Number(target.value) });
    patch(
      this.header,
      h("h2", "Log"),
      h("span.muted", { role: "status" }, this.status, this.isCut && `, the last ${size(TAIL_BYTES)}`),
      job.elastic && members.length > 1 &&
        h("select", { "aria-label": "Member", onchange }, members.map((it) => h("option", { value: it.member }, `Member ${it.member} on ${it.host}`))),
      job.stderr !== job.stdout &&
        choice("Stream", [[false, "stdout"], [true, "stderr"]], source.stderr, (stderr) => this.restart({ stderr })),
      h("button", { onclick: () => this.download() }, "Download"),
    );
  }
}
