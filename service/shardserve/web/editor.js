// The preview's form: specs, windows or chunks, transforms, and which batch to show.

import { own } from "./api.js";
import { button, fill, form, h, select, table } from "./dom.js";
import { counted, grouped, visible } from "./format.js";
import { fromTagged, python } from "./literals.js";
import { CUTS, transformsOf } from "./plan.js";
import { go } from "./route.js";
import { areSame, offeredSpecs, partitionSpecs, SPECS, specsInUrl } from "./specs.js";

const LABELS = { batch_size: "Batch size", seed: "Seed", epoch: "Epoch", step: "Step" };
const AT_ONCE = 300;
/** How many of a source's features the reader has had listed. */
const listed = new WeakMap();

const optionsInput = (what, properties) => h("input.mono.options", { type: "text", spellcheck: "false", autocomplete: "off", "aria-label": `Options of ${what}`, ...properties });

/** `defaults` are the specs of an address that has none; `loaded` are the server's transforms. */
export function batchEditor(source, view, specs, defaults, loaded) {
  const [features, transforms] = [specTable(source, view, specs, defaults), transformList(view, loaded)];
  const field = ([name, label]) => h("label", label, h("input", { name, type: "number", required: true, min: name === "seed" ? null : Number(name === "batch_size") }));
  const submit = ({ rows, cut, ...order }) => go({ ...order, ...features.read(), ...transforms.read(), rows: own(CUTS, rows) ? rows : null, cut });
  const next = () => (element.elements.step.stepUp(), element.requestSubmit());
  const element = form(
    "form.stack",
    submit,
    features.element,
    cutRow(view),
    transforms.element,
    h("div.row", Object.entries(LABELS).map(field), h("button.primary", "Show batch"), button("Next step", next)),
  );
  return element;
}

/** The address has the ticked specs in `specs`, and those that were edited and then unticked in `unused`. */
function specTable(source, view, specs, defaults) {
  const offered = { ...offeredSpecs(source), ...partitionSpecs(source), ...defaults };
  const all = { ...offered, ...specsInUrl(view.unused ?? "{}"), ...specs };
  const entries = Object.entries(all).map(([name, [kind, text]]) => ({ name, kind, text, isUsed: Boolean(own(specs, name)) }));
  const rank = ({ kind }) => Number(["Fixed", "VarLen"].includes(kind));
  const sorted = entries.toSorted((a, b) => rank(a) - rank(b));
  const element = h("div.stack");

  function row(entry) {
    const use = h("input", { type: "checkbox", checked: entry.isUsed, "aria-label": `Read ${entry.name}`, onchange: () => (entry.isUsed = use.checked) });
    const options = optionsInput(entry.name, { value: entry.text, placeholder: SPECS[entry.kind][1], oninput: () => (entry.text = options.value) });
    const onchange = () => {
      Object.assign(entry, { kind: menu.value, text: "" });
      Object.assign(options, { value: "", placeholder: SPECS[menu.value][1] });
    };
    const menu = select(Object.keys(SPECS), entry.kind, { "aria-label": `Spec of ${entry.name}`, onchange });
    return h("tr", h("th", h("label", use, h("span.mono", visible(entry.name)))), h("td", menu), h("td", options));
  }

  function draw(limit) {
    listed.set(source, limit);
    const ticked = sorted.slice(limit).filter(({ isUsed }) => isUsed).length;
    const note = `${grouped(limit)} of ${counted(sorted.length, "feature")} are listed. The batch has ${grouped(ticked)} of the rest too.`;
    const more = sorted.length > limit && h("div.row.faint", note, button("List more", () => draw(limit + AT_ONCE), { class: "small" }));
    fill(element, table(["Feature", "Spec", "Options"], sorted.slice(0, limit).map(row), "div.card.scroll.specs"), more);
  }

  function read() {
    const byName = (chosen) => Object.fromEntries(chosen.map(({ name, kind, text }) => [name, [kind, text]]));
    const used = byName(entries.filter(({ isUsed }) => isUsed));
    const unused = entries.filter(({ name, kind, text, isUsed }) => !isUsed && String([kind, text]) !== String(own(offered, name)));
    return { specs: areSame(used, defaults) ? null : JSON.stringify(used), unused: unused.length ? JSON.stringify(byName(unused)) : null };
  }

  draw(listed.get(source) ?? AT_ONCE);
  return { element, read };
}

function cutRow(view) {
  const options = optionsInput("the rows", { name: "cut", value: view.cut });
  const match = () => Object.assign(options, { hidden: !CUTS[menu.value], disabled: !CUTS[menu.value], placeholder: CUTS[menu.value]?.[1] ?? "" });
  const menu = select(["records", ...Object.keys(CUTS)], view.rows, { name: "rows", "aria-label": "Rows", onchange: match });
  match();
  return h("div.row", h("label", "Rows", menu), options);
}

function transformList(view, loaded) {
  const chosen = transformsOf(view).map(([name, text]) => ({ name, text }));
  const element = h("div.stack", { hidden: !loaded.length && !chosen.length });

  function row(entry, at) {
    const { doc, options = {}, required } = loaded.find(({ name }) => name === entry.name) ?? {};
    const placeholder = Object.entries(options).map(([name, value]) => `${name}=${required.includes(name) ? "…" : python(fromTagged(value))}`).join(", ");
    const input = optionsInput(`the transform ${entry.name}`, { value: entry.text, placeholder, oninput: () => (entry.text = input.value) });
    const remove = button("Remove", () => (chosen.splice(at, 1), draw()), { class: "small", "aria-label": `Remove ${entry.name}` });
    return h("div.row", h("span.faint", at ? "then" : "Apply"), h("b.mono", { title: doc }, visible(entry.name)), input, remove);
  }

  function draw() {
    const onchange = ({ target }) => (chosen.push({ name: target.value, text: "" }), draw());
    const menu = select(loaded.map(({ name }) => name), null, { "aria-label": "Add a transform", onchange });
    menu.prepend(h("option", { selected: true, disabled: true }, "Add a transform…"));
    menu.selectedIndex = 0;
    fill(element, chosen.map(row), loaded.length > 0 && h("div", menu));
  }

  draw();
  return { element, read: () => ({ apply: chosen.length ? JSON.stringify(chosen.map(({ name, text }) => [name, text])) : null }) };
}
