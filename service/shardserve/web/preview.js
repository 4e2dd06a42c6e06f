// The Batch preview tab: choose specs, a seed and a step, and see what training gets.

import { get, post } from "./api.js";
import { labelSwitch } from "./boxes.js";
import { badge, button, fill, h, loadInto } from "./dom.js";
import { batchEditor } from "./editor.js";
import { grouped, visible } from "./format.js";
import { json } from "./literals.js";
import { about, boxesFor, describeRow, displayNote, frameNote, hasImages, itemType, sizeOfImages } from "./outputs.js";
import { fitting, picture, playOnHover } from "./pictures.js";
import { orderOf, planOf, previewBody } from "./plan.js";
import { changed, current, go, keyOf, wholeNumber } from "./route.js";
import { defaultSpecs, specsOf } from "./specs.js";
import { className, listCell, valueText } from "./values.js";

const EDITED = ["specs", "unused", "rows", "cut", "apply", "raw", "shape"];
/** The attributes that only a row in full shows. */
const DETAILS = /^(lengths|transforms|positions)\[/;

export function previewTab(source) {
  const [editor, notes, result] = [h("div"), h("div"), h("div.stack")];
  let edited, transforms, size;

  async function ask(view, signal, row) {
    const plan = planOf(view, await specsOf(source, view, signal));
    const batch = await post(source.url("preview"), json(previewBody(plan, row)), signal);
    size = batch.size;
    return [plan, batch];
  }

  async function load(view, signal) {
    transforms ??= (await get("v1/transforms", {}, signal)).transforms;
    const [specs, defaults] = [await specsOf(source, view, signal), await defaultSpecs(source, view, signal)];
    if (edited !== keyOf(view, ...EDITED)) fill(editor, batchEditor(source, view, specs, defaults, transforms));
    edited = keyOf(view, ...EDITED);
    for (const [name, value] of Object.entries(orderOf(view))) editor.querySelector(`[name=${name}]`).value = value;
    return showBatch(source, ...(await ask(view, signal)));
  }

  /** The notes stay beside an error, whose cause may be the filter. */
  function show(view) {
    const filter = view.where && h("p.faint", "Filtered by ", h("code", view.where), " ", button("Clear", () => go({ where: null, offset: null }), { class: "small" }));
    fill(notes, filter, view.search && h("p.faint", "The search text of Records does not apply to batches."));
    notes.hidden = !notes.firstChild;
    loadInto(result, (signal) => load(view, signal), { key: JSON.stringify({ ...view, record: undefined, row: undefined }) });
  }

  function drawer(view) {
    const row = wholeNumber(view.row, null);
    const step = (direction) => {
      const other = wholeNumber(current().row) + direction;
      return other >= 0 && other < size ? { row: other } : null;
    };
    const describe = async (signal) => describeRow(source, row, ...(await ask(view, signal, row)));
    return row != null && { noun: "row", number: row, key: JSON.stringify(view), load: describe, step };
  }

  return { element: h("div.stack", editor, notes, result), drawer, show };
}

function showBatch(source, plan, { indices, size, errors, outputs, attributes }) {
  const entries = Object.entries(outputs);
  const extras = Object.entries(attributes).filter(([name]) => !DETAILS.test(name)).map(([name, output]) => [`batch.${name}`, output]);
  const plain = [...entries.filter(([, output]) => !hasImages(output)), ...extras];
  const link = (at) => ({ href: changed({ row: at, record: null }), "data-row": at, title: `Row ${at}, from record ${indices[at]}` });

  function gallery([name, output]) {
    function tile(row, at) {
      const { boxes, note } = boxesFor(source, plan, outputs, name, at);
      return h("a.card.tile", link(at), h("span.stage", pixels(row, output, boxes)), h("span.caption", h("span.faint.grow", `#${indices[at]}`), note, frameNote(row)));
    }
    const grid = h("div.grid", output.rows.map(tile));
    return [h("div.row", h("b.mono", visible(name)), about(output), displayNote(output), grid.querySelector(".box span") && labelSwitch()), grid];
  }

  const headings = plain.map(([name, output]) => h("th", h("b", { title: name }, visible(name)), about(output)));
  function row(index, at) {
    const onclick = (event) => event.target.closest("a") || String(getSelection()) || go({ row: at });
    return h("tr", { onclick }, h("th.number", h("a", link(at), index)), plain.map(([name, output]) => h("td", cell(source.features.get(name), output, output.rows[at]))));
  }
  return [
    size > indices.length && h("p.faint", `The first ${indices.length} of ${grouped(size)} rows. `, h("a", { href: changed({ row: indices.length }) }, "Step through the rest")),
    Object.entries(errors).map(([at, error]) => h("div.notice.warning", `Row ${at} is masked: ${error}`)),
    entries.filter(([, output]) => hasImages(output)).map(gallery),
    plain.length > 0 && h("div.card.scroll.records.batch", h("table", h("thead", h("tr", h("th.number", "#"), headings)), h("tbody", indices.map(row)))),
  ];
}

function pixels(row, output, boxes) {
  const { images } = row;
  if (!images.length) return h("span.absent", row.frames ? "open the row to see it" : "no image");
  const image = sizeOfImages(row, output);
  const element = picture(images[0], image, boxes, fitting(image));
  return images.length > 1 ? playOnHover(element, images) : element;
}

function cell(feature, output, { shape, values, count, length }) {
  const text = (value) => className(feature, value) ?? valueText(value, itemType(output, value));
  const isText = output.dtype === "object" && typeof values[0] !== "number";
  if (!shape.length) return h("div.brief", h(isText ? "span.values" : "span.figures", text(values[0])));
  const [list, isCut] = listCell(values, text, count > values.length, isText);
  return h("div.brief", list, length != null ? badge(`length ${grouped(length)}`) : isCut && badge(grouped(count)));
}
