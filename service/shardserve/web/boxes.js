// Finding a record's bounding boxes, by the names that the Object Detection API and TFDS use.

import { own } from "./api.js";
import { badge, h } from "./dom.js";
import { grouped } from "./format.js";
import { className, flatValues } from "./values.js";

const SIDES = ["ymin", "xmin", "ymax", "xmax"];
const HUES = ["#ffd43b", "#4ee0a5", "#ff8fab", "#66d4ff", "#ffa94d", "#c4a7ff", "#b5e853", "#f1f3f5"];
const LABELS = ["class/text", "label", "class/label", "labels", "type", "category", "class"];
const MAX_BOXES = 2048;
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

const labelFeatures = (boxName) => LABELS.map((suffix) => boxName.replace(/(b?box(es)?[/_]?)?(ymin)?$/, "") + suffix);

/** Where a record's boxes or their labels were cut, fetches more of them, into its `uncut`. */
export async function loadBoxes(source, records, signal) {
  const sides = boxFeatures(source.features);
  const features = sides.length ? [...sides, ...labelFeatures(sides[0]).filter((name) => source.features.has(name))] : [];
  const load = async (record) => (record.uncut = await source.get(`records/${record.index}`, { features, max_values: 4 * MAX_BOXES }, signal));
  await Promise.all(records.filter((record) => features.some((name) => own(record.cut, name))).map(load));
}

export const boxNote = (drawn, total) => drawn < total && badge(`${grouped(drawn)} of ${grouped(total)} boxes`, "warning");

/** The boxes to draw, and a note if they are not all. */
export function boxesOf(shown, features, image) {
  const [names, record] = [boxFeatures(features), shown.uncut ?? shown];
  if (!names.length) return { boxes: [] };
  const lists = names.map((name) => flatValues(record, name));
  const countOf = (lengths, choose) => (names.length === 1 ? Math.floor(lengths[0] / 4) : choose(...lengths));
  const count = Math.min(MAX_BOXES, countOf(lists.map((list) => list.length), Math.min));
  const total = countOf(names.map((name, at) => own(record.cut, name)?.values ?? lists[at].length), Math.max);
  const sides = (at) => (names.length === 1 ? lists[0].slice(4 * at, 4 * at + 4) : lists.map((list) => list[at]));
  const scale = areInPixels(lists) ? [image.height, image.width] : [1, 1];
  const labels = labelsOf((name) => flatValues(record, name), features, names[0]);
  const box = (_, at) => ({ sides: sides(at).map((side, place) => side / scale[place % 2]), label: labels[at] });
  return { boxes: Array.from({ length: count }, box), note: boxNote(count, total) };
}

export function labelsOf(valuesOf, features, boxName) {
  const found = labelFeatures(boxName).find((name) => valuesOf(name).length);
  const text = (value) => className(features.get(found), value) ?? (typeof value === "object" ? "" : String(value));
  return found ? valuesOf(found).map(text) : [];
}

const showsLabels = () => !document.body.classList.contains("no-labels");

export function matchLabelSwitches() {
  for (const input of document.querySelectorAll("input[name=labels]")) input.checked = showsLabels();
}

/** A checkbox that shows or hides the labels of all boxes. */
export function labelSwitch() {
  const onchange = ({ target }) => (document.body.classList.toggle("no-labels", !target.checked), matchLabelSwitches());
  return h("label", h("input", { type: "checkbox", name: "labels", checked: showsLabels(), onchange }), "Box labels");
}

export function drawBox({ sides: [top, left, bottom, right], label }) {
  if (!hues.has(label)) hues.set(label, HUES[hues.size % HUES.length]);
  const share = (part) => `${100 * part}%`;
  const place = { top: share(top), left: share(left), width: share(right - left), height: share(bottom - top) };
  const selector = `span.box${top < 0.14 ? ".high" : ""}${left > 0.55 ? ".right" : ""}`;
  return h(selector, { style: { ...place, "--hue": hues.get(label) } }, label && h("span", label));
}
