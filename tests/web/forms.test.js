// Submitting a job, and running one again. The host `local` has 4 CPUs.

import assert from "node:assert/strict";
import { writeFileSync } from "node:fs";
import { button, isIn, json, pageTest, reaches, region, shows, submit, xcectl } from "./harness.js";

const input = (page, label) => page.getByLabel(label, { exact: true });
const output = (page) => region(page, "Log").locator("pre");

async function fill(page, values) {
  for (const [label, value] of Object.entries(values)) await input(page, label).fill(value);
}

/** Sends the form, and resolves to the new job. */
async function send(page, label) {
  await button(page, label).click();
  await page.waitForURL(/jobs\/\d+$/);
  return json("show", page.url().split("/").at(-1));
}

pageTest("a refused form keeps its input and marks the field, and then submits", async (page) => {
  await page.getByRole("link", { name: "Submit a job" }).click();
  await button(page, "Submit").click();
  await page.locator("[name=command][aria-invalid]").waitFor();

  const command = `echo "$GREETING" 'from <b>' $XCE_CPUS`;
  await fill(page, { Command: command, Folder: process.cwd(), CPUs: "2", Memory: "100M", "Time limit": "1h" });
  await input(page, "Add an option").selectOption("env");
  await input(page, "--env").fill("GREETING=hello, all\nOTHER=1");
  for (const [label, wrong, why] of [["Memory", "lots", /lots/], ["Queue", "norml", /did you mean `normal`/], ["Time limit", "9h", /allows/]]) {
    const good = await input(page, label).inputValue();
    await input(page, label).fill(wrong);
    await button(page, "Submit").click();
    await shows(page.locator(".field", { has: input(page, label) }).getByRole("alert"), why);
    assert.equal(await page.locator("[aria-invalid]").inputValue(), wrong);
    await input(page, label).fill(good);
  }
  await page.getByRole("link", { name: "Hosts" }).click();
  await page.goBack();
  assert.equal(await input(page, "Command").inputValue(), command);
  const job = await send(page, "Submit");
  assert.deepEqual([job.name, job.mem, job.time_limit], ["echo", 100 << 20, 3600]);
  await shows(output(page), "hello, all from <b> 2");
});

pageTest("an answer that is lost makes no second job", async (page, go) => {
  await go("submit");
  await fill(page, { Command: "#XCE --name once\ntrue", Folder: process.cwd() });
  await page.route("**/v1/jobs?", (route) => route.fetch().then(() => route.abort()), { times: 1 });
  await button(page, "Submit").click();
  await shows(page, "Submit again");
  await send(page, "Submit");
  assert.equal(json("jobs", "--all", "--name", "once").length, 1);
});

pageTest("an ended job runs again with changes, and keeps the rest", async (page, go) => {
  writeFileSync("job.sh", "#XCE --cpus 2\necho $1 $KEPT $XCE_CPUS\n");
  const id = xcectl("submit", "--wait", "--env", "KEPT=kept", "--comment", "first", "--retries", "2", "job.sh", "two words");
  await go(`jobs/${id}`);
  await page.getByRole("link", { name: "Run again with changes" }).click();
  assert.equal(await input(page, "--comment").inputValue(), "first");
  await fill(page, { CPUs: "3", "--comment": "", Script: "#XCE --cpus 2\necho $1 $KEPT $XCE_CPUS edited" });
  const job = await send(page, "Submit the new job");
  await shows(output(page), "two words kept 3 edited");
  assert.deepEqual([job.comment, job.retries], [null, 2]);
});

const HUNGRY = "perl -e '$x = 1 x shift; sleep 1 until $ENV{XCE_MEM} > 100e6' 80000000";

pageTest("a job that ran out of memory is offered more", async (page, go) => {
  const id = submit(["--mem", "64M"], HUNGRY);
  await go(`jobs/${id}`);
  await shows(page, "It ran out of memory with 64 MiB");
  await page.getByRole("link", { name: /^Run again with \d+ MiB$/ }).click();
  await shows(page, "It was 64M");
  const job = await send(page, "Submit the new job");
  assert.ok(job.mem >= 128 << 20);
  await isIn(page, "done");
});

pageTest("only the elements that ran out of memory are run again", async (page, go) => {
  const id = submit(["--mem", "64M", "--array", "1-3"], `[ $XCE_ARRAY_INDEX != 2 ] || ${HUNGRY}`);
  await reaches(id, "failed");
  await go(`jobs/${id}`);
  await page.getByRole("link", { name: /^Run the failed elements again with/ }).click();
  assert.equal((await send(page, "Submit the new job")).array, "2");
  await isIn(page, "done");
});
