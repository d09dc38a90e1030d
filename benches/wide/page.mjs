// For each line [PATH, SELECTOR] of stdin, loads that view of the page afresh, waits until something
// matches, and prints the texts of all that does. An empty first line says that the page is signed in.

import { createRequire } from "node:module";
import { createInterface } from "node:readline";

const { chromium } = createRequire(new URL("../../tests/web/", import.meta.url))("playwright-core");
const PATIENCE = 60000;

/** Runs in the page. Playwright's own waits poll too seldom to time anything. */
function textsOnceDrawn([selector, patience]) {
  return new Promise((resolve, reject) => {
    setTimeout(reject, patience, new Error(`nothing matches ${selector}`));
    (function look() {
      const texts = [...document.querySelectorAll(selector)].map((it) => it.title || it.textContent);
      requestAnimationFrame(texts.some(Boolean) ? () => resolve(texts) : look);
    })();
  });
}

const browser = await chromium.launch({
  executablePath: process.argv[2],
  args: ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"],
});
const page = await browser.newPage();
const { origin } = new URL(process.env.WEB_LINK);
await page.goto(process.env.WEB_LINK);
await page.locator("#bar").getByText("Live", { exact: true }).waitFor();
console.log();

let loads = 0;
for await (const line of createInterface({ input: process.stdin })) {
  const [path, selector] = JSON.parse(line);
  // Only a change before the # makes the browser load the page again.
  await page.goto(`${origin}/?${++loads}#/${path}`);
  console.log(JSON.stringify(await page.evaluate(textsOnceDrawn, [selector, PATIENCE])));
}
await browser.close();
