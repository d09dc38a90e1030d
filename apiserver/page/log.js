// A job's output, followed as it is written.

import { chunks, pause, request } from "./api.js";
import { toast } from "./dialogs.js";
import { h, patch } from "./dom.js";
import { capital, hasEnded, isWaiting } from "./format.js";
import { isUp, live } from "./live.js";
import { Screen, TAIL } from "./screen.js";
import { choice, download } from "./widgets.js";

const RETRY_PAUSE = 2000;
/** Nobody can read more than this in a second, so beyond it the log skips to its end. */
const MOST_PER_SECOND = 4 * TAIL;

export class Log {
  header = h("header");
  screen = new Screen(() => this.renderHeader());
  element = h("section.card", { "aria-label": "Log", hidden: true }, this.header, this.screen.element);
  source = { stderr: false, member: undefined };
  hasChosenStream = false;
  stop = new AbortController();
  /** The reader has reached the end or has been refused, and waits for the job to run again. */
  isOver = true;
  status = null;

  constructor(id, signal) {
    Object.assign(this, { id, signal, path: `jobs/${id}/logs` });
    signal.addEventListener("abort", () => this.stop.abort());
    // As for the live stream, a hidden tab gives up its connection.
    document.addEventListener("visibilitychange", () => this.reconnect(), { signal });
  }

  /** Shows the log of the job as it is now. A failed job opens on its errors. */
  show(job) {
    const before = this.job;
    [this.job, this.element.hidden] = [job, false];
    const isRerun = before && (job.attempt > before.attempt || (hasEnded(before) && !hasEnded(job)));
    const hasJustFailed = job.state === "failed" && before?.state !== "failed" && this.screen.isEmpty;
    const prefersErrors = job.stderr && job.stderr !== job.stdout && (job.state === "failed" || !job.stdout);
    const stderr = this.hasChosenStream ? this.source.stderr : Boolean(prefersErrors);
    const switches = stderr !== this.source.stderr && (isRerun || hasJustFailed);
    if (!before || switches || (isRerun && this.isOver)) this.restart({ stderr });
    // After an outage the old connection may be dead without saying so.
    else if (this.connectedAt !== live.connectedAt) this.reconnect();
    this.renderHeader();
  }

  restart(change) {
    Object.assign(this.source, change);
    [this.offset, this.isOver, this.decoder] = [null, false, new TextDecoder()];
    this.screen.clear();
    this.reconnect();
  }

  reconnect() {
    this.stop.abort();
    [this.stop, this.connectedAt] = [new AbortController(), live.connectedAt];
    if (!this.isOver && !document.hidden && !this.signal.aborted) this.follow(this.stop.signal);
  }

  async follow(signal) {
    let isHostAway = false;
    this.report("Connecting");
    while (!signal.aborted) {
      try {
        const isWhole = await this.read(signal, !isHostAway);
        if (isWhole && !isHostAway) return this.finish("Complete");
        await pause(isHostAway ? RETRY_PAUSE : 1000);
        isHostAway = false;
      } catch (error) {
        if (signal.aborted) return;
        // A 409 means that the worker is away. The file may still be found, though not followed.
        isHostAway = error.status === 409 && !isHostAway;
        if (isHostAway) continue;
        if (error.isFinal && error.status !== 409) return this.finish(capital(error.message));
        this.report(error.isFinal ? capital(error.message) : "Reconnecting");
        await pause(RETRY_PAUSE);
      }
    }
  }

  /** Reads from where the last read stopped. Resolves to false if it gave up on a flood of output. */
  async read(signal, follow) {
    const [own, place] = [new AbortController(), this.offset === null ? { tail: TAIL } : { offset: this.offset }];
    const query = { ...this.source, ...place, follow };
    const response = await request(this.path, { query, signal: AbortSignal.any([signal, own.signal]) });
    const start = Number(response.headers.get("XCE-Offset"));
    if (start !== (this.offset ?? 0)) this.screen.skip(start > 0);
    this.offset = start;
    this.report(follow ? "Live" : "As found elsewhere");
    let recent = { since: performance.now(), bytes: 0 };
    for await (const chunk of chunks(response)) {
      signal.throwIfAborted();
      this.offset += chunk.length;
      this.screen.write(this.decoder.decode(chunk, { stream: true }));
      if (performance.now() - recent.since > 1000) recent = { since: performance.now(), bytes: 0 };
      recent.bytes += chunk.length;
      if (recent.bytes > MOST_PER_SECOND) {
        own.abort();
        this.offset = null;
        return false;
      }
    }
    return true;
  }

  finish(status) {
    this.isOver = true;
    const foundNoErrors = this.source.stderr && !this.hasChosenStream && this.job.stdout && this.screen.isEmpty;
    if (foundNoErrors) this.restart({ stderr: false });
    else this.report(status);
  }

  report(status) {
    this.status = status;
    this.renderHeader();
  }

  /** An open stream is live only while something can come through it. */
  describe() {
    const away = live.hosts?.find((host) => host.name === this.job.hosts[0] && !isUp(host));
    if (this.status !== "Live" || hasEnded(this.job)) return this.status === "Live" ? "Reading" : this.status;
    if (live.problem) return "Reconnecting";
    if (away) return `No word from ${away.name}`;
    return isWaiting(this.job) ? "From earlier attempts, while the job waits" : "Live";
  }

  renderHeader() {
    const { job, source, screen } = this;
    const members = job.attempts.at(-1)?.members ?? [];
    const onchange = ({ target }) => this.restart({ member: Number(target.value) });
    const chooseStream = (stderr) => {
      this.hasChosenStream = true;
      this.restart({ stderr });
    };
    const save = () => download(`xce-${this.id}.log`, this.path, source).catch((error) => toast(capital(error.message), "failed"));
    const notes = [screen.isPaused ? "Paused while you read" : this.describe(), screen.isCut && "the start is left out", job.attempt > 1 && !isWaiting(job) && "with earlier attempts"];
    patch(
      this.header,
      h("h2", "Log"),
      h("span.muted", { role: "status" }, notes.filter(Boolean).join("; ")),
      screen.isPaused && h("button", { key: "end", onclick: () => screen.goToEnd() }, "Go to the end"),
      job.elastic && members.length > 1 &&
        h("select", { "aria-label": "Member", onchange }, members.map((it) => h("option", { value: it.member }, `Member ${it.member} on ${it.host}`))),
      job.stdout && job.stderr && job.stderr !== job.stdout && choice("Stream", [[false, "stdout"], [true, "stderr"]], source.stderr, chooseStream),
      h("button", { key: "save", onclick: save }, "Download"),
    );
  }
}
