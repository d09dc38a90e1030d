// What a job uses, against what it asked for.

import { get, pause, session } from "./api.js";
import { h } from "./dom.js";
import { counted, elapsed, number, percent, size, span, sum } from "./format.js";
import { live } from "./live.js";
import { card, meter } from "./widgets.js";

const SAMPLE_PAUSE = 3000;

function gauge(label, text, share, isLimit) {
  const heading = h("span.inline", h("b", label), h("span.muted.end", text));
  return h("div.resource", { key: label }, heading, meter(share, isLimit && share > 0.9 ? "failed" : "running"));
}

function against(label, used, limit, show) {
  const text = limit ? `${show(used)} of ${show(limit)}, ${percent(used / limit)}` : `${show(used)}, with no limit`;
  return gauge(label, text, limit && used / limit, true);
}

function cpuGauge(label, busy, cpus) {
  return gauge(label, `${number(busy)} of ${counted(cpus, "CPU")}, ${percent(busy / cpus)}`, busy / cpus);
}

export class UsageGauges {
  /** The worker's last two measurements, while the job runs. */
  samples = [];
  isFollowing = false;

  constructor(id, signal, changed) {
    Object.assign(this, { id, signal, changed });
  }

  /** Takes the job as it is now, and measures it for as long as it runs. */
  async follow(job) {
    if (job.attempt !== this.job?.attempt) this.samples = [];
    this.job = job;
    if (this.isFollowing || job.counts || !session.owns(job)) return;
    this.isFollowing = true;
    while (["running", "suspended"].includes(this.job.state) && !this.signal.aborted) {
      const sample = !document.hidden && (await get(`jobs/${this.id}/usage`, {}, AbortSignal.any([this.signal, AbortSignal.timeout(SAMPLE_PAUSE)])).catch(() => null));
      this.samples = sample ? [...this.samples.slice(-1), sample] : [];
      this.changed();
      await pause(SAMPLE_PAUSE);
    }
    [this.samples, this.isFollowing] = [[], false];
  }

  card(job) {
    const attempt = job.attempts.at(-1);
    const isRunning = attempt?.ended_at === null;
    const measured = job.attempts.findLast((it) => it.run_time > 0);
    const [note, gauges] = isRunning ? this.present(job, attempt) : measured ? past(job, measured) : [];
    return card("Use against request", note && h("span.muted", note), gauges ?? h("p.muted", "It has not run."));
  }

  present(job, attempt) {
    const [last, before] = this.samples.toReversed();
    const time = against("Time", last && !job.elastic ? last.run_time : (elapsed(job) ?? 0), job.time_limit, span);
    if (!last) return [null, time];
    const member = attempt.members.find((it) => !it.reason);
    const cpus = member?.cpus ?? job.cpus;
    const since = before?.run_time < last.run_time ? before : { cpu_time: 0, run_time: 0 };
    const busy = Math.max(0, last.cpu_time - since.cpu_time) / (last.run_time - since.run_time) || 0;
    const memory = against("Memory now", last.mem, job.mem && (job.mem * cpus) / job.cpus, size);
    return [member && `on ${member.host}`, [time, cpuGauge("CPU now", job.state === "running" ? busy : 0, cpus), memory, gpusNow(job)]];
  }
}

/** A device's reading takes in every job that shares it. */
function gpusNow(job) {
  const attempt = job.attempts.at(-1);
  const parts = attempt.members.length > 0 ? attempt.members.filter((it) => !it.reason) : [attempt];
  const devicesOf = (part) => live.hosts?.find((host) => host.name === part.host)?.gpu_devices.filter((gpu) => part.gpus.includes(gpu.id)) ?? [];
  const measured = parts.flatMap(devicesOf).filter((gpu) => gpu.utilisation !== null);
  const busy = sum(measured, (gpu) => gpu.utilisation) / measured.length;
  return measured.length > 0 && gauge("GPU now", `${percent(busy)} busy${job.gpus < 1 ? ", with the jobs that share it" : ""}`, busy);
}

function past(job, attempt) {
  const { members, run_time: time } = attempt;
  const cpus = members.length ? sum(members, (it) => it.cpus * it.run_time) / time : attempt.cpus;
  const gauges = [
    against("Time", time, job.time_limit, span),
    cpuGauge("CPU on average", attempt.cpu_time / time, cpus),
    against("Peak memory", attempt.peak_mem, attempt.mem, size),
    attempt.gpu_utilisation !== null && gauge("GPU on average", `${percent(attempt.gpu_utilisation)} busy, ${size(attempt.gpu_peak_mem)} at most`, attempt.gpu_utilisation),
  ];
  return [job.attempt > 1 && `attempt ${attempt.attempt}`, gauges];
}
