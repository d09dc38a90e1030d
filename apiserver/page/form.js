// Forms whose refusals keep the input and mark the field.

import { h } from "./dom.js";
import { capital } from "./format.js";

/** A labelled input. It has several lines if `rows` is given, and suggests `choices` if there are any. */
export function field({ name, label, value = "", hint, placeholder, rows, isFlag, choices }) {
  const id = `field-${name}`;
  const common = { id, name, placeholder, autocomplete: "off", autocapitalize: "off", spellcheck: "false", "aria-describedby": `${id}-error` };
  const input = rows ? h("textarea", { ...common, rows }) : h("input", { ...common, type: isFlag && "checkbox", list: choices && `${id}-choices` });
  if (isFlag) input.checked = Boolean(value);
  else input.value = value;
  return h(
    "div.field",
    h("label", { for: id }, label),
    input,
    choices && h("datalist", { id: `${id}-choices` }, choices.map((it) => h("option", { value: it }))),
    h("small.error", { id: `${id}-error`, role: "alert" }),
    hint && h("small.muted", hint),
  );
}

/** Each named input's trimmed text, or whether it is ticked. */
export function valuesOf(form) {
  const named = [...form.elements].filter((input) => input.name);
  return Object.fromEntries(named.map((input) => [input.name, input.type === "checkbox" ? input.checked : input.value.trim()]));
}

export const filledIn = (values) => Object.fromEntries(Object.entries(values).filter(([, value]) => value));

function showRefusal(form, { field: name, message }) {
  const input = name && form.elements.namedItem(name);
  if (!input) {
    form.querySelector(".refusal").textContent = capital(message);
    return;
  }
  input.setAttribute("aria-invalid", "true");
  form.querySelector(`#${input.id}-error`).textContent = capital(message.replace(`${name}: `, ""));
  input.focus();
}

/**
 * A form that calls `send` with its values, one submission at a time. If `send` throws, the form stays
 * as it is, and shows why beside the field at fault or else above the `buttons`.
 */
export function form(content, buttons, send) {
  const element = h("form", { onsubmit, novalidate: true }, content, h("p.refusal.error", { role: "alert" }), h("footer", buttons));
  async function onsubmit(event) {
    event.preventDefault();
    if (element.ariaBusy) return;
    for (const message of element.querySelectorAll(".error")) message.textContent = "";
    for (const input of element.elements) input.removeAttribute("aria-invalid");
    element.ariaBusy = "true";
    try {
      await send(valuesOf(element));
    } catch (error) {
      showRefusal(element, error);
    }
    element.ariaBusy = null;
  }
  return element;
}
