// What the page's tests share. Each file of tests runs in the folder of a real cluster of its own,
// which tests/cluster/web.rs starts.
//
// With SCREENSHOTS set to a folder, each test leaves a picture there. With PAGE_FROM_DISK set, the
// browser gets the scripts and styles from apiserver/page, so an edit needs no build.

import assert from "node:assert/strict";
import { execFileSync, spawn } from "node:child_process";
import { once } from "node:events";
import { after, test } from "node:test";
import { setTimeout as pause } from "node:timers/promises";
import { fileURLToPath } from "node:url";
import { chromium } from "playwright-core";

/** How long a condition may take. It only ends tests that have already failed. */
const PATIENCE = Number(process.env.PAGE_PATIENCE ?? 90000);
export const DESKTOP = { width: 1280, height: 800 };
export const PHONE = { width: 375, height: 700 };

export const xcectl = (...words) => execFileSync("xcectl", words, { encoding: "utf8", stdio: "pipe" }).trim();
export const json = (...words) => JSON.parse(xcectl("--json", ...words));
export const submit = (options, script) => xcectl("submit", ...options, "--", "sh", "-c", script);
export const stateOf = (id) => json("show", id).state;
export const gate = (name) => `until [ -e ${name} ]; do sleep 0.05; done`;
export const FOR_EVER = "exec sleep 1000";

export async function until(what, condition) {
  for (const start = Date.now(); !(await condition()); await pause(50)) {
    assert.ok(Date.now() - start < PATIENCE, `it never came true that ${what}`);
  }
}

export const reaches = (id, state) => until(`job ${id} is ${state}`, () => stateOf(id) === state);

const daemons = [];
after(() => daemons.forEach((daemon) => daemon.kill("SIGKILL")));

/** Starts a program, and resolves to it and to the match once its log matches `ready`. */
export function start(program, words, ready) {
  const daemon = spawn(program, words, { stdio: ["ignore", "ignore", "pipe"] });
  daemons.push(daemon);
  let log = "";
  return new Promise((resolve, reject) => {
    daemon.on("exit", () => reject(new Error(`${program} has ended: ${log}`)));
    daemon.stderr.on("data", (text) => {
      log += text;
      if (ready.test(log)) resolve([daemon, log.match(ready)]);
    });
  });
}

export async function stop(daemon, signal) {
  daemon.kill(signal);
  await once(daemon, "exit");
}

let workerAccess;

export async function worker(name, ...words) {
  workerAccess ??= xcectl("access", "issue", "--role", "worker", "-o", "page-workers.access");
  const own = ["--access", "page-workers.access", "--name", name, "--state-dir", `${name}.state`];
  return (await start("xce-worker", [...own, ...words], /joined/))[0];
}

export const browser = await chromium.launch({
  executablePath: process.env.CHROMIUM ?? execFileSync("which", ["chromium"], { encoding: "utf8" }).trim(),
  args: ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"],
});
after(() => browser.close());

/** The administrator's link. */
export const link = xcectl("web");
export const { origin } = new URL(link);
export const linkFor = (user, ...words) => `${origin}/#token=${xcectl("access", "token", "--name", user, ...words)}`;

export const button = (scope, name) => scope.getByRole("button", { name, exact: true });
export const region = (page, name) => page.getByRole("region", { name, exact: true });
export const shows = (scope, text) => scope.getByText(text).first().waitFor();
export const isIn = (page, state) => page.locator(`.toolbar .pill[data-state=${state}]`).waitFor();
/** Waits for the word by which the bar says how fresh the page is. */
export const says = (page, word) => page.locator("#bar").getByText(word, { exact: true }).waitFor();
export const hasCount = (locator, count) => until(`there are ${count} of ${locator}`, async () => (await locator.count()) === count);

export async function confirm(scope, label) {
  await button(scope, label).click();
  await (scope.page?.() ?? scope).locator("dialog .primary").click();
}

export async function picture(page, name, options) {
  if (process.env.SCREENSHOTS) await page.screenshot({ path: `${process.env.SCREENSHOTS}/${name}.png`, ...options });
}

function fromDisk(route) {
  const { pathname } = new URL(route.request().url());
  return route.fulfill({ path: fileURLToPath(new URL(`../../apiserver/page${pathname}`, import.meta.url)) });
}

/**
 * A test that starts on a live Overview. `body` gets the page, and a function that goes to a view.
 * The test also fails if a page throws, breaks its own policy, or asks anyone but its server for
 * anything. Unless `keepsJobs` is set, all jobs are cancelled afterwards.
 */
export function pageTest(name, body, { address = () => link, keepsJobs, ...options } = {}) {
  test(name, async () => {
    const context = await browser.newContext({ viewport: DESKTOP, colorScheme: "light", ...options });
    const [faults, first] = [[], await address()];
    const server = new URL(first).origin;
    context.setDefaultTimeout(PATIENCE);
    context.on("weberror", (error) => faults.push(error.error().stack));
    context.on("console", (message) => /Content Security|Trusted/.test(message.text()) && faults.push(message.text()));
    context.on("request", (request) => new URL(request.url()).origin === server || faults.push(request.url()));
    if (process.env.PAGE_FROM_DISK) await context.route(/\.(js|css)$/, fromDisk);
    const page = await context.newPage();
    try {
      await page.goto(first);
      await says(page, "Live");
      await body(page, (path) => page.goto(`${server}/#/${path}`));
    } finally {
      await picture(page, name);
      await context.close();
      if (!keepsJobs) xcectl("cancel", "--all");
      assert.deepEqual(faults, []);
    }
  });
}
