// Hosts, as a map of their slots.

import { hostButtons } from "./actions.js";
import { h, patch } from "./dom.js";
import { live, onLive } from "./live.js";
import { Palette, cpuSquares, gpuTiles, labels, memory, slotsOn, stateOf, troubles } from "./slots.js";
import { choice, empty, hostLink, hostPath, more, paged, pill, settings } from "./widgets.js";

const HOSTS_PER_PAGE = 60;
const JOBS_LISTED = 6;

export function hosts(root, place) {
  const [chosen, change] = settings(place, ["search", "show", "colour", "page"], render);
  const palette = new Palette();

  function hostCard(host) {
    const slots = slotsOn(host);
    return h(
      "section.card.host",
      { key: host.name, "aria-label": host.name, "data-host": stateOf(host) },
      h("header", h("h2", hostLink(host.name)), pill(stateOf(host)), h("span.buttons", hostButtons(host))),
      troubles(host).map((text) => h("p.trouble", text)),
      cpuSquares(host, slots, palette),
      memory(host),
      gpuTiles(host, slots, palette),
      slots.length > 0 && h("div", slots.slice(0, JOBS_LISTED).map((slot) => h("p.line", { key: slot.id }, palette.holder(slot), h("span.muted", slot.user)))),
      more(slots.length - JOBS_LISTED, "jobs", hostPath(host.name)),
      h("p.labels", labels(host).map((label) => h("code", label))),
    );
  }

  function matches(host) {
    const words = [host.name, stateOf(host), ...labels(host), ...host.gpu_devices.map((gpu) => gpu.model)];
    const isShown = chosen.show === "troubled" ? troubles(host).length > 0 : chosen.show !== "gpus" || host.gpus > 0;
    return isShown && words.join(" ").toLowerCase().includes(chosen.search.trim().toLowerCase());
  }

  function render() {
    palette.share(live.slots, chosen.colour === "user");
    const [shown, pages] = paged(live.hosts.filter(matches), chosen.page, HOSTS_PER_PAGE, (page) => change({ page }));
    const oninput = ({ target }) => change({ search: target.value, page: "" });
    patch(
      root,
      h(
        "div.toolbar",
        h("h1", "Hosts"),
        h("input", { type: "search", value: chosen.search, placeholder: "Name, state, label or GPU model", "aria-label": "Search hosts", oninput }),
        choice("Show", [["", "All"], ["gpus", "With GPUs"], ["troubled", "Out or reserved"]], chosen.show, (show) => change({ show, page: "" })),
        choice("Colour", [["", "By job"], ["user", "By user"]], chosen.colour, (colour) => change({ colour })),
        pages,
      ),
      shown.length ? h("div.hosts", shown.map(hostCard)) : empty(live.hosts.length ? "No host matches." : "No worker has joined."),
    );
  }
  onLive(place.signal, render);
}
