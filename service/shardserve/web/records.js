// The Records tab: a filter, and pages of records as a table or a grid.

import { labelSwitch, loadBoxes } from "./boxes.js";
import { button, fill, form, h, loadInto, select, state } from "./dom.js";
import { counted, grouped, visible } from "./format.js";
import { imageFeatures, recordGrid } from "./grid.js";
import { filterHelp } from "./help.js";
import { isFiltered, PAGE, pageOf, queryOf } from "./paging.js";
import { rawChoice } from "./pixels.js";
import { go, keyOf, wholeNumber } from "./route.js";
import { recordTable } from "./table.js";

export function recordsTab(source) {
  const text = (selector, name, label, placeholder) =>
    h(selector, { name, type: "search", placeholder, "aria-label": label, autocomplete: "off", spellcheck: "false" });
  const where = text("input.where.mono", "where", "Filter", `Filter, such as ${exampleFilter(source)}`);
  const search = text("input.search", "search", "Search text", "Search text");
  const apply = (fields) => go({ ...fields, offset: null });
  const [help, controls, results] = [filterHelp(), h("div.stack"), h("div")];
  const toggleHelp = ({ currentTarget }) => (currentTarget.ariaExpanded = String(!(help.hidden = !help.hidden)));
  const helpButton = button("?", toggleHelp, { "aria-label": "Filter help", title: "Filter help", "aria-expanded": "false", "aria-controls": help.id });
  let asked, typed, page, loading;

  async function read(query, signal) {
    try {
      const found = await source.get("records", query, signal);
      await loadBoxes(source, found.records, signal);
      signal.throwIfAborted();
      return found;
    } catch (error) {
      if (!signal.aborted) fill(controls);
      throw error;
    }
  }

  async function draw(view, signal) {
    const offset = wholeNumber(view.offset);
    const query = { offset, limit: PAGE, ...queryOf(view) };
    if (asked !== JSON.stringify(query)) {
      asked = page = null;
      page = await read(query, signal);
      asked = JSON.stringify(query);
    }
    const images = imageFeatures(source, page.records, view);
    const isGrid = images.length > 0 && (view.view ?? (images[0].isEncoded ? "grid" : "table")) === "grid";
    const image = images.find(({ name }) => name === view.image) ?? images[0];
    const content = !page.records.length ? state(emptiness(source, page)) : isGrid ? recordGrid(source, page.records, image) : recordTable(source, page.records);
    const labels = isGrid && content.querySelector(".box span") && labelSwitch();
    const options = h("div.row", labels, recordFinder(source, view), shuffler(view), images.length > 0 && switcher(images, image, isGrid));
    fill(controls, h("div.row.controls", pager(page, offset, view), options), rawNotice(view));
    return content;
  }

  return {
    element: h("div.stack", form("form.row.toolbar", apply, h("div.row.filter", where, helpButton), search, h("button.primary", "Apply")), help, controls, results),
    page: () => loading.then(() => page),
    show(view) {
      if (typed !== keyOf(view, "where", "search")) [where.value, search.value] = [view.where ?? "", view.search ?? ""];
      typed = keyOf(view, "where", "search");
      loading = loadInto(results, (signal) => draw(view, signal), { key: JSON.stringify({ ...view, record: undefined, tab: undefined }) });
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
  const pages = last / PAGE + 1;
  const number = h("input", { name: "page", type: "number", required: true, min: 1, max: pages, value: Math.min(Math.ceil(offset / PAGE) + 1, pages), "aria-label": "Page" });
  number.style.width = `${String(pages).length + 7}ch`;
  return h(
    "div.row",
    step("First", "«", 0, !offset),
    step("Previous", "‹", Math.min(Math.max(0, offset - PAGE), last), !offset),
    form("form", ({ page }) => go({ offset: (page - 1) * PAGE || null }), h("label", "Page", number, `of ${grouped(pages)}`)),
    step("Next", "›", end, end >= total),
    step("Last", "»", last, end >= total),
    h("span.faint.total", { role: "status" }, range, counted(total, isFiltered(view) ? "matching record" : "record")),
  );
}

/** In stored order, the page turns to the record too. */
function recordFinder({ info }, view) {
  const open = ({ record }) => go({ record: Number(record), ...(isFiltered(view) || view.sample ? {} : { offset: pageOf(record) }) });
  const input = h("input.record-number", { name: "record", type: "number", required: true, min: 0, max: info.records - 1, placeholder: "Go to record", "aria-label": "Go to record" });
  return info.records > 0 && form("form", open, input);
}

function rawNotice(view) {
  const choice = rawChoice(view);
  if (!choice) return null;
  const { name, height, width, channels, layout, dtype, isOwn } = choice;
  const shape = isOwn ? "at each record's own size" : `of ${height}×${width}×${channels}`;
  const undo = button("Undo", () => go({ raw: null, shape: null, image: null, view: null }), { class: "small" });
  return h("div.row.faint", h("span", h("code", visible(name)), ` is shown as images ${shape}, ${layout}, ${dtype}.`), undo);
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
