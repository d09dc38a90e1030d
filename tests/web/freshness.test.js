// The page shows only what is so, and says why when something is wrong. The host `local` has 4 CPUs.

import assert from "node:assert/strict";
import { writeFileSync } from "node:fs";
import {
  FOR_EVER, button, confirm, gate, hasCount, isIn, json, pageTest, reaches, region, says, shows, start, stateOf, stop, submit, worker, xcectl,
} from "./harness.js";

const alert = (page) => page.locator("#outage");
const tick = (page, id) => page.getByRole("checkbox", { name: `Select job ${id}`, exact: true }).click();

pageTest("a slow answer shows as such, and does not delay the next one", async (page, go) => {
  const id = submit(["--hold"], FOR_EVER);
  await go(`jobs/${id}`);
  await isIn(page, "held");
  let answer;
  const answered = new Promise((resolve) => (answer = resolve));
  await page.route(`**/v1/jobs/${id}?*`, (route) => answered.then(() => route.continue()), { times: 1 });
  xcectl("release", id);
  await says(page, "Updating");
  answer();
  await isIn(page, "running");
  await says(page, "Live");

  // The page's own rounds measure the delay, so that a slow machine slows both alike.
  const rounds = () => page.evaluate(async () => (await import("./live.js")).live.samples.length);
  xcectl("cancel", id);
  await reaches(id, "cancelled");
  const before = await rounds();
  await isIn(page, "cancelled");
  assert.ok((await rounds()) - before < 20);
});

pageTest("a rerun clears the log's old error", async (page, go) => {
  const id = submit([], `echo attempt $XCE_ATTEMPT; [ $XCE_ATTEMPT = 1 ] || ${FOR_EVER}`);
  await reaches(id, "done");
  await page.route("**/logs?*", (route) => route.fulfill({ status: 404, json: { error: "the file is gone" } }), { times: 1 });
  await go(`jobs/${id}`);
  const log = region(page, "Log");
  await shows(log, "The file is gone");
  xcectl("requeue", id);
  await shows(log, "attempt 2");
  await shows(log.getByRole("status"), "Live");
  assert.doesNotMatch(await log.textContent(), /gone/);
});

pageTest("a bulk action says which jobs it changed", async (page, go) => {
  const ids = [1, 2, 3].map(() => submit(["--hold", "--cpus", "64"], "true"));
  await go("jobs");
  for (const id of ids) await tick(page, id);
  await button(page, "Resume").click();
  await shows(page.getByRole("dialog"), "Resume: nothing has changed");
  await button(page, "Close").click();

  await page.route(`**/v1/jobs/${ids[1]}/release?*`, (route) => route.abort());
  await button(page, "Release").click();
  const report = page.getByRole("dialog");
  await shows(report, "Release: 1 of 3 jobs changed");
  await shows(report, `Changed: ${ids[0]}`);
  await shows(report, new RegExp(`Job ${ids[1]}: .*may or may not`));
  await shows(report, `Not tried: ${ids[2]}`);
  assert.deepEqual(ids.map(stateOf), ["pending", "held", "held"]);
  await shows(page, "2 selected");
});

pageTest("a host is reserved, shows so everywhere, and is freed", async (page, go) => {
  await go("hosts/local");
  await button(page, "Reserve").click();
  await page.getByLabel("Name", { exact: true }).fill("repairs");
  await page.getByLabel("For", { exact: true }).fill("soon");
  await page.keyboard.press("Enter");
  await page.locator("[name=time][aria-invalid]").fill("2h");
  await page.keyboard.press("Enter");
  await isIn(page, "reserved");
  await shows(region(page, "Reservations"), "for maintenance");
  await go("");
  await shows(region(page, "Hosts"), "Reserved for maintenance until");
  assert.equal(await page.locator(".tile", { hasText: "Hosts ok" }).locator("b").textContent(), "0");
  await go("hosts");
  await shows(region(page, "local").locator(".pill"), "reserved");
  await go("hosts/local");
  await confirm(page, "End");
  await isIn(page, "ok");
  assert.deepEqual(json("reservations"), []);
});

pageTest("a silent host has its cause, its time, its jobs and buttons", async (page, go) => {
  const n1 = await worker("n1", "--cpus", "1");
  const id = submit(["--require", "host=n1", "--name", "stranded"], `echo begun; ${gate("over")}`);
  await go(`jobs/${id}`);
  await shows(region(page, "Log"), "begun");
  await stop(n1, "SIGKILL");
  await shows(region(page, "Log").getByRole("status"), /No word from n1|As found elsewhere/);
  await page.getByRole("link", { name: "n1", exact: true }).first().click();
  await isIn(page, "unavail");
  await shows(page.locator(".notice"), /silent since \d{4}-\d\d-\d\d \d\d:\d\d/);
  await shows(region(page, "Jobs"), "stranded");
  writeFileSync("over", "");
  await confirm(page, "Remove");
  await shows(page, "There is no host n1");
});

pageTest("the log of a job whose worker has left can be read", async (page, go) => {
  const n2 = await worker("n2", "--cpus", "1");
  const id = submit(["--wait", "--require", "host=n2"], "echo last words");
  await stop(n2, "SIGTERM");
  await go(`jobs/${id}`);
  await shows(region(page, "Log").locator("pre"), "last words");
  await shows(region(page, "Log").getByRole("status"), "Complete");
});

pageTest("events have dates", async (page) => {
  assert.match(await region(page, "Activity").locator("time").first().textContent(), /^\d+ [A-Z][a-z]+ \d\d:\d\d:\d\d$/);
});

pageTest("a view whose own request fails says so in words, and recovers", async (page, go) => {
  await page.route("**/v1/usage?*", (route) => route.abort());
  await go("usage");
  await shows(alert(page), "This view is out of date, as the API server does not answer");
  await says(page, "Not updated");
  await page.unroute("**/v1/usage?*");
  await hasCount(region(page, "Hours held").locator("tbody tr"), 1);
  await says(page, "Live");
});

let second;

async function startSecond(address) {
  const [daemon, [, url]] = await start("xce-apiserver", ["--access", "state/apiserver.access", "--listen", address], /ready on (\S+);/);
  second = daemon;
  return url;
}

pageTest(
  "it says when the connection is lost or silent, and comes back",
  async (page) => {
    await stop(second, "SIGKILL");
    await shows(alert(page), /The connection is lost. Trying again; what you see is from/);
    submit(["--hold", "--name", "meanwhile"], "true");
    await startSecond(new URL(page.url()).host);
    await shows(page, "meanwhile");
    await says(page, "Live");
    assert.equal(await alert(page).textContent(), "");

    second.kill("SIGSTOP");
    await says(page, "Offline");
    second.kill("SIGCONT");
    await says(page, "Live");
  },
  { address: async () => xcectl("web", "--url", await startSecond("127.0.0.1:0")) },
);
