// The web page in Chromium. tests/cluster/web.rs runs this in the folder of a real cluster, whose
// host `local` has 4 CPUs. With SCREENSHOTS set to a folder, each test leaves a picture there.

import assert from "node:assert/strict";
import { execFileSync, spawn } from "node:child_process";
import { once } from "node:events";
import { writeFileSync } from "node:fs";
import { createServer } from "node:http";
import { after, test } from "node:test";
import { chromium } from "playwright-core";

const xcectl = (...words) => execFileSync("xcectl", words, { encoding: "utf8", stdio: "pipe" }).trim();
const submit = (options, script) => xcectl("submit", ...options, "--", "sh", "-c", script);
const stateOf = (id) => JSON.parse(xcectl("show", "--json", id)).state;
const gate = (name) => `until [ -e ${name} ]; do sleep 0.05; done`;

const browser = await chromium.launch({
  executablePath: process.env.CHROMIUM ?? execFileSync("which", ["chromium"], { encoding: "utf8" }).trim(),
  args: ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"],
});
after(() => browser.close());
const link = xcectl("web");
const { origin } = new URL(link);

/** Fails if the page throws, breaks its own policy, or asks anyone but its server for anything. */
function pageTest(name, body, address = () => link) {
  test(name, async () => {
    const context = await browser.newContext({ viewport: { width: 1280, height: 800 }, colorScheme: "light" });
    const [page, faults, start] = [await context.newPage(), [], await address()];
    page.setDefaultTimeout(90000);
    page.on("pageerror", (error) => faults.push(error.stack));
    page.on("console", (message) => /Content Security|Trusted/.test(message.text()) && faults.push(message.text()));
    page.on("request", (request) => request.url().startsWith(new URL(start).origin) || faults.push(request.url()));
    try {
      await page.goto(start);
      await page.getByText("Live", { exact: true }).waitFor();
      await body(page, (path) => page.goto(`${new URL(start).origin}/#/${path}`));
    } finally {
      if (process.env.SCREENSHOTS) await page.screenshot({ path: `${process.env.SCREENSHOTS}/${name}.png` });
      await context.close();
      assert.deepEqual(faults, []);
    }
  });
}

const button = (scope, name) => scope.getByRole("button", { name, exact: true });
const region = (page, name) => page.getByRole("region", { name, exact: true });
const shows = (scope, text) => scope.getByText(text).first().waitFor();
const isIn = (page, state) => page.locator(`.toolbar .pill[data-state=${state}]`).waitFor();

async function confirm(page, label) {
  await button(page, label).click();
  await page.locator("dialog .primary").click();
}

pageTest("the link signs in, and the overview and the map follow the cluster", async (page) => {
  assert.doesNotMatch(page.url(), /token/);
  const array = submit(["--name", "sweep", "--array", "1-10"], gate("swept"));
  await shows(region(page, "Load"), "4 CPUs in use");
  await shows(region(page, "Queue length"), "6 pending");
  assert.match(await region(page, "Load").locator("path.trace").getAttribute("d"), /,100\.0L.*,0\.0$/);

  await page.getByRole("link", { name: "Map of slots" }).click();
  const host = region(page, "local");
  await shows(host, "4 of 4 CPUs");
  assert.equal(await host.locator(`.slots.cpus a[href="#/jobs/${array}"]`).count(), 4);
  await button(host, "Close").click();
  await page.getByLabel("Reason").fill("<b>bad</b> disk");
  await page.keyboard.press("Enter");
  await shows(host, "<b>bad</b> disk");
  await button(host, "Open").click();

  await host.locator(".slots a").first().click();
  await shows(region(page, "Progress"), "4 running");
  writeFileSync("swept", "");
  await shows(region(page, "Progress"), "10 done");
  await page.waitForFunction(() => document.querySelectorAll(".run[data-state=done]").length === 10);
});

pageTest("names and logs stay text, and the log is live", async (page, go) => {
  const markup = "<img src=x onerror=alert(1)>";
  const script = `printf '%s\\n\\033[31mred\\033[0m\\n1%%\\r99%%\\n' '${markup}'; ${gate("logged")}; echo later`;
  const id = submit(["--name", `${markup}\u202e`, "--mem", "100M", "--time", "1h"], script);
  await shows(region(page, "Jobs"), `${markup}\\u{202e}`);
  await go(`jobs/${id}`);
  const log = region(page, "Log").locator("pre");
  await shows(log, "99%");
  assert.equal(await log.textContent(), `${markup}\nred\n99%\n`);
  await shows(region(page, "Use against request"), "Memory now");
  writeFileSync("logged", "");
  await shows(log, "later");
  await shows(region(page, "Use against request"), /Peak memory.* of 100 MiB, \d+%/);
  await shows(region(page, "Attempts"), "exited with code 0");
  assert.equal(await page.locator("main img").count(), 0);
});

pageTest("the buttons control a job, and it says why it waits", async (page, go) => {
  const id = submit(["--hold", "--cpus", "64"], gate("never"));
  await go(`jobs/${id}`);
  await button(page, "Release").click();
  await shows(page, /Why it waits: .*64/);
  await button(page, "Update").click();
  await page.getByLabel("CPUs").fill("many");
  await page.keyboard.press("Enter");
  await shows(page.locator(".toast"), 'cpus: "many" is not a whole number');
  await button(page, "Update").click();
  await page.getByLabel("CPUs").fill("1");
  await page.keyboard.press("Enter");
  await button(page, "Suspend").click();
  await isIn(page, "suspended");
  assert.equal(stateOf(id), "suspended");
  await button(page, "Resume").click();
  await confirm(page, "Requeue");
  await region(page, "Attempts").getByRole("cell", { name: "2", exact: true }).waitFor();
  await confirm(page, "Cancel");
  await isIn(page, "cancelled");
  assert.equal(stateOf(id), "cancelled");
});

