// Hosts, as a map of their slots.

import { hostButtons } from "./actions.js";
import { h, patch } from "./dom.js";
import { counted, number, size } from "./format.js";
import { live, onLive } from "./live.js";
import { choice, empty, href, jobLink, meter, pager, pill } from "./widgets.js";

const HOSTS_PER_PAGE = 60;
/** The limit on a host's squares. On a larger host each square stands for several CPUs. */
const MOST_SQUARES = 256;
const JOBS_LISTED = 6;

const HUES = [255, 60, 150, 330, 200, 25, 110, 295];

/** Gives each key the hue that is least in use, and keeps it for as long as the key stays. */
function shareHues(before, keys) {
  const hues = new Map(keys.filter((key) => before.has(key)).map((key) => [key, before.get(key)]));
  const uses = new Map(HUES.map((hue) => [hue, 0]));
  const use = (hue) => uses.set(hue, uses.get(hue) + 1);
  for (const hue of hues.values()) use(hue);
  for (const key of new Set(keys.filter((it) => !hues.has(it)))) {
    hues.set(key, HUES.reduce((best, hue) => (uses.get(hue) < uses.get(best) ? hue : best)));
    use(hues.get(key));
  }
  return hues;
}

export function hosts(root, { query, signal, remember }) {
  let [search, colour, first] = [query.get("search") ?? "", query.get("colour") ?? "", 0];
  let hues = new Map();
  const owner = (slots) => (colour === "user" ? slots.user : slots.id);
  const hue = (slots) => `--hue: ${hues.get(owner(slots))}`;

  function change(edit) {
    edit();
    remember({ search, colour });
    render();
  }

  /** A square for each unit of `field`, in the colour of the job that holds it. */
  function squares(host, holders, field, unit) {
    const each = Math.ceil(host[field] / MOST_SQUARES);
    const all = Array.from({ length: Math.ceil(host[field] / each) }, () => h("i", { title: "free" }));
    let taken = 0;
    for (const slots of holders.filter((it) => it[field] > 0)) {
      const title = `${slots.id} ${slots.name} (${slots.user}): ${counted(slots[field], unit)}`;
      const end = Math.min(all.length, Math.ceil((taken + slots[field]) / each));
      for (let place = Math.floor(taken / each); place < end; place += 1) {
        all[place] = h("a", { href: href(`jobs/${slots.id}`), title, tabindex: -1, style: hue(slots) });
      }
      taken += slots[field];
    }
    const label = `${number(host[`${field}_used`])} of ${counted(host[field], unit)}`;
    return host[field] > 0 && h("div.resource", h("span.muted", label), h(`div.slots.${field}`, { "aria-hidden": "true" }, all));
  }

  function hostCard(host) {
    const holders = live.slots.filter((slots) => slots.host === host.name);
    const holder = (slots) =>
      h("p.line", { key: slots.id }, h("i.swatch", { style: hue(slots) }),
        jobLink(slots, h("span.muted", `${slots.id} `), slots.name), h("span.muted", slots.user));
    return h(
      "section.card.host",
      { key: host.name, "aria-label": host.name, "data-host": host.state },
      h("header", h("h2", host.name), pill(host.state), h("span.buttons", hostButtons(host))),
      host.reason && h("p.muted", host.reason),
      squares(host, holders, "cpus", "CPU"),
      squares(inService(host), holders, "gpus", "GPU"),
      failedGpus(host).map((gpu) => h("p.muted", `GPU ${gpu.id} is out of service: ${gpu.reason}`)),
      h("div.resource", h("span.muted", `${size(host.mem_used)} of ${size(host.mem)}`), meter(host.mem_used / host.mem)),
      h("div", holders.slice(0, JOBS_LISTED).map(holder)),
      holders.length > JOBS_LISTED && h("p.muted", `and ${counted(holders.length - JOBS_LISTED, "more job")}`),
      h("p.labels", labels(host).map((label) => h("code", label))),
    );
  }

  function render() {
    hues = shareHues(hues, live.slots.map(owner));
    const matches = (host) => [host.name, host.state, ...labels(host)].join(" ").toLowerCase().includes(search.toLowerCase());
    const found = live.hosts.filter(matches);
    const last = Math.min(found.length, first + HOSTS_PER_PAGE);
    const turn = (by) => () => change(() => (first += by * HOSTS_PER_PAGE));
    const oninput = (event) => change(() => ([search, first] = [event.target.value, 0]));
    patch(
      root,
      h(
        "div.toolbar",
        h("h1", "Hosts"),
        h("input", { type: "search", value: search, placeholder: "Name, state or label", "aria-label": "Search hosts", oninput }),
        choice("Colour", [["", "By job"], ["user", "By user"]], colour, (it) => change(() => (colour = it))),
        found.length > HOSTS_PER_PAGE &&
          pager(first > 0 && turn(-1), last < found.length && turn(1), `${first + 1} to ${last} of ${number(found.length)}`),
      ),
      found.length ? h("div.hosts", found.slice(first, last).map(hostCard)) : empty("No host matches."),
    );
  }
  onLive(signal, render);
}

const failedGpus = (host) => host.gpu_devices.filter((gpu) => gpu.state === "failed");

/** The host, with only the GPUs that jobs can get counted. */
export const inService = (host) => ({ ...host, gpus: host.gpus - failedGpus(host).length });

const labels = (host) => Object.entries(host.labels).map(([key, value]) => `${key}=${value}`);
