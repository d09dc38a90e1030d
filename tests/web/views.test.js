// The main views and their buttons. The host `local` has 4 CPUs.

import assert from "node:assert/strict";
import { readFileSync, writeFileSync } from "node:fs";
import { FOR_EVER, button, confirm, gate, hasCount, isIn, pageTest, region, shows, stateOf, submit, xcectl } from "./harness.js";

pageTest("the link signs in, and the overview and the map follow the cluster", async (page) => {
  assert.doesNotMatch(page.url(), /token/);
  const array = submit(["--name", "sweep", "--array", "1-10"], gate("swept"));
  await shows(region(page, "Load"), "4 CPUs in use");
  await shows(region(page, "Queue length"), "6 pending");
  assert.match(await region(page, "Load").locator("path.trace").getAttribute("d"), /,100\.0L.*,0\.0$/);

  await page.getByRole("link", { name: "Map of slots" }).click();
  const host = region(page, "local");
  await shows(host, "4 of 4 CPUs");
  assert.equal(await host.locator(`.slots a[href="#/jobs/${array}"]`).count(), 4);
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
  const id = submit(["--hold", "--cpus", "64"], FOR_EVER);
  await go(`jobs/${id}`);
  await button(page, "Release").click();
  await shows(page, /Why it waits: .*64/);
  await button(page, "Update").click();
  await page.getByLabel("Time limit").fill("1h");
  await page.getByLabel("CPUs").fill("many");
  await page.keyboard.press("Enter");
  await shows(page.getByRole("dialog"), '"many" is not a whole number');
  assert.equal(await page.getByLabel("Time limit").inputValue(), "1h");
  await page.locator("[name=cpus][aria-invalid]").fill("1");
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

pageTest("a workflow is a graph, and its failed step opens on its error", async (page, go) => {
  const step = (name, run, before) => `[[step]]\nname = "${name}"\nrun = "${run}"\nafter = [${before}]\n`;
  const steps = [step("fetch", "true", ""), step("train", gate("trained"), '"fetch"'), step("check", "true", '"fetch"')];
  writeFileSync("short.toml", steps.join("") + step("plot", "echo no such column >&2; exit 3", '"fetch", "train", "check"'));
  xcectl("flow", "run", "--detach", "short.toml");
  await go("jobs?search=train");
  await page.locator(".rows .tag").click();
  await shows(region(page, "Progress"), "2 done");
  const node = (name) => region(page, "Graph").getByTitle(name);
  const [fetch, train, check, plot] = await Promise.all(["fetch", "train", "check", "plot"].map((name) => node(name).boundingBox()));
  assert.ok(fetch.x < train.x && train.x === check.x && train.y !== check.y && train.x < plot.x);
  assert.equal(await page.locator(".edge").count(), 4);

  writeFileSync("trained", "");
  await shows(page.locator(".notice"), "plot exited with code 3");
  await shows(page.locator(".notice"), "no such column");
  assert.equal(await page.locator(".run.critical").count(), 3);
  await node("plot").click();
  await shows(region(page, "Log").locator("pre"), "no such column");
});

pageTest("usage takes dates, and is exported as xcectl exports it", async (page, go) => {
  const day = (offset) => new Date(Date.now() + offset * 86400000).toISOString().slice(0, 10);
  const id = submit(["--wait"], "true");
  await go("usage?by=job");
  await page.getByLabel("From").fill(day(-9));
  await page.getByLabel("to", { exact: true }).fill(day(-5));
  await shows(page, "Nothing ran in this period");
  await page.getByLabel("From").fill(day(-2));
  await shows(page, "The start is not before the end");
  await page.getByLabel("to", { exact: true }).fill(day(1));
  await page.getByRole("link", { name: id, exact: true }).waitFor();
  const [download] = await Promise.all([page.waitForEvent("download"), button(page, "Export CSV").click()]);
  assert.equal(readFileSync(await download.path(), "utf8").trim(), xcectl("usage", "--by", "job", "--since", day(-2), "--csv"));
});

pageTest("the plots reach back a year", async (page) => {
  const [answer] = await Promise.all([page.waitForResponse(/load\?since=525600m/), button(page, "1y").click()]);
  assert.equal((await answer.json()).step, 9 * 3600);
  await page.reload();
  await hasCount(page.getByRole("button", { name: "1y", pressed: true }), 1);
  const start = Date.parse(await region(page, "Load").locator(".times span").first().textContent());
  assert.ok(Math.abs((Date.now() - start) / 86400000 - 365) < 2);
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
