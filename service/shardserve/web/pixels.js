// Raw bytes, or a list of numbers, seen as an image of a given shape.

import { getBytes, own } from "./api.js";
import { button, failure, form, h, loadInto, select } from "./dom.js";
import { grouped } from "./format.js";
import { comfortable } from "./pictures.js";
import { current, go } from "./route.js";
import { flatValues, isPlainText, sizeOf } from "./values.js";

const TYPES = { uint8: Uint8Array, uint16: Uint16Array, int16: Int16Array, int32: Int32Array, float32: Float32Array, float64: Float64Array, base64: Uint8Array };
const MAX_SIDE = 16384;
export const FEWEST_PIXELS = 48;

/** The view's `raw` is a feature, and its `shape` is like "32x32x3,HWC,uint8"; with ",own", each record gives its height and width. */
export function rawChoice({ raw, shape }) {
  const found = /^(\d+)x(\d+)(?:x([134]))?,(HWC|CHW),(\w+)(,own)?$/.exec(shape ?? "");
  if (raw == null || !found || !own(TYPES, found[5])) return null;
  const [height, width, channels] = [found[1], found[2], found[3] ?? 1].map(Number);
  const isSane = [height, width].every((side) => side > 0 && side <= MAX_SIDE);
  return isSane ? { name: raw, height, width, channels, layout: found[4], dtype: found[5], isOwn: Boolean(found[6]) } : null;
}

const misfit = (message) => Object.assign(new Error(message), { summary: "does not fit" });

async function numbersOf(source, index, { name, dtype }, signal) {
  if (source.features.get(name).type !== "bytes") {
    return flatValues(await source.get(`records/${index}`, { features: name, whole: true }, signal), name).map(Number);
  }
  const buffer = await getBytes(source.url(`records/${index}/value`, { feature: name }), signal);
  if (dtype === "base64") {
    const text = new TextDecoder().decode(buffer).replaceAll("-", "+").replaceAll("_", "/");
    if (!/^[\w+/\s]*=*\s*$/.test(text)) throw misfit("The value is not base64.");
    return Uint8Array.from(atob(text), (character) => character.charCodeAt(0));
  }
  if (buffer.byteLength % TYPES[dtype].BYTES_PER_ELEMENT) throw misfit(`${grouped(buffer.byteLength)} bytes are not whole ${dtype} values.`);
  return new TYPES[dtype](buffer);
}

/** Anything but uint8 is stretched from its least value to its greatest. */
function paint(numbers, { height, width, channels, layout }) {
  const pixels = height * width;
  if (numbers.length !== pixels * channels) {
    throw misfit(`That shape takes ${grouped(pixels * channels)} values, but there are ${grouped(numbers.length)}.`);
  }
  let [low, high] = numbers instanceof Uint8Array ? [0, 255] : [Infinity, -Infinity];
  for (const value of numbers) if (Number.isFinite(value)) [low, high] = [Math.min(low, value), Math.max(high, value)];
  const image = new ImageData(width, height);
  image.data.fill(255);
  for (let pixel = 0; pixel < pixels; pixel++) {
    for (let band = 0; band < Math.max(channels, 3); band++) {
      const channel = band % channels;
      const value = numbers[layout === "CHW" ? channel * pixels + pixel : pixel * channels + channel];
      image.data[4 * pixel + band] = (255 * (value - low)) / (high - low || 1);
    }
  }
  const canvas = h("canvas.pixelated", { width, height });
  canvas.getContext("2d").putImageData(image, 0, 0);
  return canvas;
}

/** `styleOf` sizes the picture. A record that the choice does not fit is drawn at its own size, if it has one that does. */
export function rawPicture(source, record, choice, styleOf) {
  const element = h("span.raw");
  async function draw(signal) {
    const numbers = await numbersOf(source, record.index, choice, signal);
    const [height, width] = ownSize(record, choice.name);
    const candidates = [choice, { ...choice, height, width, channels: numbers.length / height / width }];
    const fits = (shape) => [1, 3, 4].includes(shape.channels) && shape.height * shape.width * shape.channels === numbers.length;
    const chosen = (choice.isOwn ? candidates.reverse() : candidates).find(fits) ?? choice;
    return h("span.picture", { style: styleOf(chosen) }, paint(numbers, chosen));
  }
  loadInto(element, draw, { waiting: [], brief: true });
  return element;
}

