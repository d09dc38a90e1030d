// One host: why it is out, what it has, its jobs and its reservations.

import { endButton, hostButtons, reserveButton } from "./actions.js";
import { h, patch } from "./dom.js";
import { date, moment, number, size, sum } from "./format.js";
import { live, onLive } from "./live.js";
import { Palette, amount, cpuSquares, gpuTiles, labels, memory, reservationsOf, reservedFor, slotsOn, stateOf, troubles } from "./slots.js";
import { card, empty, facts, href, meter, notice, paged, pill, settings, table } from "./widgets.js";

const JOBS_PER_PAGE = 50;

export function host(root, place) {
  const [chosen, change] = settings(place, ["page"], render);
  const palette = new Palette();

  function jobs(shown, slots) {
    const [rows, pages] = paged(slots, chosen.page, JOBS_PER_PAGE, (page) => change({ page }));
    const gpusOf = (slot) => shown.gpu_devices.filter((gpu) => gpu.jobs.includes(slot.id)).map((gpu) => gpu.id).join(", ");
    const cells = (slot) => [palette.holder(slot), slot.user, number(slot.cpus), gpusOf(slot)];
    const isCut = sum(slots, (slot) => slot.cpus) < shown.cpus_used;
    const content = rows.length ? table(["Job", "User", "#CPUs", "#On GPUs"], rows, cells, (slot) => slot.id) : !isCut && empty("No job runs here.");
    return card("Jobs", pages, content, isCut && h("p.muted", "Some of its CPUs are held by jobs that are not listed."));
  }

  function render() {
    const shown = live.hosts.find((it) => it.name === place.id);
    if (!shown) return patch(root, empty(`There is no host ${place.id}. `, h("a", { href: href("hosts") }, "See all hosts")));
    const [slots, state] = [slotsOn(shown), stateOf(shown)];
    palette.share(slots, false);
    const counts = Object.entries(shown.resources).map(([name, count]) => [name, shown.resources_used[name] ?? 0, count]);
    const resources = card(
      "Resources",
      null,
      cpuSquares(shown, slots, palette),
      memory(shown),
      shown.disk > 0 && amount(`${size(shown.disk_used)} of ${size(shown.disk)} of scratch space`, meter(shown.disk_used / shown.disk)),
      counts.map(([name, used, count]) => amount(`${number(used)} of ${number(count)} ${name}`, meter(used / count))),
      gpuTiles(shown, slots, palette),
    );
    patch(
      root,
      h("div.toolbar", h("h1", h("span.muted", "Host "), shown.name), pill(state), h("span.buttons", hostButtons(shown))),
      troubles(shown).length > 0 && notice(state === "ok" ? "pending" : state, troubles(shown).map((text) => h("p", text))),
      h("div.pair.uneven", { "data-host": state }, h("div.stack", resources, jobs(shown, slots)), h("div.stack", reservations(shown), details(shown))),
    );
  }
  onLive(place.signal, render);
}

function reservations(host) {
  const entry = (it) =>
    h("div", { key: it.name }, h("p.inline", h("b", it.name), `for ${reservedFor(it)}`, h("span.buttons", endButton(it))), h("p.muted", `${moment(it.start)} to ${moment(it.end)}`));
  const own = reservationsOf(host);
  return card("Reservations", reserveButton(host, live.reservations), own.length ? own.map(entry) : h("p.muted", "It has none."));
}

function details(host) {
  const rows = {
    State: `${host.state} since ${date(host.since)}`,
    Worker: host.version,
    Limits: host.containment === "cgroup" ? "enforced by cgroups" : "enforced by sampling",
    GPUs: host.gpu_confinement && `confinement: ${host.gpu_confinement}`,
    "Only for": host.only_user,
    Types: Object.keys(host.types).join(", "),
    Labels: labels(host).length > 0 && h("p.labels", labels(host).map((label) => h("code", label))),
  };
  return card("Details", null, facts(rows));
}
