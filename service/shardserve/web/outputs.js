// The outputs of a previewed batch, and one of its rows in full.

import { boxNote, labelsOf, labelSwitch } from "./boxes.js";
import { badge, h } from "./dom.js";
import { counted, grouped, visible } from "./format.js";
import { comfortable, picture, player } from "./pictures.js";
import { changed } from "./route.js";
import { className, valueText } from "./values.js";

const shapeText = (shape) => `[${shape.map((size) => size ?? "…").join(", ")}]`;

export const about = (output) => h("span.faint", `${output.dtype} ${shapeText(output.shape)}`);
export const hasImages = (output) => output.rows.some(({ frames }) => frames);
export const itemType = ({ dtype }, value) => (dtype === "object" && typeof value !== "number" ? "bytes" : dtype);
export const displayNote = (output) =>
  output.is_rescaled ? badge("stretched to 0–255 for display", "warning") : output.has_palette && badge("a colour for each class");

export function frameNote({ images, frames }) {
  if (frames < 2) return null;
  return images.length < frames ? badge(`${grouped(images.length)} of ${counted(frames, "frame")}`, "warning") : badge(counted(frames, "frame"));
}

export function sizeOfImages({ shape }, output) {
  const isPlanar = /[( ]layout='CHW'/.test(output.spec) && [1, 3, 4].includes(shape.at(-3));
  const [height, width] = shape.length === 2 || isPlanar ? shape.slice(-2) : shape.slice(-3);
  return { height, width };
}

/** The boxes that follow the output `name` in one row. A box that was cropped away has no area. */
export function boxesFor(source, { specs }, outputs, name, at) {
  const follows = ([other, { kind, options }]) => kind === "Boxes" && options.get("image") === name && Object.hasOwn(outputs, other);
  const [boxName, spec] = [...specs].find(follows) ?? [];
  if (!spec) return { boxes: [] };
  const { order, normalized, output_order, output_normalized } = Object.fromEntries(spec.options);
  const { values, count, length } = outputs[boxName].rows[at];
  const { height, width } = sizeOfImages(outputs[name].rows[at], outputs[name]);
  const places = (output_order ?? order) === "xyxy" ? [1, 0, 3, 2] : [0, 1, 2, 3];
  const scale = (output_normalized ?? normalized) === false ? [height, width] : [1, 1];
  const whole = (other) => (Object.hasOwn(outputs, other) && outputs[other].rows[at].count === count / 4 ? outputs[other].rows[at].values : []);
  const labels = labelsOf(whole, source.features, boxName);
  const box = (_, number) => ({ sides: places.map((place, side) => values[4 * number + place] / scale[side % 2]), label: labels[number] });
  const boxes = Array.from({ length: values.length / 4 }, box);
  const drawn = boxes.filter(({ sides: [top, left, bottom, right] }) => bottom > top && right > left);
  const flat = Math.min(boxes.length, length ?? Infinity) - drawn.length;
  return { boxes: drawn, note: [boxNote(boxes.length, count / 4), flat > 0 && badge(`${grouped(flat)} ${flat > 1 ? "boxes" : "box"} with no area`)] };
}

/** `batch` is the preview of that row alone. */
export function describeRow(source, number, plan, { indices, size, errors, outputs, attributes }) {
  const attribute = (part, name) => attributes[`${part}['${name}']`]?.rows[0].values;

  function content(name, output) {
    const [row] = output.rows;
    if (row.images.length) return images(name, output, boxesFor(source, plan, outputs, name, 0));
    const real = attribute("valid", name) ?? attribute("segment_ids", name);
    const isPadding = (item) => (real ? real[item] != null && !real[item] : row.length != null && item >= row.length);
    return values(source.features.get(name), output, isPadding);
  }

  function images(name, output, { boxes, note }) {
    const [row] = output.rows;
    const image = sizeOfImages(row, output);
    const valid = attribute("valid", name);
    const file = (frame) => ({ href: row.images[frame], download: `row-${number}-${name}${row.frames > 1 ? `-${frame}` : ""}.png` });
    const remark = (frame) => (valid?.length === row.frames ? !valid[frame] : frame >= (row.length ?? Infinity)) && "padding";
    const notes = h("div.row", note, frameNote(row), displayNote(output), boxes.some(({ label }) => label) && labelSwitch());
    if (row.images.length > 1) return [player(row.images, image, file, remark), notes];
    return [picture(row.images[0], image, boxes, comfortable(image)), notes, h("a", file(0), "Download")];
  }

  const field = (label, output, shown) => {
    const [{ shape, length }] = output.rows;
    const facts = [`${output.dtype} ${shapeText(shape)}`, length != null && `length ${grouped(length)}`].filter(Boolean).join(" · ");
    return h("tr", h("th", h("span.mono", visible(label)), h("small.faint", facts)), h("td", h("div.stack", shown)));
  };
  const entries = Object.entries(outputs).toSorted(([, a], [, b]) => hasImages(b) - hasImages(a));
  const records = attributes.indices?.rows[0].values ?? indices;
  const links = records.map((index, at) => [at > 0 && ", ", h("a", { href: changed({ row: null, record: index }) }, index)]);
  return [
    h("div.facts", h("span", `Of ${counted(size, "row")} at step ${plan.step}`), h("span", records.length > 1 ? "From records " : "From record ", links)),
    errors[number] && h("div.notice.warning", `This row is masked: ${errors[number]}`),
    h("div.card", h("table.fields", h("tbody", entries.map(([name, output]) => field(name, output, content(name, output))), Object.entries(attributes).map(([name, output]) => field(`batch.${name}`, output, values(null, output, () => false)))))),
  ];
}

/** A row's values: a line for each item of its first axis if it has several, with padding set apart. */
function values(feature, output, isPadding) {
  const [{ shape, values: flat, count, lengths }] = output.rows;
  const text = (value) => valueText(value, itemType(output, value), Infinity) + (className(feature, value) ? ` (${className(feature, value)})` : "");
  const isNested = shape.length > 1 || lengths;
  const runs = [];
  for (let item = 0, at = 0; item < (shape[0] ?? 1) && at < flat.length + Boolean(lengths?.[item] === 0); item++) {
    const part = flat.slice(at, (at += lengths?.[item] ?? count / (shape[0] ?? 1))).map(text).join(", ");
    const kind = isPadding(item) ? "span.padding" : "span";
    if (runs.at(-1)?.kind !== kind) runs.push({ kind, texts: [] });
    runs.at(-1).texts.push(isNested ? `${item}: [${part}]` : part);
  }
  const separator = isNested || output.dtype === "object" ? "\n" : ", ";
  const run = ({ kind, texts }, at) => [at > 0 && separator, h(kind, texts.join(separator))];
  return [
    count ? h("div.values", { tabindex: 0 }, runs.map(run)) : h("span.absent", "empty"),
    runs.some(({ kind }) => kind === "span.padding") && h("small.faint", "Padding is ", h("span.padding", "shaded"), "."),
    flat.length < count && badge(`the first ${grouped(flat.length)} of ${counted(count, "value")}`, "warning"),
    flat.some((value) => value?.cut) && badge("long values are cut at …", "warning"),
  ];
}
