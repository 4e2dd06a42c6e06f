// Specs as the page holds them: {feature: [kind, options]}, with the options written as in Python.

import { own } from "./api.js";
import { areInPixels, boxFeatures } from "./boxes.js";
import { fromTagged, keywords, python } from "./literals.js";
import { rawChoice, sizeFeatures } from "./pixels.js";
import { flatValues, imagesOf } from "./values.js";

/** For each kind of spec, the options that it takes by position, and an example. */
export const SPECS = {
  Fixed: [["shape"], '(28, 28), dtype="float32", default=0'],
  VarLen: [["shape"], "4, flatten=True"],
  Padded: [["length", "shape", "fill", "overflow"], '128, overflow="cut"'],
  Text: [["encoding"], 'encoding="utf-8"'],
  Raw: [["stored_dtype", "shape", "transpose"], '"uint8", (32, 32, 3)'],
  Tensor: [["shape"], "(8, 8)"],
  Image: [["size", "channels", "interpolation", "antialias", "fit", "layout"], '224, fit="random_resized_crop", flip=True, scale=1/255'],
  Video: [["size", "frames"], '112, frames=8, sampling="random"'],
  Audio: [["length", "channels", "sample_rate"], '16000, sampling="random"'],
  Boxes: [["image"], '"image"'],
  Mask: [["image"], '"image", palette="indices"'],
  Record: [[], ""],
};

/** Of a schema with more keys than it lists, so many are previewed unless others are ticked. */
const MAX_OUTPUTS = 100;
const BOX_SAMPLE = 100;
const [firstRecords, firstBoxes] = [new WeakMap(), new WeakMap()];

export function servedSpecs({ schema }) {
  const text = (options) => keywords(Object.entries(options).map(([name, value]) => [name, fromTagged(value)])).join(", ");
  return Object.fromEntries(Object.entries(schema.specs).map(([name, { spec, ...options }]) => [name, [spec, text(options)]]));
}

/** A spec for every feature that the page offers. */
export function offeredSpecs(source) {
  const served = servedSpecs(source);
  return Object.keys(served).length ? served : Object.fromEntries([...source.features.keys()].map((name) => [name, ["VarLen", ""]]));
}

/** A batch has a partition key only if it is asked for. */
export function partitionSpecs({ schema }) {
  const kind = ({ type, optional }) => (optional ? "VarLen" : type === "bytes" ? "Text" : "Fixed");
  return Object.fromEntries(Object.entries(schema.partition_keys).map(([name, key]) => [name, [kind(key), ""]]));
}

export function areSame(one, other) {
  const names = Object.keys(one);
  return names.length === Object.keys(other).length && names.every((name) => String(one[name]) === String(own(other, name)));
}

export const specsOf = async (source, view, signal) => (view.specs ? specsInUrl(view.specs) : defaultSpecs(source, view, signal));

/** The server's specs, with decoders for the images of the first record. */
export async function defaultSpecs(source, view, signal) {
  const specs = new Map(Object.entries(offeredSpecs(source)).slice(0, source.schema.truncated ? MAX_OUTPUTS : undefined));
  if (!firstRecords.has(source)) firstRecords.set(source, (await source.get("records", { limit: 1, max_values: 4, max_bytes: 0 }, signal)).records[0]);
  const record = firstRecords.get(source);
  const undecoded = [...specs].filter(([name, [kind]]) => record && imagesOf(record, name).length && ["Fixed", "VarLen"].includes(kind));
  for (const [name] of undecoded) {
    const [{ height, width }] = imagesOf(record, name);
    const { feature_list, max_length } = source.features.get(name);
    const isClip = feature_list || (max_length > 1 && !record.joined.includes(name));
    const side = isClip ? 112 : 224;
    const size = `size=${python(Math.max(height, width) < side ? [height, width] : [side, side])}`;
    specs.set(name, isClip ? ["Video", view.rows === "windows" ? size : `${size}, frames=8`] : ["Image", size]);
  }
  if (record) await addBoxes(specs, source, record, signal);
  const raw = rawChoice(view);
  if (source.features.has(raw?.name) && raw.dtype !== "base64") specs.set(raw.name, rawSpec(raw, source.features));
  return Object.fromEntries(specs);
}

/** Stored sides that show the boxes' unit. The first record may have no objects. */
async function someSides(source, names, record, signal) {
  const sidesIn = (records) => records.flatMap((one) => names.map((name) => flatValues(one, name)));
  if (sidesIn([record]).flat().length) return sidesIn([record]);
  if (!firstBoxes.has(source)) firstBoxes.set(source, (await source.get("records", { limit: BOX_SAMPLE, features: names, max_values: 4 }, signal)).records);
  return sidesIn(firstBoxes.get(source));
}

async function addBoxes(specs, source, record, signal) {
  const image = [...specs].find(([, [kind]]) => kind === "Image")?.[0];
  const names = boxFeatures(source.features);
  const key = names.length === 1 ? names[0] : names[0]?.match(/^(.+)\/ymin$/)?.[1];
  if (image == null || !key) return;
  for (const name of names) specs.delete(name);
  const unit = areInPixels(await someSides(source, names, record, signal)) ? ", normalized=False" : "";
  specs.set(key, ["Boxes", `image=${python(image)}${unit}`]);
}

function rawSpec({ name, height, width, channels, layout, dtype, isOwn }, features) {
  const isBytes = features.get(name).type === "bytes";
  const sides = (isOwn && isBytes && sizeFeatures([...features.keys()], name)) || [height, width];
  const shape = python(layout === "CHW" ? [channels, ...sides] : [...sides, channels]);
  if (!isBytes) return ["Fixed", `shape=${shape}`];
  return ["Raw", `stored_dtype="${dtype}", shape=${shape}${layout === "CHW" ? ", transpose=(1, 2, 0)" : ""}`];
}

export const isPair = (pair) => Array.isArray(pair) && pair.length === 2 && pair.every((part) => typeof part === "string");

/** A part of the address that holds JSON. */
export function readJson(text, what, isValid) {
  try {
    const found = JSON.parse(text);
    if (isValid(found)) return found;
  } catch {
    // Said below.
  }
  throw new Error(`The ${what} in this address cannot be read.`);
}

export const specsInUrl = (text) => readJson(text, "specs", (specs) => Object.values(specs).every((spec) => isPair(spec) && own(SPECS, spec[0])));
