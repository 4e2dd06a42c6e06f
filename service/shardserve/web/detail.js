// One record in full, in a drawer.

import { local, own } from "./api.js";
import { boxesOf, labelSwitch, loadBoxes } from "./boxes.js";
import { badge, button, fill, h, loadInto } from "./dom.js";
import { byteSize, counted, grouped, visible } from "./format.js";
import { neighbour } from "./paging.js";
import { comfortable, picture, playable, player, thumbnailUrl } from "./pictures.js";
import { FEWEST_PIXELS, pixelViewer } from "./pixels.js";
import { current, wholeNumber } from "./route.js";
import { blank, className, describeMedia, flatValues, imagesOf, isMedia, isPlainText, protoValue, sizeOf, valueText } from "./values.js";

const LIMITS = { max_values: 2048, max_bytes: 16384 };
const WIDE_LIMITS = { max_values: 100_000, max_bytes: 1 << 20 };
const MAX_ABSENT = 50;

/** The drawer's content for the view's record, if it has one. `page` gives the page of records that is shown. */
export function recordDrawer(source, view, page) {
  const index = wholeNumber(view.record, null);
  async function load(signal) {
    const record = await source.get(`records/${index}`, LIMITS, signal);
    await loadBoxes(source, [record], signal);
    return describe(source, record);
  }
  async function step(direction, signal) {
    const shown = await page?.();
    return neighbour(source, current(), shown, direction, signal);
  }
  return index != null && { noun: "record", number: index, key: `record ${index}`, load, step };
}

function describe(source, record) {
  const path = `records/${record.index}`;
  const all = [...source.features.values()];
  const present = all.filter(({ name }) => own(record.features, name) || record.malformed.includes(name));
  const features = all.length - present.length > MAX_ABSENT ? present : all;
  const hasMedia = ({ name }) => Number(Boolean(flatValues(record, name)[0]?.media_type));
  const rows = features.toSorted((a, b) => hasMedia(b) - hasMedia(a)).map((feature) => featureRow(source, record, feature));
  return [
    h(
      "div.facts",
      h("span", h("b", record.shard), `, record ${grouped(record.record)}, byte offset ${grouped(record.offset)}`),
      h("span", byteSize(record.size)),
      h("a", { href: source.url(path, { whole: true }), target: "_blank" }, "JSON"),
      h("a", { href: source.url(`${path}/raw`), download: `record-${record.index}.bin` }, "Stored bytes"),
    ),
    record.proto && h("div.card", h("ul.tree", record.proto.map(protoItem))),
    h("div.card", h("table.fields", h("tbody", rows))),
    features.length < all.length && h("p.faint", `${counted(all.length - features.length, "other feature")} absent.`),
    source.schema.truncated && h("p.faint", `The schema lists only ${counted(all.length, "feature")}. Any others of this record are in its stored bytes.`),
  ];
}

function protoItem(field) {
  const number = h("b", field.number);
  if (field.fields) return h("li", h("details", { open: true }, h("summary", number, h("span.faint", "message")), h("ul", field.fields.map(protoItem))));
  const integer = field.as_float != null && `, or the integer ${field.value}`;
  return h("li", number, h("span.values", protoValue(field, 400)), " ", h("span.faint", field.type, integer));
}

function featureRow(source, record, feature) {
  const { name } = feature;
  const [values, cut] = [own(record.features, name), own(record.cut, name)];
  const count = cut?.values ?? flatValues(record, name).length;
  const about = [
    record.joined.includes(name) ? `${feature.type}, a value for each byte, joined` : (own(record.types, name) ?? feature.type),
    own(source.schema.partition_keys, name) && "partition key",
    values && feature.feature_list && counted(cut?.steps ?? values.length, "step"),
    count > 1 && counted(count, "value"),
  ];
  const cell = h("div.stack");
  fill(cell, featureContent(source, record, feature, cell));
  const file = { href: source.url(`records/${record.index}`, { features: name, whole: true }), download: `record-${record.index}-${name}.json` };
  const whole = count > 0 && [" · ", h("a", { ...file, title: "Download as JSON", "aria-label": `Download ${name} as JSON` }, "↓\u00a0JSON")];
  return h("tr", h("th", h("span.mono", visible(name)), h("small.faint", about.filter(Boolean).join(" · "), whole)), h("td", cell));
}