pageTest("a long list is searched and walked by keyboard, with few rows in the page", async (page) => {
  const steps = Array.from({ length: 3000 }, (_, n) => `[[step]]\nname = "part${n}x"\nrun = "true"\nhold = true\n`);
  writeFileSync("long.toml", steps.join(""));
  xcectl("flow", "run", "--detach", "--keep-going", "long.toml");
  await page.keyboard.press("2");
  await shows(page, "part2999x");
  const focused = () => page.evaluate(() => document.activeElement.textContent);
  await page.keyboard.press("j");
  await page.keyboard.press("ArrowDown");
  assert.equal(await focused(), "part2998x");
  for (const key of ["x", "j", "x"]) await page.keyboard.press(key);
  await confirm(page, "Cancel");
  await page.waitForFunction(() => document.querySelectorAll(".row .pill[data-state=cancelled]").length === 2);
  await page.locator(".rows a").first().focus();
  while (!(await page.getByText("part0x").count())) await page.keyboard.press("End");
  assert.ok((await page.locator(".rows .row").count()) < 60);

  await page.keyboard.press("/");
  await page.keyboard.type("RT1234X");
  await shows(page, /^1 job$/);
  await page.keyboard.press("Enter");
  await page.keyboard.press("Enter");
  await page.getByRole("heading", { name: /part1234x/ }).waitFor();
  await page.goBack();
  assert.equal(await page.getByRole("searchbox").inputValue(), "RT1234X");
  xcectl("cancel", "--all");
});

pageTest("a workflow has its progress and its timeline", async (page, go) => {
  const step = (name, run, before) => `[[step]]\nname = "${name}"\nrun = "${run}"\nafter = [${before}]\n`;
  writeFileSync("short.toml", step("fetch", "true", "") + step("train", gate("trained"), '"fetch"') + step("plot", "exit 3", '"train"'));
  xcectl("flow", "run", "--detach", "short.toml");
  await go("jobs?search=train");
  await page.locator(".rows .tag").click();
  await shows(region(page, "Progress"), "1 running");
  writeFileSync("trained", "");
  await shows(page.locator(".notice"), "plot exited with code 3");
  assert.equal(await page.locator(".run.critical").count(), 3);
});

pageTest("it is light or dark as the system or the user says", async (page) => {
  const isDark = () => page.evaluate(() => Number(getComputedStyle(document.body).backgroundColor.match(/\d+/)[0]) < 100);
  assert.equal(await isDark(), false);
  await page.emulateMedia({ colorScheme: "dark" });
  assert.equal(await isDark(), true);
  await page.keyboard.press("t");
  await page.reload();
  assert.equal(await isDark(), false);
});

pageTest(
  "a user gets no buttons and no log for another's job, and can sign out",
  async (page, go) => {
    await go(`jobs/${submit(["--hold"], "echo secret")}`);
    await shows(page, "administrators see its command");
    assert.equal(await page.locator("main button").count(), 0);
    await button(page, "Sign out").click();
    await page.getByLabel("Token").fill("xce1_wrong");
    await page.keyboard.press("Enter");
    await shows(page, "not one of this cluster's");
  },
  () => `${origin}/#token=${xcectl("access", "token", "--name", "ann")}`,
);

let second;
after(() => second?.kill());

async function startSecond(address) {
  second = spawn("xce-apiserver", ["--access", "state/apiserver.access", "--listen", address]);
  let log = "";
  while (!/ready on \S+;/.test(log)) log += await once(second.stderr, "data");
  return log.match(/ready on (\S+);/)[1];
}

pageTest(
  "it says when the connection is lost, and comes back",
  async (page) => {
    await shows(page, "Queue length");
    second.kill("SIGKILL");
    await once(second, "exit");
    await shows(page.getByRole("alert"), "The connection is lost");
    submit(["--hold", "--name", "meanwhile"], "true");
    await startSecond(new URL(page.url()).host);
    await shows(page, "meanwhile");
    assert.equal(await page.getByRole("alert").textContent(), "");
  },
  async () => xcectl("web", "--url", await startSecond("127.0.0.1:0")),
);

test("another site cannot make a signed-in browser submit a job", async () => {
  const site = createServer((_, response) => response.setHeader("Content-Type", "text/html").end("<p>another site"));
  await once(site.listen(0, "127.0.0.1"), "listening");
  const page = await browser.newPage();
  try {
    await page.goto(link);
    await shows(page, "Queue length");
    await page.goto(`http://127.0.0.1:${site.address().port}/`);
    const outcomes = await page.evaluate(async ([jobs, token]) => {
      const post = { method: "POST", credentials: "include", body: '{"command": ["true"], "name": "forged"}' };
      const headers = { Authorization: `Bearer ${token}`, "Content-Type": "application/json" };
      const tries = [fetch(jobs, { ...post, mode: "no-cors" }), fetch(jobs, { ...post, headers, credentials: "omit" })];
      return (await Promise.allSettled(tries)).map((it) => it.status);
    }, [`${origin}/v1/jobs`, link.split("=")[1]]);
    assert.deepEqual(outcomes, ["fulfilled", "rejected"]);
    assert.equal(xcectl("jobs", "--all", "--name", "forged", "--json"), "[]");
  } finally {
    site.closeAllConnections();
    site.close();
  }
});
