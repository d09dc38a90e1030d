// Signing in and out, in several tabs, and what other users and other sites can do.

import assert from "node:assert/strict";
import { once } from "node:events";
import { createServer } from "node:http";
import { test } from "node:test";
import { browser, button, json, link, linkFor, origin, pageTest, says, shows, submit, until, xcectl } from "./harness.js";

const isSignedOut = (page) => page.getByRole("heading", { name: "Sign in" }).waitFor();
const asAnn = { address: () => linkFor("ann") };

async function newTab(page, address) {
  const tab = await page.context().newPage();
  await tab.goto(address);
  await says(tab, "Live");
  return tab;
}

pageTest("a user gets no buttons and no log for another's job, and can sign out", async (page, go) => {
  await go(`jobs/${submit(["--hold"], "echo secret")}`);
  await shows(page, "administrators see its command");
  assert.equal(await page.locator("main button").count(), 0);
  await button(page, "Sign out").click();
  await page.getByLabel("Token").fill("xce1_wrong");
  await page.keyboard.press("Enter");
  await shows(page, "not one of this cluster's");
}, asAnn);

pageTest("signing out ends every tab", async (page) => {
  const second = await newTab(page, origin);
  await button(page, "Sign out").click();
  await isSignedOut(second);
  await second.reload();
  await isSignedOut(second);
});

pageTest("a tab shows the name of the user as whom it acts", async (page, go) => {
  await go("submit");
  await page.getByLabel("Command").fill("echo a draft of ann's");
  await newTab(page, linkFor("bob"));
  await says(page, "bob");
  await shows(page, "You are now signed in as bob");
  assert.equal(await page.getByLabel("Command").inputValue(), "");
  await page.getByLabel("Command").fill("true");
  await page.getByLabel("Folder").fill("/");
  await button(page, "Submit").click();
  await page.waitForURL(/jobs\/\d+$/);
  assert.equal(json("show", page.url().split("/").at(-1)).user, "bob");
}, asAnn);

pageTest("an expired link leaves a good session alone", async (page) => {
  const expired = linkFor("bob", "--expires", "1s");
  const headers = { Authorization: `Bearer ${expired.split("=")[1]}` };
  await until("the token has expired", async () => (await fetch(`${origin}/v1/token`, { headers })).status === 401);
  const second = await newTab(page, expired);
  await shows(second, "Your earlier session goes on");
  await says(second, "ann");
  await page.reload();
  await says(page, "ann");
}, asAnn);

pageTest("a revoked token signs the tab out, with the reason", async (page, go) => {
  xcectl("access", "revoke", "--user", "eve");
  await go("usage");
  await isSignedOut(page);
  await shows(page, "revoked");
}, { address: () => linkFor("eve") });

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