/** A feature's values, and what is cut of them. More of them may be loaded into `cell`. */
function featureContent(source, record, feature, cell, isWide = false) {
  const { name } = feature;
  const nothing = blank(record, feature);
  if (nothing) return nothing;
  const [path, flat, cut] = [`records/${record.index}`, flatValues(record, name), own(record.cut, name)];
  const count = cut?.values ?? flat.length;
  async function widen(signal) {
    const wide = await source.get(path, { features: name, ...WIDE_LIMITS }, signal);
    return featureContent(source, { ...record, features: { ...record.features, ...wide.features }, cut: wide.cut }, feature, cell, true);
  }
  const more = !isWide && !record.proto && button("Show more", () => loadInto(cell, widen), { class: "small" });
  return [showValues(source, record, feature, count), cut && h("div.row", badge(cutText(record, name, cut), "warning"), more)];
}

function cutText(record, name, cut) {
  const flat = flatValues(record, name);
  if (record.proto) return "cut";
  if (flat.length < cut.values) return `the first ${grouped(flat.length)} of ${counted(cut.values, "value")}`;
  if (record.features[name].length < cut.steps) return `the first ${grouped(record.features[name].length)} of ${counted(cut.steps, "step")}`;
  return flat.length === 1 ? `the start of ${byteSize(sizeOf(flat[0]))}` : "long values are cut at …";
}

/** For each bytes value in order, the properties of a link that downloads it. */
function filesOf(source, record, { name, feature_list }) {
  const steps = feature_list ? record.features[name] : [record.features[name]];
  const file = (value, step, item) => {
    const place = [feature_list && step, steps[step].length > 1 && item].filter((part) => part !== false);
    const extension = value.media_type?.split("/")[1].replace("mpeg", "mp3") ?? (typeof value === "string" || value.text ? "txt" : "bin");
    const href = source.url(`records/${record.index}/value`, { feature: name, step, item });
    return { href, download: `${["record", record.index, name, ...place].join("-")}.${extension}` };
  };
  return steps.flatMap((values, step) => values.map((value, item) => file(value, step, item)));
}

function showValues(source, record, feature, count) {
  const { name } = feature;
  const [type, flat, images] = [record.types[name], flatValues(record, name), imagesOf(record, name)];
  const files = type === "bytes" && filesOf(source, record, feature);
  if (images.length > 1 && images.length === flat.length) {
    return [player(images.map((frame) => thumbnailUrl(frame, 640)), images[0], (frame) => files[frame]), h("span.faint", describeMedia(images[0]))];
  }
  if (flat.some((value) => value.media_type)) return flat.map((value, at) => showMedia(source, record, value, files[at]));
  const text = (value) => {
    const label = className(feature, value);
    return valueText(value, type, Infinity) + (label ? ` (${label})` : "");
  };
  const isBlob = type === "bytes" && count === 1;
  let shown = 0;
  const linked = (value) => [text(value), !isBlob && [" ", h("a", { ...files[shown], title: "Download", "aria-label": `Download value ${shown++}` }, "↓")]];
  const joined = (parts, separator) => parts.map((part, at) => [at > 0 && separator, part]);
  const stepLine = (step, at) => (files ? [`${at}: [`, joined(step.map(linked), ", "), "]"] : `${at}: ${text(step)}`);
  const lines = feature.feature_list ? record.features[name].map(stepLine) : flat.map(files ? linked : text);
  const separator = feature.feature_list || files ? "\n" : ", ";
  const size = type === "bytes" ? isBlob && sizeOf(flat[0]) : count;
  return [
    h("div.values", files ? joined(lines, separator) : lines.join(separator)),
    isBlob && h("div.downloads", h("a", files[0], `Download ${byteSize(size)}`)),
    size >= FEWEST_PIXELS && !(isBlob && isPlainText(flat[0])) && !record.proto && pixelViewer(source, record, name),
  ];
}

function showMedia(source, record, value, file) {
  const download = h("a", file, "Download");
  if (!value.media_type) return [h("div.values", valueText(value, "bytes", Infinity)), download];
  const links = [h("a", { href: local(value.url), target: "_blank" }, describeMedia(value)), download];
  if (value.thumbnail_url) {
    const { boxes, note } = boxesOf(record, source.features, value);
    return [picture(thumbnailUrl(value, 1120), value, boxes, comfortable(value)), h("div.row", links, note, boxes.some(({ label }) => label) && labelSwitch())];
  }
  if (isMedia(value, "image")) return [badge("cannot be decoded", "error"), h("div.row", links)];
  return [playable(isMedia(value, "audio") ? "audio" : "video", value, "metadata"), h("div.row", links)];
}
