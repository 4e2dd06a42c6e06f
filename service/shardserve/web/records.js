// The Records tab: a filter, and pages of records as a table or a grid.

import { button, fill, form, h, loadInto, select, state } from "./dom.js";
import { counted, grouped } from "./format.js";
import { imageFeatures, recordGrid } from "./grid.js";
import { go, keyOf, wholeNumber } from "./route.js";
import { recordTable } from "./table.js";

const PAGE = 30;

export function recordsTab(source) {
  const text = (selector, name, label, placeholder) =>
    h(selector, { name, type: "search", placeholder, "aria-label": label, autocomplete: "off", spellcheck: "false" });
  const where = text("input.where.mono", "where", "Filter", `Filter, such as ${exampleFilter(source)}`);
  const search = text("input.search", "search", "Search text", "Search text");
  const apply = (fields) => go({ ...fields, offset: null });
  const [controls, results] = [h("div.row"), h("div")];
  let asked, typed, page;

  async function draw(view, signal) {
    const offset = wholeNumber(view.offset);
    const order = view.sample ? { shuffle: true, seed: view.sample } : {};
    const query = { offset, limit: PAGE, where: view.where, search: view.search, ...order };
    if (asked !== JSON.stringify(query)) {
      asked = page = null;
      page = await source.get("records", query, signal).catch((error) => {
        if (!signal.aborted) fill(controls);
        throw error;
      });
      asked = JSON.stringify(query);
    }
    const images = imageFeatures(source, page.records, view);
    const isGrid = images.length > 0 && (view.view ?? (images[0].isEncoded ? "grid" : "table")) === "grid";
    const image = images.find(({ name }) => name === view.image) ?? images[0];
    fill(controls, pager(page, offset, view), shuffler(view), images.length > 0 && switcher(images, image, isGrid));
    if (!page.records.length) return state(emptiness(source, page));
    return isGrid ? recordGrid(source, page.records, image) : recordTable(source, page.records);
  }

  return {
    element: h("div.stack", form("form.row.toolbar", apply, where, search, h("button.primary", "Apply")), controls, results),
    indices: () => page?.records.map(({ index }) => index),
    async show(view) {
      if (typed !== keyOf(view, "where", "search")) [where.value, search.value] = [view.where ?? "", view.search ?? ""];
      typed = keyOf(view, "where", "search");
      await loadInto(results, (signal) => draw(view, signal), { key: JSON.stringify({ ...view, record: undefined, tab: undefined }) });
    },
  };
}

function emptiness(source, page) {
  if (!source.info.records) return "This dataset has no records.";
  return page.total ? "This page is past the last record." : "No records match.";
}

function pager({ total, records }, offset, view) {
  const step = (name, label, to, disabled) => button(label, () => go({ offset: to || null }), { name, disabled, title: name, "aria-label": `${name} page` });
  const [end, last] = [offset + records.length, Math.max(0, Math.ceil(total / PAGE) - 1) * PAGE];
  const range = records.length > 0 && `${grouped(offset + 1)}–${grouped(end)} of `;
  return [
    step("First", "«", 0, !offset),
    step("Previous", "‹", Math.min(Math.max(0, offset - PAGE), last), !offset),
    step("Next", "›", end, end >= total),
    step("Last", "»", last, end >= total),
    h("span.faint.total", { role: "status" }, range, counted(total, view.where || view.search ? "matching record" : "record")),
    h("span.grow"),
  ];
}

function shuffler(view) {
  const toggle = () => go({ sample: view.sample ? null : 1 + Math.floor(Math.random() * 9999), offset: null });
  return button("Shuffle", toggle, { name: "shuffle", "aria-pressed": String(Boolean(view.sample)) });
}

function switcher(images, chosen, isGrid) {
  const choice = (label, view) => button(label, () => go({ view }), { name: view, "aria-pressed": String(isGrid === (view === "grid")) });
  const properties = { name: "image", "aria-label": "Image feature", onchange: (event) => go({ image: event.target.value }) };
  const menu = isGrid && images.length > 1 && select(images.map(({ name }) => name), chosen.name, properties);
  return [menu, choice("Table", "table"), choice("Grid", "grid")];
}

function exampleFilter({ features }) {
  const all = [...features.values()];
  const numbers = all.filter(({ type, max_length, feature_list }) => type !== "bytes" && max_length === 1 && !feature_list);
  const number = numbers.find(({ name }) => /label|class/.test(name)) ?? numbers[0];
  const name = (number ?? all[0])?.name ?? "label";
  const quoted = /^[A-Za-z_]\w*$/.test(name) ? name : `\`${name}\``;
  return number ? `${quoted} >= 1` : `len(${quoted}) > 0`;
}
