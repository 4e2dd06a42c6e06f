// Building elements. Text only ever becomes text nodes, so data is never read as markup.

import { keepingPlace } from "./place.js";

/** h("a.tile", {href, onclick, style: {...}}, ...children); the properties are optional. */
export function h(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  if (classes.length) element.className = classes.join(" ");
  const properties = rest[0]?.constructor === Object ? rest.shift() : {};
  for (const [name, value] of Object.entries(properties)) {
    if (value == null || value === false) continue;
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (name === "style") Object.entries(value).forEach((pair) => element.style.setProperty(...pair));
    else element.setAttribute(name, value === true ? "" : value);
  }
  return fill(element, rest);
}

/** Replaces an element's children. Nested arrays are flattened; null and false are left out. */
export function fill(element, ...children) {
  const fragment = document.createDocumentFragment();
  for (const child of children.flat(Infinity)) if (child != null && child !== false) fragment.append(child);
  if (element.isConnected) keepingPlace(element, () => element.replaceChildren(fragment));
  else element.replaceChildren(fragment);
  return element;
}

export const state = (...text) => h("div.state", { role: "status" }, text);
export const failure = (error) => h("div.notice.error", { role: "alert" }, error.message);
export const badge = (text, tone) => h(tone ? `span.badge.${tone}` : "span.badge", text);

export function button(label, onclick, properties = {}) {
  return h("button", { type: "button", onclick, ...properties }, label);
}

export function form(selector, onsubmit, ...children) {
  const element = h(selector, children);
  element.addEventListener("submit", (event) => {
    event.preventDefault();
    onsubmit(Object.fromEntries(new FormData(element)));
  });
  return element;
}

export function select(options, chosen, properties) {
  return h("select", properties, options.map((value) => h("option", { value, selected: value === chosen }, value)));
}

/** A heading that starts with # is over numbers. */
export function table(headings, rows, selector = "div.card.scroll") {
  const cells = headings.map((text) => (text[0] === "#" ? h("th.number", text.slice(1)) : h("th", text)));
  return h(selector, h("table", h("thead", h("tr", cells)), h("tbody", rows)));
}

const loads = new WeakMap();

/**
 * The one way to load: shows `waiting`, then what `load(signal)` gives, or else why it failed.
 *
 * A later load in the same element aborts `signal`, and the earlier result is dropped. A load with the `key` of
 * the last one is not repeated, unless that failed. A failure that may pass has a button to try again, and
 * `brief` fits it in a picture's place. Without `waiting`, old content stays, dimmed. Never rejects.
 */
export function loadInto(element, load, options = {}) {
  const { key, waiting, brief } = options;
  const last = loads.get(element);
  if (key != null && key === last?.key) return last.done;
  last?.controller.abort();
  const turn = { key, controller: new AbortController() };
  loads.set(element, turn);
  element.setAttribute("aria-busy", "true");
  if (waiting || !element.firstChild) fill(element, waiting ?? state("Loading…"));

  function explain(error) {
    turn.key = null;
    const retry = (event) => (event.preventDefault(), loadInto(element, load, options));
    const again = error.canRetry && button("Try again", retry, { class: "small" });
    if (brief) return h("span.failure", { title: error.message }, badge(error.summary ?? "not loaded", "error"), again);
    return h("div.notice.error.row", { role: "alert" }, h("span.grow", error.message), again);
  }

  const { signal } = turn.controller;
  return (turn.done = (async () => load(signal))().catch(explain).then((content) => {
    if (signal.aborted) return;
    fill(element, content);
    element.removeAttribute("aria-busy");
  }));
}

export const pause = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));
