// Finding a record's bounding boxes, by the names that the Object Detection API and TFDS use.

import { h } from "./dom.js";
import { className, flatValues } from "./values.js";

const SIDES = ["ymin", "xmin", "ymax", "xmax"];
const HUES = ["#ffd43b", "#4ee0a5", "#ff8fab", "#66d4ff", "#ffa94d", "#c4a7ff", "#b5e853", "#f1f3f5"];
const hues = new Map();

/** The features that hold boxes: four lists of sides, or one list of ymin, xmin, ymax, xmax. */
export function boxFeatures(features) {
  const names = [...features.keys()];
  for (const name of names.filter((name) => name.endsWith("xmin"))) {
    const sides = SIDES.map((side) => name.slice(0, -4) + side);
    if (sides.every((side) => features.has(side))) return sides;
  }
  return names.filter((name) => /(^|\/)b?box(es)?$/.test(name) && features.get(name).type === "float32").slice(0, 1);
}

export const areInPixels = (lists) => lists.flat().some((side) => side > 2);

export function boxesOf(record, features, image) {
  const names = boxFeatures(features);
  if (!names.length) return [];
  const lists = names.map((name) => flatValues(record, name));
  const count = Math.floor(names.length === 1 ? lists[0].length / 4 : Math.min(...lists.map((list) => list.length)));
  const sides = (at) => (names.length === 1 ? lists[0].slice(4 * at, 4 * at + 4) : lists.map((list) => list[at]));
  const scale = areInPixels(lists) ? [image.height, image.width] : [1, 1];
  const labels = labelsOf(record, features, names[0]);
  return Array.from({ length: count }, (_, at) => ({
    sides: sides(at).map((side, place) => side / scale[place % 2]),
    label: labels[at],
  }));
}

function labelsOf(record, features, boxName) {
  const parent = boxName.replace(/(b?box(es)?[/_]?)?(ymin)?$/, "");
  for (const suffix of ["class/text", "label", "class/label", "labels", "type", "category", "class"]) {
    const values = flatValues(record, parent + suffix);
    const name = (value) => className(features.get(parent + suffix), value) ?? (typeof value === "object" ? "" : String(value));
    if (values.length) return values.map(name);
  }
  return [];
}

export function drawBox({ sides: [top, left, bottom, right], label }) {
  if (!hues.has(label)) hues.set(label, HUES[hues.size % HUES.length]);
  const share = (part) => `${100 * part}%`;
  const place = { top: share(top), left: share(left), width: share(right - left), height: share(bottom - top) };
  const selector = `span.box${top < 0.14 ? ".high" : ""}${left > 0.55 ? ".right" : ""}`;
  return h(selector, { style: { ...place, "--hue": hues.get(label) } }, label && h("span", label));
}
