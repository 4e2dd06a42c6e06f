// Specs as the page holds them: {feature: [kind, options]}, with the options written as in Python.

import { own } from "./api.js";
import { areInPixels, boxFeatures } from "./boxes.js";
import { rawChoice } from "./pixels.js";
import { flatValues, imagesOf } from "./values.js";

export const HINTS = {
  Fixed: 'shape=(28, 28), dtype="float32", default=0',
  VarLen: "shape=(4,), flatten=True",
  Padded: 'length=128, overflow="cut"',
  Text: 'encoding="utf-8"',
  Raw: 'stored_dtype="uint8", shape=(32, 32, 3)',
  Tensor: "shape=(8, 8)",
  Image: 'size=(224, 224), fit="random_resized_crop", flip=True',
  Video: 'size=(112, 112), frames=8, sampling="random"',
  Audio: "",
  Boxes: 'image="image"',
  Record: "",
};

const MAX_OUTPUTS = 100;
const TOKENS = /(b?)("(?:[^"\\]|\\.)*"|'[^']*')|(\w+)\s*=|\b(True|False|None)\b|,\s*(?=[)\]]|$)|[()]/g;

export function python(value) {
  if (Array.isArray(value)) return `(${value.map(python).join(", ")}${value.length === 1 ? "," : ""})`;
  if (value == null || typeof value === "boolean") return { true: "True", false: "False" }[value] ?? "None";
  if (value.int || value.float) return `${value.int ? "int" : "float"}(${JSON.stringify(String(value.int ?? value.float))})`;
  if (value.base64 == null) return JSON.stringify(value);
  return `b"${[...atob(value.base64)].map((byte) => `\\x${byte.charCodeAt(0).toString(16).padStart(2, "0")}`).join("")}"`;
}

/** Python's keyword arguments as the members of a JSON object. Numbers keep their digits. */
function jsonMembers(options) {
  return options.replace(/(int|float)\(("[-\w]+")\)/g, '{"$1":$2}').replace(TOKENS, (token, isBytes, string, name, word) => {
    if (name) return `"${name}":`;
    if (word) return word === "None" ? "null" : word.toLowerCase();
    if (!string) return { "(": "[", ")": "]" }[token] ?? "";
    const quoted = string[0] === '"' ? string : JSON.stringify(string.slice(1, -1));
    return isBytes ? JSON.stringify({ base64: btoa(JSON.parse(quoted.replaceAll("\\x", "\\u00"))) }) : quoted;
  });
}

/** Throws if the options are anything but literal values. */
export function parseOptions(name, options) {
  const keepDigits = (_, value, context) => (/^-?\d{16,}$/.test(context?.source) ? { int: context.source } : value);
  try {
    return JSON.parse(`{${jsonMembers(options)}}`, keepDigits);
  } catch {
    throw new Error(`The options of “${name}” should look like ${HINTS.Image}`);
  }
}

/** The `features` of a plan, as JSON text. */
export function specsJson(specs) {
  const member = ([name, [kind, options]]) => {
    const isEmpty = !Object.keys(parseOptions(name, options)).length;
    return `${JSON.stringify(name)}:{"spec":${JSON.stringify(kind)}${isEmpty ? "" : `,${jsonMembers(options)}`}}`;
  };
  return `{${Object.entries(specs).map(member).join(",")}}`;
}

export function servedSpecs({ schema }) {
  const text = (options) => Object.entries(options).map(([name, value]) => `${name}=${python(value)}`).join(", ");
  return Object.fromEntries(Object.entries(schema.specs).map(([name, { spec, ...options }]) => [name, [spec, text(options)]]));
}

/** The URL's specs, or else the server's with decoders for the images of the first record. */
export async function specsOf(source, view) {
  if (view.specs) return specsInUrl(view.specs);
  const served = source.schema.truncated ? [...source.features.keys()].map((name) => [name, ["VarLen", ""]]) : Object.entries(servedSpecs(source));
  const specs = new Map(served.slice(0, source.schema.truncated ? MAX_OUTPUTS : undefined));
  const [record] = (await source.get("records", { limit: 1, max_values: 4, max_bytes: 0 })).records;
  const undecoded = [...specs].filter(([name, [kind]]) => record && imagesOf(record, name).length && ["Fixed", "VarLen"].includes(kind));
  for (const [name] of undecoded) {
    const [{ height, width }] = imagesOf(record, name);
    const { feature_list, max_length } = source.features.get(name);
    const isClip = feature_list || max_length > 1;
    const side = isClip ? 112 : 224;
    const size = `size=${python(Math.max(height, width) < side ? [height, width] : [side, side])}`;
    specs.set(name, isClip ? ["Video", `${size}, frames=8`] : ["Image", size]);
  }
  addBoxes(specs, source.features, record);
  const raw = rawChoice(view);
  if (source.features.has(raw?.name) && raw.dtype !== "base64") specs.set(raw.name, rawSpec(raw, source.features.get(raw.name)));
  return Object.fromEntries(specs);
}

function addBoxes(specs, features, record) {
  const image = [...specs].find(([, [kind]]) => kind === "Image")?.[0];
  const names = boxFeatures(features);
  const key = names.length === 1 ? names[0] : names[0]?.match(/^(.+)\/ymin$/)?.[1];
  if (image == null || !key || !record) return;
  for (const name of names) specs.delete(name);
  const unit = areInPixels(names.map((name) => flatValues(record, name))) ? ", normalized=False" : "";
  specs.set(key, ["Boxes", `image=${python(image)}${unit}`]);
}

function rawSpec({ height, width, channels, layout, dtype }, { type }) {
  if (type !== "bytes") return ["Fixed", `shape=${python(layout === "CHW" ? [channels, height, width] : [height, width, channels])}`];
  const shape = layout === "CHW" ? `${python([channels, height, width])}, transpose=(1, 2, 0)` : python([height, width, channels]);
  return ["Raw", `stored_dtype="${dtype}", shape=${shape}`];
}

function specsInUrl(text) {
  try {
    const specs = JSON.parse(text);
    if (Object.values(specs).every(([kind, options]) => own(HINTS, kind) != null && typeof options === "string")) return specs;
  } catch {
    // Said below.
  }
  throw new Error("The specs in this address cannot be read.");
}

/** Batch size, seed, epoch and step, as digits: a seed may be too large for a number. */
export function orderOf(view) {
  const digits = (name, otherwise) => [name, /^-?\d+$/.test(view[name] ?? "") ? String(BigInt(view[name])) : otherwise];
  return Object.fromEntries([digits("batch_size", "16"), digits("seed", "0"), digits("epoch", "0"), digits("step", "0")]);
}
