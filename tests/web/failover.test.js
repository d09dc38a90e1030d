// The page behind TLS, while the leader of three controllers dies. `controllers.json` has their pids.

import assert from "node:assert/strict";
import { readFileSync, writeFileSync } from "node:fs";
import { button, gate, isIn, json, pageTest, region, says, shows, submit } from "./harness.js";

const pids = JSON.parse(readFileSync("controllers.json"));

pageTest("a log, the buttons and the plots go on through a failover", async (page, go) => {
  assert.match(page.url(), /^https:/);
  const id = submit([], `echo before; ${gate("elected")}; echo after; ${gate("never")}`);
  await go(`jobs/${id}`);
  const log = region(page, "Log").locator("pre");
  await shows(log, "before");

  // With a second controller stopped nobody can lead, so the outage lasts until the page has shown it.
  const { leader } = json("cluster");
  const other = Object.keys(pids).find((name) => name !== leader);
  process.kill(pids[other], "SIGSTOP");
  process.kill(pids[leader], "SIGKILL");
  await shows(page.locator("#outage"), "The API server has lost the controller");
  await shows(region(page, "Log").getByRole("status"), "Reconnecting");
  process.kill(pids[other], "SIGCONT");
  await says(page, "Live");
  writeFileSync("elected", "");
  await shows(log, "after");
  assert.equal(await log.textContent(), "before\nafter\n");
  await button(page, "Suspend").click();
  await isIn(page, "suspended");

  await go("");
  await shows(region(page, "Controllers").getByRole("row", { name: leader }), "unreachable");
  await shows(region(page, "Load"), "1 CPUs in use");
}, { ignoreHTTPSErrors: true });
