// Records as a table, a line to each value.

import { own } from "./api.js";
import { boxesOf } from "./boxes.js";
import { sparkline } from "./charts.js";
import { badge, h } from "./dom.js";
import { byteSize, counted, grouped, visible } from "./format.js";
import { picture, playable, thumbnailUrl } from "./pictures.js";
import { changed, go } from "./route.js";
import { blank, className, describeMedia, flatValues, isMedia, listCell, protoText, sizeOf, valueText } from "./values.js";

const MAX_COLUMNS = 120;
const SHOWN_PROTO = 400;
/** Up to this size, statistics are quick enough to ask for just to decorate the headings. */
const SMALL_DATASET_BYTES = 500e6;

export function recordTable(source, records) {
  const all = [...source.features.values()];
  const used = all.length <= MAX_COLUMNS ? all : all.filter(({ name }) => records.some((record) => own(record.features, name)));
  const features = used.slice(0, MAX_COLUMNS);
  const type = (feature) => (feature.type ?? "no type") + (feature.feature_list ? " steps" : "");
  const headings = features.map((feature) => h("th", h("b", { title: feature.name }, visible(feature.name)), h("span.faint", type(feature))));
  if (source.info.bytes <= SMALL_DATASET_BYTES) {
    const decorate = (statistics) => (feature, at) => headings[at].append(sparkline(feature, own(statistics.features, feature.name)) ?? "");
    source.statistics().then((statistics) => features.forEach(decorate(statistics)), () => {}); // The Schema tab says why.
  }
  const row = (record) => {
    const onclick = (event) => event.target.closest("a, audio, button") || String(getSelection()) || go({ record: record.index });
    const link = h("a", { href: changed({ record: record.index }), "data-record": record.index }, record.index);
    return h("tr", { onclick }, h("th.number", link), features.map((feature) => h("td", h("div.brief", brief(source, record, feature)))));
  };
  return [
    h("div.card.scroll.records", h("table", h("thead", h("tr", h("th.number", "#"), headings)), h("tbody", records.map(row)))),
    features.length < all.length && h("p.faint", `${features.length} of ${counted(all.length, "feature")}. Open a record to see all that it has.`),
  ];
}

function brief(source, record, feature) {
  const { name } = feature;
  if (record.proto) {
    const text = protoText(record.proto);
    return h("span.values", text.slice(0, SHOWN_PROTO), (text.length > SHOWN_PROTO || own(record.cut, name)) && "…");
  }
  const nothing = blank(record, feature);
  if (nothing) return nothing;
  const [values, type, cut] = [record.features[name], record.types[name], own(record.cut, name)];
  const flat = flatValues(record, name);
  const first = flat[0];
  const amount = feature.feature_list ? badge(counted(cut?.steps ?? values.length, "step")) : values.length > 1 && badge(grouped(cut?.values ?? values.length));
  if (first?.thumbnail_url) {
    const { boxes, note } = flat.length === 1 ? boxesOf(record, source.features, first) : {};
    return [picture(thumbnailUrl(first, 160), first, boxes), amount || h("span.faint", describeMedia(first)), note];
  }
  if (isMedia(first, "audio")) return [playable("audio", first, "none"), amount];
  if (!amount && feature.max_length <= 1) {
    const label = className(feature, first);
    const isLong = type === "bytes" && !first.media_type && sizeOf(first) > 80;
    return [h(type === "bytes" ? "span.values" : "span.figures", valueText(first, type)), label && h("span.class-name", label), isLong && badge(byteSize(sizeOf(first)))];
  }
  const text = (value) => className(feature, value) ?? valueText(value, type);
  const [list, isCut] = listCell(values, text, cut?.values > flat.length, type === "bytes");
  return [list, (isCut || feature.feature_list || type === "bytes") && amount];
}
