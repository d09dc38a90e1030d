// Messages and questions on top of the view.

import { h } from "./dom.js";
import { field, filledIn, form } from "./form.js";

/** A failure stays for longer, as it may have to be read twice. */
const TOAST_TIMES = { done: 6000, failed: 15000, pending: 15000 };

export function toast(text, state = "done") {
  const element = h("p.toast", { "data-state": state, onclick: () => element.remove() }, text);
  document.getElementById("toasts").append(element);
  setTimeout(() => element.remove(), TOAST_TIMES[state]);
}

function open(title, makeContent) {
  const dialog = h("dialog", { "aria-label": title }, h("h2", title), makeContent(() => dialog.close()));
  dialog.addEventListener("close", () => dialog.remove());
  document.body.append(dialog);
  dialog.showModal();
}

export function closeDialogs() {
  for (const dialog of document.querySelectorAll("dialog")) dialog.close();
}

export function tell(title, content) {
  open(title, (close) => [content, h("footer", h("button", { onclick: close, autofocus: true }, "Close"))]);
}

/** Asks before an action. `send` gets the fields that are filled in, and the dialog stays until it succeeds. */
export function ask(action, warning, fields, send) {
  open(`${action}?`, (close) => {
    const buttons = [h("button", { type: "button", onclick: close }, "Back"), h("button.primary", action)];
    return form([warning && h("p", warning), fields.map(field)], buttons, async (values) => {
      await send(filledIn(values));
      close();
    });
  });
}
