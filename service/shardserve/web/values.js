// Stored values as text, and what a record's values are.

import { own } from "./api.js";
import { h } from "./dom.js";
import { byteSize, float32, visible } from "./format.js";

export const isMedia = (value, family) => value?.media_type?.startsWith(`${family}/`) ?? false;
export const isPlainText = (value) => typeof value === "string" && !/[\0-\b]/.test(value);
export const flatValues = (record, name) => own(record.features, name)?.flat() ?? [];
export const imagesOf = (record, name) => flatValues(record, name).filter((value) => value.thumbnail_url);

export function sizeOf(value) {
  if (typeof value === "string") return new TextEncoder().encode(value).length;
  return value.size ?? atob(value.base64).length;
}

export function describeMedia(value) {
  const format = value.media_type.split("/")[1].toUpperCase();
  return [format, value.width && `${value.width}×${value.height}`, byteSize(value.size)].filter(Boolean).join(" ");
}

/** Bytes that decode as UTF-8 by chance, as dark pixels do, are still shown as bytes. */
function bytesText(value, limit) {
  if (value.media_type) return describeMedia(value);
  const text = typeof value === "string" ? value : value.text;
  if (text != null && !/[\0-\b]/.test(text.slice(0, 4)) && !text.includes("\0")) {
    const isCut = value.cut || text.length > limit;
    return `"${visible(text.slice(0, limit))}${isCut ? "…" : ""}"`;
  }
  const bytes = text == null ? [...atob(value.base64)].map((c) => c.charCodeAt(0)) : [...new TextEncoder().encode(text)];
  const shown = bytes.slice(0, Math.min(limit / 10, 96));
  const hex = shown.map((byte) => byte.toString(16).padStart(2, "0")).join(" ");
  return `‹${hex}${shown.length < sizeOf(value) ? " …" : ""}›`;
}

export function valueText(value, type, limit = 80) {
  if (Array.isArray(value)) return `[${value.map((item) => valueText(item, type, limit)).join(", ")}]`;
  return type === "bytes" ? bytesText(value, limit) : type === "float32" ? float32(value) : String(value);
}

const SHOWN_VALUES = 8;
const SHOWN_CHARACTERS = 56;

/** A list for a table's cell, and whether it is cut. Numbers are cut between values, never within one. */
export function listCell(values, text, hasMore, isText) {
  let shown = values.slice(0, SHOWN_VALUES).map(text).join(", ");
  const end = isText || shown.length <= SHOWN_CHARACTERS ? -1 : shown.lastIndexOf(", ", SHOWN_CHARACTERS);
  const isCut = hasMore || values.length > SHOWN_VALUES || end > 0;
  if (end > 0) shown = shown.slice(0, end);
  const unclosed = isText ? 0 : Math.max(0, shown.split("[").length - shown.split("]").length);
  return [h(isText ? "span.values" : "span.figures", `[${shown}${isCut ? ", …" : ""}${"]".repeat(unclosed + 1)}`), isCut];
}

export function className(feature, value) {
  return feature?.type === "int64" ? feature.class_names?.[value] : undefined;
}

/** Why a record shows no values of a feature, or null if it has some. */
export function blank(record, { name, feature_list: isList }) {
  if (record.malformed.includes(name)) return h("span.badge.error", "malformed");
  const values = own(record.features, name);
  if (!values) return h("span.absent", "absent");
  if (values.length) return null;
  if (own(record.types, name) || isList) return h("span.absent", "empty");
  return h("span.absent", { title: "The key is there with no type, which counts as missing." }, "unset");
}

export function protoText(fields) {
  const show = (field) => (field.fields ? `{${protoText(field.fields)}}` : protoValue(field, 40));
  return fields.map((field) => `${field.number}: ${show(field)}`).join(", ");
}

export function protoValue({ type, value, as_float }, limit) {
  if (type === "fixed32") return float32(as_float);
  return type === "bytes" ? bytesText(value, limit) : String(as_float ?? value);
}
