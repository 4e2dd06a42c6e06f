// The Batch preview tab: choose specs, a seed and a step, and see what training gets.

import { own, post } from "./api.js";
import { badge, button, fill, form, h, loadInto, select, table } from "./dom.js";
import { visible } from "./format.js";
import { fitting, picture, playOnHover } from "./pictures.js";
import { changed, go } from "./route.js";
import { HINTS, orderOf, parseOptions, servedSpecs, specsJson, specsOf } from "./specs.js";
import { className, valueText } from "./values.js";

const LABELS = { batch_size: "Batch size", seed: "Seed", epoch: "Epoch", step: "Step" };
const MAX_EDITED = 300;
const SHOWN_VALUES = 8;

export function previewTab(source) {
  const [editor, result] = [h("div"), h("div.stack")];
  let edited;

  async function load(view) {
    const [specs, order] = [await specsOf(source, view), orderOf(view)];
    if (edited !== JSON.stringify(specs)) fill(editor, specEditor(source, specs, order));
    edited = JSON.stringify(specs);
    for (const [name, value] of Object.entries(order)) editor.querySelector(`[name=${name}]`).value = value;
    const numbers = Object.entries(order).map(([name, digits]) => `"${name}":${digits}`);
    const body = `{"features":${specsJson(specs)},"where":${JSON.stringify(view.where ?? null)},${numbers}}`;
    const filter = view.where && h("p.faint", "Filtered by ", h("code", view.where));
    return [filter, showBatch(source, specs, await post(source.url("preview"), body))];
  }

  return {
    element: h("div.stack", editor, result),
    async show(view) {
      const key = JSON.stringify({ ...view, record: undefined });
      await loadInto(result, () => load(view), { key });
    },
  };
}

function specEditor(source, specs, order) {
  const all = { ...servedSpecs(source), ...specs };
  const rank = ([, [kind]]) => Number(["Fixed", "VarLen"].includes(kind));
  const rows = Object.entries(all).sort((a, b) => rank(a) - rank(b)).slice(0, MAX_EDITED).map(([name, [kind, text]]) => {
    const use = h("input", { type: "checkbox", checked: Boolean(own(specs, name)) });
    const options = h("input.mono", { type: "text", value: text, placeholder: HINTS[kind], spellcheck: "false", "aria-label": `Options of ${name}` });
    const onchange = () => Object.assign(options, { value: "", placeholder: HINTS[menu.value] });
    const menu = select(Object.keys(HINTS), kind, { "aria-label": `Spec of ${name}`, onchange });
    const element = h("tr", h("th", h("label", use, h("span.mono", visible(name)))), h("td", menu), h("td", options));
    return { element, read: () => (use.checked ? [[name, [menu.value, options.value]]] : []) };
  });
  const chosen = () => JSON.stringify(Object.fromEntries(rows.flatMap(({ read }) => read())));
  const field = ([name, label]) => h("label", label, h("input", { name, type: "number", required: true, value: order[name], min: name === "seed" ? null : Number(name === "batch_size") }));
  const next = () => (element.elements.step.stepUp(), element.requestSubmit());
  const element = form(
    "form.stack",
    (fields) => go({ ...fields, specs: chosen() }),
    table(["Feature", "Spec", "Options"], rows.map((row) => row.element), "div.card.scroll.specs"),
    h("div.row", Object.entries(LABELS).map(field), h("button.primary", "Show batch"), button("Next step", next)),
  );
  return element;
}

const shapeText = (shape) => `[${shape.map((size) => size ?? "…").join(", ")}]`;
const hasImages = (output) => output.rows.some(({ images }) => images.length);

function showBatch(source, specs, { indices, errors, outputs }) {
  const entries = Object.entries(outputs);
  const plain = entries.filter(([, output]) => !hasImages(output));
  const about = (output) => h("span.faint", `${output.dtype} ${shapeText(output.shape)}`);
  const link = (index) => ({ href: changed({ record: index }) });

  const gallery = ([name, output]) => {
    const boxSpecs = entries.filter(([other]) => specs[other][0] === "Boxes").map(([other, { rows }]) => ({ ...parseOptions(other, specs[other][1]), rows }));
    const boxes = boxSpecs.find(({ image }) => image === name);
    const tile = (row, at) => h("a.card.tile", link(indices[at]), h("span.stage", pixels(row, output, boxes && { ...boxes, values: boxes.rows[at].values })), h("span.caption.faint", `#${indices[at]}`));
    const note = output.is_rescaled && badge("stretched to 0–255 for display", "warning");
    return [h("div.row", h("b.mono", visible(name)), about(output), note), h("div.grid", output.rows.map(tile))];
  };
  const headings = plain.map(([name, output]) => h("th", h("b", { title: name }, visible(name)), about(output)));
  const row = (index, at) => h("tr", h("th.number", h("a", link(index), index)), plain.map(([name, output]) => h("td", cell(source.features.get(name), output, output.rows[at]))));
  const total = entries[0][1].shape[0];
  return [
    total > indices.length && h("p.faint", `The first ${indices.length} of ${total} rows.`),
    Object.entries(errors).map(([at, error]) => h("div.notice.warning", `Row ${at} is masked: ${error}`)),
    entries.filter(([, output]) => hasImages(output)).map(gallery),
    plain.length > 0 && h("div.card.scroll.records", h("table", h("thead", h("tr", h("th.number", "#"), headings)), h("tbody", indices.map(row)))),
  ];
}

function pixels({ images, shape }, output, boxes) {
  if (!images.length) return h("span.absent", "not shown");
  const isPlanar = /[( ]layout='CHW'/.test(output.spec);
  const [height, width] = shape.length === 2 || isPlanar ? shape.slice(-2) : shape.slice(-3);
  const element = picture(images[0], { height, width }, boxes ? drawnBoxes(boxes, height, width) : [], fitting({ height, width }));
  return images.length > 1 ? playOnHover(element, images) : element;
}

/** A box that was cropped away has no area. */
function drawnBoxes({ values, order, normalized, output_order, output_normalized }, height, width) {
  const places = (output_order ?? order) === "xyxy" ? [1, 0, 3, 2] : [0, 1, 2, 3];
  const scale = (output_normalized ?? normalized) === false ? [height, width] : [1, 1];
  const box = (_, at) => ({ sides: places.map((place, side) => values[4 * at + place] / scale[side % 2]) });
  const boxes = Array.from({ length: values.length / 4 }, box);
  return boxes.filter(({ sides: [top, left, bottom, right] }) => bottom > top && right > left);
}

function cell(feature, { dtype }, { shape, values, length }) {
  const type = (value) => (dtype === "object" && typeof value !== "number" ? "bytes" : dtype);
  const texts = values.slice(0, SHOWN_VALUES).map((value) => className(feature, value) ?? valueText(value, type(value)));
  const text = shape.length ? `[${texts.join(", ")}${values.length > SHOWN_VALUES ? ", …" : ""}]` : texts[0];
  return h("div.brief", h("span.values", text), length != null && badge(`length ${length}`));
}
