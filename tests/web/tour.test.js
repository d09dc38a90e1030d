// A busy cluster with GPUs and accounts, and every view of it on a desktop and a phone, light and dark.
// tests/cluster/gpus/page.rs starts it, with the stand-in driver's four devices on the host `a`.

import assert from "node:assert/strict";
import { renameSync, writeFileSync } from "node:fs";
import { DESKTOP, FOR_EVER, PHONE, pageTest, picture, reaches, region, says, shows, submit, worker, xcectl } from "./harness.js";

function setDriver(file, value) {
  writeFileSync("next", String(value));
  renameSync("next", `driver/${file}`);
}

async function running(name, ...options) {
  const id = submit(["--name", name, ...options], `seq -f 'epoch %.0f' 12; ${FOR_EVER}`);
  await reaches(id, "running");
  return id;
}

const views = { overview: ["", "Activity"], jobs: ["jobs", "finetune"], hosts: ["hosts", "By user"], host: ["hosts/a", "Reservations"] };
Object.assign(views, { accounts: ["accounts", "Recent use"], usage: ["usage?by=account", "vision"], submit: ["submit", "What to run"] });

pageTest("each GPU is drawn as itself", async (page, go) => {
  const first = await running("first", "--gpus", "1");
  const whole = await running("finetune", "--gpus", "1", "--cpus", "4", "--account", "vision", "--time", "8h", "--mem", "1G");
  await running("notebook", "--gpus", "0.5", "--account", "vision");
  await running("inference", "--gpus", "0.25", "--account", "genomics");
  xcectl("cancel", first);
  setDriver("1/utilisation", 93);
  setDriver("3/xid", 79);
  views.job = [`jobs/${whole}`, "epoch 12"];

  for (const view of ["hosts", "hosts/a"]) {
    await go(view);
    const gpu = (id) => page.getByRole("group", { name: `GPU ${id}` });
    const holders = async (id) => (await gpu(id).getByRole("link").allTextContents()).map((text) => text.split(" ")[1]);
    await shows(gpu(0), "free");
    await shows(gpu(1), "93% busy");
    await shows(gpu(1), "A100");
    await shows(gpu(2), "75% held");
    await shows(gpu(3), "failed");
    await shows(page, /GPU 3 is out of service: .*Xid 79/);
    assert.deepEqual(await Promise.all([0, 1, 2, 3].map(holders)), [[], ["finetune"], ["notebook", "inference"], []]);
  }
}, { keepsJobs: true });

pageTest("accounts show their use against their guarantees, limits and budgets", async (page, go) => {
  await go("accounts");
  const gpus = region(page, "vision").locator(".resource", { hasText: "GPUs" });
  await shows(gpus, /^1\.5$/);
  await shows(gpus, "1 guaranteed, 0.5 borrowed, at most 3");
  await shows(region(page, "vision"), "left of 5,000, until");
}, { keepsJobs: true });

pageTest("the cluster fills up", async (page) => {
  for (const name of ["n1", "n2", "n3", "n4"]) await worker(name, "--cpus", "8", "--mem", "8G", "--label", `rack=${name < "n3" ? 1 : 2}`);
  xcectl("host", "close", "n4", "--reason", "a disk is being replaced");
  const step = (name, run, more) => `[[step]]\nname = "${name}"\nrun = "${run}"\n${more}\n`;
  const steps = [
    step("index", "true", ""),
    step("align", "true", 'each = ["liver", "lung", "skin"]\nafter = ["index"]'),
    step("count", FOR_EVER, 'after = ["align"]'),
    step("check", "echo 'lung: too few reads' >&2; exit 1", 'after = ["align"]'),
    step("report", "true", 'after = ["count", "check"]'),
  ];
  writeFileSync("rnaseq.toml", steps.join(""));
  views.workflow = [`flows/${xcectl("flow", "run", "--detach", "--keep-going", "rnaseq.toml")}`, "too few reads"];
  await shows(region(page, "Jobs"), "exited with code 1");
  await running("simulate", "--nodes", "2", "--cpus", "6", "--account", "genomics", "--mem", "4G");
  const sweep = submit(["--name", "sweep", "--array", "1-40", "--cpus", "2", "--account", "genomics"], `[ $XCE_ARRAY_INDEX -le 18 ] || ${FOR_EVER}`);
  views.array = [`jobs/${sweep}`, "Timeline"];
  views.waiting = [`jobs/${submit(["--name", "pretrain-with-a-rather-long-name", "--gpus", "2", "--account", "genomics"], "true")}`, "Why it waits"];
  await shows(region(page, "Jobs"), "18 / 40");
  await shows(region(page, "Jobs"), "pretrain");
}, { keepsJobs: true });

/** The states and buttons that lie beyond the window's right edge, or that a scrolling parent cuts off. */
function cutOff() {
  const edge = (element) => Math.min(innerWidth, element.closest(".scrolls, .listing")?.getBoundingClientRect().right ?? Infinity);
  const all = [...document.querySelectorAll(".pill, .buttons > *, .choice button, #bar a, #bar button, form input, form button")];
  return all.filter((it) => it.getBoundingClientRect().right > edge(it) + 1).map((it) => it.textContent || it.name);
}

for (const [device, viewport] of [["desktop", DESKTOP], ["phone", PHONE]]) {
  for (const colorScheme of ["light", "dark"]) {
    pageTest(`every view fits a ${device} in ${colorScheme}`, async (page, go) => {
      for (const [name, [path, text]] of Object.entries(views)) {
        await go(path);
        await shows(page.locator("main"), text);
        await says(page, "Live");
        await picture(page, `${name}-${device}-${colorScheme}`, { fullPage: true });
        assert.deepEqual(await page.evaluate(cutOff), [], name);
        assert.ok(await page.evaluate(() => document.documentElement.scrollWidth <= innerWidth), name);
      }
    }, { viewport, colorScheme, keepsJobs: true });
  }
}
