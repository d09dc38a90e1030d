// Signing in, the bar at the top, keys, and which view the address asks for.

import { ask } from "./actions.js";
import { get, pause, session } from "./api.js";
import { h, patch } from "./dom.js";
import { flow } from "./flow.js";
import { clock } from "./format.js";
import { hosts } from "./hosts.js";
import { job } from "./job.js";
import { jobs } from "./jobs.js";
import { NO_CONNECTION, NO_CONTROLLER, live, stayConnected } from "./live.js";
import { overview } from "./overview.js";
import { usage } from "./usage.js";
import { href, table } from "./widgets.js";

const TABS = [["", "Overview", overview], ["jobs", "Jobs", jobs], ["hosts", "Hosts", hosts], ["usage", "Usage", usage]];
const BY_ID = new Map([["jobs", job], ["flows", flow]]);
const KEYS = [
  ["1 to 4", "Overview, jobs, hosts, usage"],
  ["/", "Search"],
  ["↓ ↑ or j k", "Move through the jobs; Enter opens one"],
  ["x or Space", "Select a job, for the buttons below the list"],
  ["Tab", "The next link or button"],
  ["t", "Light or dark"],
  ["?", "These keys"],
];
const THEME = "xce-theme";

const [bar, outage, main] = ["bar", "outage", "view"].map((id) => document.getElementById(id));
let [view, connection, section] = [new AbortController(), new AbortController(), ""];

function route() {
  const token = location.hash.match(/^#token=(.*)/)?.[1];
  if (token) {
    // The token is taken out of the address bar and the history, where others could see it.
    history.replaceState(null, "", "#/");
    return signIn(token);
  }
  if (!session.claims) return;
  const [path, search] = location.hash.slice(2).split("?");
  const [name, id] = path.split("/");
  const [, title, plain] = TABS.find(([tab]) => tab === name) ?? TABS[0];
  const detail = /^[\d_]+$/.test(id) && BY_ID.get(name);
  section = name === "flows" ? "jobs" : name;
  document.title = `${detail ? `${name === "flows" ? "Run" : "Job"} ${id}` : title} · XCE`;
  const remember = (query) => history.replaceState(null, "", href(path, query));
  (detail || plain)(freshView(), { id, query: new URLSearchParams(search), signal: view.signal, remember });
  main.focus({ preventScroll: true });
  renderFrame();
}

function freshView() {
  view.abort();
  view = new AbortController();
  const root = h("div.stack");
  main.replaceChildren(root);
  window.scrollTo(0, 0);
  return root;
}

async function signIn(token) {
  if (token) session.begin(token);
  if (!session.hasToken()) return signOut();
  connection.abort();
  const { signal } = (connection = new AbortController());
  while (!signal.aborted) {
    try {
      session.claims = await get("token", {}, signal);
      live.problem = null;
      stayConnected(signal);
      return route();
    } catch (error) {
      if (signal.aborted) return;
      live.problem = error.status ? NO_CONTROLLER : NO_CONNECTION;
      renderFrame();
      await pause(1000);
    }
  }
}

function signOut(why) {
  connection.abort();
  session.end();
  [session.claims, live.problem] = [null, null];
  const input = h("input", { type: "password", "aria-label": "Token", placeholder: "xce1_…", required: true });
  const onsubmit = (event) => {
    event.preventDefault();
    signIn(input.value.split("#token=").at(-1));
  };
  freshView().append(
    h(
      "form.card.welcome",
      { onsubmit },
      h("h1", "Sign in"),
      why && h("p.notice", { "data-state": "failed" }, why),
      h("p", "Run ", h("code", "xcectl web"), " and open the link that it prints, or paste a token here."),
      h("div.inline", input, h("button.primary", "Sign in")),
    ),
  );
  input.focus();
  renderFrame();
}

function setTheme(theme) {
  document.documentElement.style.colorScheme = theme ?? "";
}

function toggleTheme() {
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const theme = (localStorage.getItem(THEME) ?? system) === "dark" ? "light" : "dark";
  if (theme === system) localStorage.removeItem(THEME);
  else localStorage.setItem(THEME, theme);
  setTheme(localStorage.getItem(THEME));
}

const showKeys = () => ask("Keys", table(["Key", "Does"], KEYS, ([key, does]) => [h("kbd", key), does]));

function renderFrame() {
  const { claims } = session;
  const tab = ([path, title]) => h("a", { key: path, href: href(path), "aria-current": path === section && "page" }, title);
  patch(
    bar,
    h("a.brand", { href: href("") }, h("img", { src: "icon.svg", alt: "" }), "XCE"),
    claims && h("nav", TABS.map(tab)),
    h(
      "div.inline.end",
      claims && h("span.key", { key: "link", "data-state": live.problem ? "failed" : "done" }, live.problem ? "Offline" : "Live"),
      claims && h("span.muted", { key: "user" }, claims.user, claims.admin && " (admin)"),
      h("button", { key: "theme", onclick: toggleTheme }, "Theme"),
      h("button", { key: "keys", onclick: showKeys }, "Keys"),
      claims && h("button", { key: "out", onclick: () => signOut() }, "Sign out"),
    ),
  );
  patch(outage, live.problem && `${live.problem} Trying again${live.tick ? `; what you see is from ${clock(live.tick.at)}` : ""}.`);
  main.classList.toggle("stale", Boolean(live.problem));
}

function search() {
  if (!main.querySelector("[type=search]")) {
    history.pushState(null, "", href("jobs"));
    route();
  }
  main.querySelector("[type=search]")?.select();
}

function onKey(event) {
  if (event.key === "Escape" && event.target.matches("[type=search]") && !event.target.value) return main.focus();
  if (event.ctrlKey || event.metaKey || event.altKey || event.target.closest("input, select, dialog")) return;
  const tab = /^\d$/.test(event.key) && TABS[event.key - 1];
  const firstJob = !event.defaultPrevented && main.querySelector(".listing [data-place] a");
  const intoList = firstJob && (() => firstJob.focus());
  const action = tab ? () => (location.hash = href(tab[0])) : { "/": search, t: toggleTheme, "?": showKeys, j: intoList, ArrowDown: intoList }[event.key];
  if (!action) return;
  event.preventDefault();
  action();
}

setTheme(localStorage.getItem(THEME));
window.addEventListener("hashchange", route);
document.addEventListener("keydown", onKey);
session.addEventListener("refused", (event) => signOut(event.detail));
live.addEventListener("change", renderFrame);
renderFrame();
if (location.hash.startsWith("#token=")) route();
else signIn();
