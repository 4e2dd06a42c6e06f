// One record in full, in a drawer.

import { local, own } from "./api.js";
import { boxesOf } from "./boxes.js";
import { badge, button, fill, h, loadInto } from "./dom.js";
import { byteSize, counted, grouped, visible } from "./format.js";
import { clip, comfortable, picture, thumbnailUrl } from "./pictures.js";
import { FEWEST_PIXELS, pixelViewer } from "./pixels.js";
import { current, go, wholeNumber } from "./route.js";
import { blank, className, describeMedia, flatValues, imagesOf, isMedia, protoValue, sizeOf, valueText } from "./values.js";

const LIMITS = { max_values: 2048, max_bytes: 16384 };
const MAX_ABSENT = 50;

const dialog = document.getElementById("detail");
const title = h("h2.grow");
const body = h("div.stack");
const move = (direction) => neighbours[direction] != null && go({ record: neighbours[direction] });
const arrows = [["‹", "Previous record"], ["›", "Next record"]].map(([text, label], at) => button(text, () => move(at), { "aria-label": label }));
let neighbours = [];
let shown;

fill(dialog, h("header.row", title, arrows, button("Close", () => dialog.close(), { autofocus: true })), body);
dialog.addEventListener("close", () => shown != null && !dialog.open && go({ record: null }));
dialog.addEventListener("click", (event) => event.target === dialog && event.offsetX < 0 && dialog.close());
addEventListener("keydown", (event) => {
  if (dialog.open && !event.target.closest("input, select, audio, video, .sign-in")) move(["ArrowLeft", "ArrowRight"].indexOf(event.key));
});

export function closeDetail() {
  shown = null;
  dialog.close();
  fill(body);
}

/** Shows the URL's record, if it has one. The arrows step through `indices`. */
export function showDetail(source, indices) {
  const index = wholeNumber(current().record, null);
  if (index == null) return closeDetail();
  const place = indices.indexOf(index);
  const around = place < 0 ? [index - 1, index + 1] : [indices[place - 1], indices[place + 1]];
  neighbours = around.map((other) => (other >= 0 && other < source.info.records ? other : null));
  arrows.forEach((arrow, at) => (arrow.disabled = neighbours[at] == null));
  if (!dialog.open) dialog.showModal();
  if (shown === index) return;
  shown = index;
  title.textContent = `Record ${index}`;
  loadInto(body, async () => describe(source, await source.get(`records/${index}`, LIMITS)));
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
    own(record.types, name) ?? feature.type,
    values && feature.feature_list && counted(cut?.steps ?? values.length, "step"),
    count > 1 && counted(count, "value"),
  ];
  const content = blank(record, feature) ?? showValues(source, record, feature, count);
  const whole = cut && h("a", { href: source.url(`records/${record.index}`, { features: name, whole: true }), target: "_blank" }, "Open it whole");
  return h(
    "tr",
    h("th", h("span.mono", visible(name)), h("small.faint", about.filter(Boolean).join(" · "))),
    h("td", h("div.stack", content, cut && h("div.row", badge("cut", "warning"), whole))),
  );
}

function showValues(source, record, feature, count) {
  const { name } = feature;
  const [type, flat, images] = [record.types[name], flatValues(record, name), imagesOf(record, name)];
  if (images.length > 1 && images.length === flat.length) return [clip(images), h("span.faint", describeMedia(images[0]))];
  if (flat.some((value) => value.media_type)) return flat.map((value) => showMedia(source, record, value, type));
  const text = (value) => {
    const label = className(feature, value);
    return valueText(value, type, Infinity) + (label ? ` (${label})` : "");
  };
  const lines = feature.feature_list ? record.features[name].map((step, at) => `${at}: ${text(step)}`) : flat.map(text);
  const isBlob = type === "bytes" && count === 1;
  const size = type === "bytes" ? isBlob && sizeOf(flat[0]) : count;
  const isPlainText = isBlob && typeof flat[0] === "string" && !/[\0-\b]/.test(flat[0]);
  const download = isBlob && !isPlainText && h("a", { href: source.url(`records/${record.index}/value`, { feature: name, step: record.features[name].findIndex((step) => step.length !== 0) }), download: "value.bin" }, `Download ${byteSize(size)}`);
  return [
    h("div.values", lines.join(feature.feature_list || type === "bytes" ? "\n" : ", ")),
    download,
    size >= FEWEST_PIXELS && !isPlainText && !record.proto && pixelViewer(source, record, name),
  ];
}

function showMedia(source, record, value, type) {
  if (!value.media_type) return h("div.values", valueText(value, type));
  const src = local(value.url);
  const link = h("a", { href: src, target: "_blank" }, describeMedia(value));
  if (value.thumbnail_url) return [picture(thumbnailUrl(value, 1120), value, boxesOf(record, source.features, value), comfortable(value)), link];
  if (isMedia(value, "image")) return [badge("cannot be decoded", "error"), link];
  return [h(isMedia(value, "audio") ? "audio" : "video", { controls: true, preload: "metadata", src }), link];
}
