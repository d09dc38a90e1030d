// No list is cut short in silence, and the user's place and input are kept. The host `local` has 4 CPUs.

import assert from "node:assert/strict";
import { appendFileSync, writeFileSync } from "node:fs";
import {
  FOR_EVER, button, confirm, gate, hasCount, isIn, json, pageTest, reaches, region, shows, stateOf, stop, submit, until, worker, xcectl,
} from "./harness.js";

/** Submits this many held jobs at once. */
function heldSteps(stem, count) {
  const steps = Array.from({ length: count }, (_, n) => `[[step]]\nname = "${stem}${n}x"\nrun = "true"\nhold = true\n`);
  writeFileSync(`${stem}.toml`, steps.join(""));
  xcectl("flow", "run", "--detach", "--keep-going", `${stem}.toml`);
}

pageTest("a running job stays on the Overview behind any number of newer ones", async (page) => {
  await reaches(submit(["--name", "veteran"], FOR_EVER), "running");
  heldSteps("newer", 120);
  await shows(region(page, "Jobs"), "newer119x");
  await shows(region(page, "Jobs"), "veteran");
});

pageTest("all of an array's failed elements can be reached", async (page, go) => {
  const id = submit(["--array", "1-14"], "exit 1");
  await reaches(id, "failed");
  await go(`jobs/${id}`);
  await page.getByRole("link", { name: "and 4 more failed elements" }).click();
  await hasCount(region(page, "Timeline").getByRole("link"), 14);
});

pageTest("all troubled hosts can be reached, and a page that has emptied gives way to the last", async (page, go) => {
  const names = Array.from({ length: 61 }, (_, n) => `n${n + 10}`);
  const joinAndDie = async (name) => stop(await worker(name, "--cpus", "1"), "SIGKILL");
  while (names.length > 0) await Promise.all(names.splice(0, 4).map(joinAndDie));
  await page.getByRole("link", { name: "and 56 more hosts that are out or reserved" }).click();
  await shows(page, "1 to 60 of 61");
  await go("hosts");
  await button(page, "Next").click();
  await shows(page, "61 to 62 of 62");
  xcectl("host", "remove", "n[10-19]");
  await hasCount(page.locator(".card.host"), 52);

  await page.getByRole("searchbox").fill("unavail");
  await region(page, "n70").getByRole("link", { name: "n70" }).scrollIntoViewIfNeeded();
  await page.evaluate(() => new Promise(requestAnimationFrame));
  const scrolled = await page.evaluate(() => scrollY);
  await region(page, "n70").getByRole("link", { name: "n70" }).click();
  await isIn(page, "unavail");
  await page.goBack();
  await until("the scroll position is back", async () => scrolled > 0 && (await page.evaluate(() => scrollY)) === scrolled);
  assert.equal(await page.getByRole("searchbox").inputValue(), "unavail");
});

pageTest("a double click on Hold holds the job", async (page, go) => {
  const id = submit(["--cpus", "64"], "true");
  await go(`jobs/${id}`);
  await button(page, "Hold").hover();
  await page.mouse.down();
  await page.mouse.up();
  await isIn(page, "held");
  await page.mouse.down({ clickCount: 2 });
  await page.mouse.up({ clickCount: 2 });
  await button(page, "Release").click({ trial: true });
  assert.equal(stateOf(id), "held");
});

pageTest("a long live log stays where it is under a reader, and keeps a selection", async (page, go) => {
  const id = submit([], `seq -f 'line %06.0f' 100000; ${gate("read")}`);
  const write = (stem, count) => appendFileSync(json("show", id).stdout, Array.from({ length: count }, (_, n) => `${stem} ${n}\n`).join(""));
  await go(`jobs/${id}`);
  const [log, status] = [region(page, "Log").locator("pre"), region(page, "Log").getByRole("status")];
  await shows(log, "line 100000");
  await shows(status, "the start is left out");
  const place = () => log.evaluate((it) => [String(getSelection()), getSelection().getRangeAt(0).getBoundingClientRect().top, it.scrollTop]);
  await log.evaluate((it) => {
    const text = it.children[3].firstChild;
    it.scrollTop = it.children[3].offsetTop - it.offsetTop;
    getSelection().setBaseAndExtent(text, 0, text, 11);
  });
  const before = await place();
  assert.match(before[0], /^line \d{6}$/);
  write("more", 10000);
  await shows(log, "more 9999");
  assert.deepEqual(await place(), before);

  write("flood", 300000);
  await shows(status, "Paused while you read");
  assert.deepEqual(await place(), before);
  await button(page, "Go to the end").click();
  await shows(log, "flood 299999");
  assert.ok((await log.textContent()).length < 300 * 1024);
});

pageTest("ticks outlast a search, and Back returns to the same rows", async (page, go) => {
  heldSteps("row", 300);
  await go("jobs?state=held,suspended");
  await page.getByRole("checkbox").first().click();
  await page.getByRole("searchbox").fill("row1");
  await shows(page, "1 selected, 1 not in this list");
  const listing = page.locator(".listing");
  await listing.evaluate((it) => (it.scrollTop = 1500));
  await page.getByRole("link", { name: "row150x" }).click();
  await isIn(page, "held");
  await page.goBack();
  await shows(page, "row150x");
  assert.equal(await listing.evaluate((it) => it.scrollTop), 1500);
  assert.equal(await page.getByRole("searchbox").inputValue(), "row1");
  assert.equal(await button(page, "Paused").getAttribute("aria-pressed"), "true");
  await shows(page, "1 selected");
});

pageTest("a long list is searched and walked by keyboard, with few rows in the page", async (page) => {
  heldSteps("part", 1000);
  await page.keyboard.press("2");
  await shows(page, "part999x");
  const focused = () => page.evaluate(() => document.activeElement.textContent);
  await page.keyboard.press("j");
  await page.keyboard.press("ArrowDown");
  assert.equal(await focused(), "part998x");
  for (const key of ["x", "j", "x"]) await page.keyboard.press(key);
  await confirm(page, "Cancel");
  await hasCount(page.locator(".row .pill[data-state=cancelled]"), 2);
  await page.locator(".rows a").first().focus();
  while (!(await page.getByText("part0x").count())) await page.keyboard.press("End");
  assert.ok((await page.locator(".rows .row").count()) < 60);

  await page.keyboard.press("/");
  await page.keyboard.type("RT234X");
  await shows(page, /^1 job$/);
  await page.keyboard.press("Enter");
  await page.keyboard.press("Enter");
  await page.getByRole("heading", { name: /part234x/ }).waitFor();
  await page.goBack();
  assert.equal(await page.getByRole("searchbox").inputValue(), "RT234X");
});
