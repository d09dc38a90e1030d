// Signing in, the bar at the top, keys, and which view the address asks for.

import { accounts } from "./accounts.js";
import { pause, request, session } from "./api.js";
import { closeDialogs, tell, toast } from "./dialogs.js";
import { h, patch } from "./dom.js";
import { flow } from "./flow.js";
import { moment } from "./format.js";
import { host } from "./host.js";
import { hosts } from "./hosts.js";
import { job } from "./job.js";
import { jobs } from "./jobs.js";
import { NO_CONNECTION, NO_CONTROLLER, announce, freshness, live, stayConnected } from "./live.js";
import { overview } from "./overview.js";
import { enterPlace, forgetPlaces } from "./place.js";
import { submit } from "./submit.js";
import { usage } from "./usage.js";
import { href, table } from "./widgets.js";

const TABS = [["", "Overview"], ["jobs", "Jobs"], ["hosts", "Hosts"], ["usage", "Usage"], ["accounts", "Accounts"]];
/** Each view's path, its tab, its title and its function. A group in the path is the view's `id`. */
const VIEWS = [
  [/^jobs$/, "jobs", "Jobs", jobs],
  [/^jobs\/([\d_]+)$/, "jobs", "Job", job],
  [/^jobs\/([\d_]+)\/again$/, "jobs", "Run again: job", submit],
  [/^flows\/(\d+)$/, "jobs", "Run", flow],
  [/^submit$/, "submit", "Submit a job", submit],
  [/^hosts$/, "hosts", "Hosts", hosts],
  [/^hosts\/(.+)$/, "hosts", "Host", host],
  [/^usage$/, "usage", "Usage", usage],
  [/^accounts$/, "accounts", "Accounts", accounts],
  [/^/, "", "Overview", overview],
];
const KEYS = [
  ["1 to 5", "Overview, jobs, hosts, usage, accounts"],
  ["n", "Submit a job"],
  ["/", "Search"],
  ["↓ ↑ or j k", "Move through the jobs; Enter opens one"],
  ["x or Space", "Select a job, for the buttons below the list"],
  ["Tab", "The next link or button"],
  ["t", "Light or dark"],
  ["?", "These keys"],
];
const THEME = "xce-theme";

const [bar, outage, main] = ["bar", "outage", "view"].map((id) => document.getElementById(id));
let [view, connection, signingIn] = [new AbortController(), new AbortController(), new AbortController()];
let section = "";

function route() {
  const token = location.hash.match(/^#token=(.*)/)?.[1];
  if (token) {
    // The token is taken out of the address bar and the history, where others could see it.
    history.replaceState(null, "", "#/");
    return signIn(token);
  }
  if (!session.claims) return;
  const [path, search] = location.hash.slice(2).split("?");
  const [pattern, tab, title, show] = VIEWS.find(([it]) => it.test(path));
  // URLSearchParams decodes without throwing on a stray percent sign.
  const id = new URLSearchParams(`id=${path.match(pattern)[1] ?? ""}`).get("id");
  section = tab;
  document.title = `${title} ${id} · XCE`;
  const root = freshView();
  const { signal } = view;
  const remember = (query) => history.replaceState(history.state, "", href(path, query));
  main.focus({ preventScroll: true });
  show(root, { id, query: new URLSearchParams(search), signal, remember, kept: enterPlace(root, signal) });
  renderFrame();
}

function freshView() {
  view.abort();
  view = new AbortController();
  closeDialogs();
  const root = h("div.stack");
  main.replaceChildren(root);
  return root;
}

/** A token takes the place of the present one only once the server has accepted it. */
async function signIn(given) {
  const token = given.replace(/[^\w-]/g, "");
  signingIn.abort();
  const { signal } = (signingIn = new AbortController());
  while (!signal.aborted) {
    try {
      return begin(token, await (await request("token", { token, signal })).json());
    } catch (error) {
      if (signal.aborted) return;
      if (error.isFinal) return turnDown(token, error.message);
      announce(error.status ? NO_CONTROLLER : NO_CONNECTION);
      await pause(1000);
    }
  }
}

function begin(token, claims) {
  if (session.claims && session.claims.user !== claims.user) toast(`You are now signed in as ${claims.user}.`);
  if (session.claims?.user !== claims.user) forgetPlaces();
  session.begin(token, claims);
  connection.abort();
  connection = new AbortController();
  live.problem = null;
  stayConnected(connection.signal);
  route();
}

function turnDown(token, why) {
  const stored = session.stored();
  if (!stored || stored === token) return signOut(why, token);
  toast(`That link does not work, as ${why}. Your earlier session goes on.`, "failed");
  signIn(stored);
}

function signOut(why, token = session.token) {
  signingIn.abort();
  connection.abort();
  session.end(token);
  forgetPlaces();
  live.problem = null;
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

/** All tabs are one session, so this tab follows another's signing in and out. */
function followStoredToken() {
  const stored = session.stored();
  if (!stored) signOut();
  else if (stored !== session.token) signIn(stored);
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

const showKeys = () => tell("Keys", table(["Key", "Does"], KEYS, ([key, does]) => [h("kbd", key), does]));

function renderFrame() {
  const { claims } = session;
  const { word, state, alert } = freshness();
  const tab = ([path, title]) => h("a", { key: path, href: href(path), "aria-current": path === section && "page" }, title);
  patch(
    bar,
    h("a.brand", { href: href("") }, h("img", { src: "icon.svg", alt: "" }), h("span.wide", "XCE")),
    claims && h("nav", TABS.map(tab)),
    claims && h("a.button.primary", { key: "submit", href: href("submit") }, "Submit", h("span.wide", " a job")),
    h(
      "div.inline.end",
      claims && h("span.key", { key: "link", "data-state": state }, word),
      claims && h("span.muted.user", { key: "user" }, claims.user, claims.admin && h("span.wide", " (admin)")),
      h("button.wide", { key: "theme", onclick: toggleTheme }, "Theme"),
      h("button.wide", { key: "keys", onclick: showKeys }, "Keys"),
      claims && h("button", { key: "out", onclick: () => signOut() }, "Sign out"),
    ),
  );
  const age = live.problem && live.tick ? `; what you see is from ${moment(live.tick.at)}` : "";
  patch(outage, alert && `${alert} Trying again${age}.`);
  main.classList.toggle("stale", Boolean(alert));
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
  if (event.ctrlKey || event.metaKey || event.altKey || event.target.closest("input, select, textarea, dialog")) return;
  const tab = /^\d$/.test(event.key) && TABS[event.key - 1];
  const firstJob = !event.defaultPrevented && main.querySelector(".listing [data-place] a");
  const intoList = firstJob && (() => firstJob.focus());
  const go = (path) => () => location.assign(href(path));
  const action = tab ? go(tab[0]) : { "/": search, n: go("submit"), t: toggleTheme, "?": showKeys, j: intoList, ArrowDown: intoList }[event.key];
  if (!action) return;
  event.preventDefault();
  action();
}

setTheme(localStorage.getItem(THEME));
window.addEventListener("hashchange", route);
document.addEventListener("keydown", onKey);
session.addEventListener("refused", (event) => signOut(event.detail));
live.addEventListener("change", renderFrame);
window.addEventListener("storage", ({ key }) => {
  if (key === THEME) setTheme(localStorage.getItem(THEME));
  else followStoredToken();
});
// Silence raises no event, and must show too.
setInterval(renderFrame, 500);
renderFrame();
if (location.hash.startsWith("#token=")) route();
else followStoredToken();
