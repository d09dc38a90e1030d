// Drawing what a host has, and who holds it.

import { h } from "./dom.js";
import { ago, counted, date, localised, moment, number, percent, size } from "./format.js";
import { live, now } from "./live.js";
import { href, jobLink, meter } from "./widgets.js";

/** The limit on a host's squares. On a larger host each square stands for several CPUs. */
const MOST_SQUARES = 256;
const HUES = [255, 60, 150, 330, 200, 25, 110, 295];

/** A colour for each job, or for each user. */
export class Palette {
  hues = new Map();

  /** Gives each owner the hue that is least in use, and keeps it for as long as the owner stays. */
  share(slots, byUser) {
    this.ownerOf = (slot) => (byUser ? slot.user : slot.id);
    const owners = new Set(slots.map(this.ownerOf));
    this.hues = new Map([...this.hues].filter(([owner]) => owners.has(owner)));
    const uses = new Map(HUES.map((hue) => [hue, 0]));
    const use = (hue) => uses.set(hue, uses.get(hue) + 1);
    for (const hue of this.hues.values()) use(hue);
    for (const owner of [...owners].filter((it) => !this.hues.has(it))) {
      this.hues.set(owner, HUES.reduce((best, hue) => (uses.get(hue) < uses.get(best) ? hue : best)));
      use(this.hues.get(owner));
    }
  }

  style(slot) {
    return `--hue: ${this.hues.get(this.ownerOf(slot)) ?? HUES[0]}`;
  }

  /** A link to a slot's job, behind its colour. */
  holder(slot) {
    return h("span.holder", { key: slot.id }, h("i.swatch", { style: this.style(slot) }), jobLink(slot, h("span.muted", `${slot.id} `), slot.name));
  }
}

export const slotsOn = (host) => live.slots.filter((slot) => slot.host === host.name);
export const reservationsOf = (host) => live.reservations.filter((it) => host.reservations.includes(it.name));
export const hasBegun = (reservation) => Date.parse(reservation.start) <= now();
export const reservedFor = ({ users }) => (users.length ? users.join(", ") : "maintenance");
export const labels = (host) => Object.entries(host.labels).map(([key, value]) => `${key}=${value}`);
export const failedGpus = (host) => host.gpu_devices.filter((gpu) => gpu.state === "failed");

/** The host's state, in which a reservation that has begun counts too. */
export const stateOf = (host) => (host.state === "ok" && reservationsOf(host).some(hasBegun) ? "reserved" : host.state);

/** Why and since when the host is out, if it is. */
export function absence(host) {
  const since = `since ${date(host.since)} (${ago(host.since)})`;
  const reason = localised(host.reason);
  if (host.state === "ok") return null;
  if (host.state === "unavail" && reason?.startsWith("has been silent")) return `Its worker ${reason}`;
  const what = { closed: "Closed", draining: "Draining", unavail: "Its worker has been silent", gone: "Its worker has been gone" }[host.state];
  return `${what} ${since}${reason ? `: ${reason}` : ""}`;
}

/** All that keeps jobs off the host or a part of it, now or soon, in a sentence each. */
export function troubles(host) {
  const reserved = (it) => `Reserved for ${reservedFor(it)} ${hasBegun(it) ? "" : `from ${moment(it.start)} `}until ${moment(it.end)}`;
  return [
    absence(host),
    ...reservationsOf(host).map(reserved),
    host.gpu_failure && `Its GPUs cannot be reached: ${host.gpu_failure}`,
    ...failedGpus(host).map((gpu) => `GPU ${gpu.id} is out of service: ${gpu.reason}`),
  ].filter(Boolean);
}

export const amount = (text, drawing) => h("div.resource", h("span.muted", text), drawing);
export const memory = (host) => amount(`${size(host.mem_used)} of ${size(host.mem)} of memory`, meter(host.mem_used / host.mem));

/** A square for each CPU, in the colour of a job that holds it. The squares show how many, and not which. */
export function cpuSquares(host, slots, palette) {
  const each = Math.ceil(host.cpus / MOST_SQUARES);
  // The list of slots has a limit, beyond which a CPU is only known to be taken.
  const blank = (_, place) => (place * each < host.cpus_used ? h("i.taken", { title: "in use" }) : h("i"));
  const all = Array.from({ length: Math.ceil(host.cpus / each) }, blank);
  let taken = 0;
  for (const slot of slots) {
    const title = `${slot.id} ${slot.name} (${slot.user}): ${counted(slot.cpus, "CPU")}`;
    const end = Math.min(all.length, Math.ceil((taken + slot.cpus) / each));
    for (let place = Math.floor(taken / each); place < end; place += 1) {
      all[place] = h("a", { href: href(`jobs/${slot.id}`), title, tabindex: -1, style: palette.style(slot) });
    }
    taken += slot.cpus;
  }
  const label = `${number(host.cpus_used)} of ${counted(host.cpus, "CPU")}${each > 1 ? `, ${each} to a square` : ""}`;
  return amount(label, h("div.slots", { "aria-hidden": "true" }, all));
}

/** A tile for each GPU, with its number, model, health, use and holders. */
export function gpuTiles(host, slots, palette) {
  function tile(gpu) {
    const state = gpu.state === "free" && stateOf(host) === "reserved" ? "reserved" : gpu.state;
    const holders = [...new Set(gpu.jobs)].map((id) => slots.find((slot) => slot.id === id) ?? { id, name: "" });
    const isMeasured = gpu.utilisation !== null && state !== "failed";
    const memoryUse = gpu.mem && (gpu.mem_used === null ? size(gpu.mem) : `${size(gpu.mem_used)} of ${size(gpu.mem)}`);
    return h(
      "div.gpu",
      { key: gpu.id, role: "group", "aria-label": `GPU ${gpu.id}`, "data-state": state, title: [gpu.model, gpu.uuid, gpu.reason].filter(Boolean).join("\n") },
      h("span.line", h("b", gpu.id), h("span.muted", gpu.model?.replace(/^(NVIDIA|AMD) /, "") ?? "GPU")),
      h("small.inline", h("span.key", { "data-state": state }, state === "shared" ? `${percent(gpu.held)} held` : state), isMeasured && h("span.end", `${percent(gpu.utilisation)} busy`)),
      isMeasured && meter(gpu.utilisation),
      memoryUse && h("small.muted.memory", memoryUse),
      holders.map((slot) => palette.holder(slot)),
    );
  }
  const label = `${number(host.gpus_used)} of ${counted(host.gpus - failedGpus(host).length, "GPU")}`;
  return host.gpus > 0 && amount(label, h("div.gpus", host.gpu_devices.map(tile)));
}