/** The features that hold the height and the width of the image `name`, or null. Those named most like it come first. */
export function sizeFeatures(names, name) {
  const shared = (other) => [...other].findIndex((character, at) => character !== name[at]);
  const sides = ["height", "width"].map((word) => names.filter((other) => other.endsWith(word)).sort((a, b) => shared(b) - shared(a))[0]);
  return sides.every(Boolean) ? sides : null;
}

const ownSize = (record, name) => sizeFeatures(Object.keys(record.features), name)?.map((side) => flatValues(record, side)[0]) ?? [];

/** The record's own height and width if they fit `count` values, or else a square. */
function guessShape(record, name, count) {
  const [height, width] = ownSize(record, name);
  if ([1, 3, 4].includes(count / height / width)) return `${height}x${width}x${count / height / width}`;
  const channels = [3, 1, 4].find((channels) => Number.isInteger(Math.sqrt(count / channels)));
  return channels ? `${Math.sqrt(count / channels)}x${Math.sqrt(count / channels)}x${channels}` : "";
}

/** A choice that fits the size of the record's feature, or null. */
export function guessChoice(record, name) {
  const values = flatValues(record, name);
  const isBytes = own(record.types, name) === "bytes";
  if (!values.length || (isBytes && (values.length > 1 || values[0].media_type || isPlainText(values[0])))) return null;
  const count = isBytes ? sizeOf(values[0]) : (own(record.cut, name)?.values ?? values.length);
  const isBase64 = /^[\w+/-]{64,}$/.test(values[0].text ?? "");
  const readings = isBase64 ? [0, 1, 2].map((padding) => [(count * 3) / 4 - padding, "base64"]) : [[count, "uint8"]];
  const choices = readings.map(([size, dtype]) => size >= FEWEST_PIXELS && rawChoice({ raw: name, shape: `${guessShape(record, name, size)},HWC,${dtype}` }));
  return choices.find(Boolean) ?? null;
}

export function pixelViewer(source, record, name) {
  const known = current().raw === name && rawChoice(current());
  const [ownHeight, ownWidth] = ownSize(record, name);
  const first = known?.isOwn && ownHeight ? { ...known, height: ownHeight, width: ownWidth } : known || guessChoice(record, name);
  const shape = first ? `${first.height}x${first.width}x${first.channels}` : "";
  const isBytes = source.features.get(name).type === "bytes";
  const output = h("div");

  function draw(fields) {
    const view = { raw: name, shape: `${fields.shape.trim().split(/\D+/).join("x")},${fields.layout},${fields.dtype ?? "float32"}` };
    const choice = rawChoice(view);
    if (!choice) return loadInto(output, () => failure(new Error("Give height x width x channels (1, 3 or 4), such as 32x32x3.")));
    if (choice.height === ownHeight && choice.width === ownWidth) view.shape += ",own";
    const showAll = () => go({ ...view, image: name, view: "grid", tab: "records", record: null });
    loadInto(output, async (signal) => [
      h("span.picture", { style: comfortable(choice) }, paint(await numbersOf(source, record.index, choice, signal), choice)),
      h("p", button("Show all records this way", showAll, { class: "small" })),
    ]);
  }

  const controls = form(
    "form.row",
    draw,
    h("input.mono", { name: "shape", value: shape, size: 12, placeholder: "32x32x3", "aria-label": "Height x width x channels" }),
    select(["HWC", "CHW"], first?.layout, { name: "layout", "aria-label": "Layout" }),
    isBytes && select(Object.keys(TYPES), first?.dtype, { name: "dtype", "aria-label": "Stored type" }),
    h("button", "Draw"),
  );
  const ontoggle = ({ target }) => target.open && shape && !output.firstChild && controls.requestSubmit();
  return h("details.viewer", { open: Boolean(known), ontoggle }, h("summary.faint", "View as an image"), controls, output);
}
