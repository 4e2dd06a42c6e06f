// Records as a grid of images.

import { own } from "./api.js";
import { boxesOf } from "./boxes.js";
import { badge, h } from "./dom.js";
import { counted, grouped } from "./format.js";
import { fitting, picture, playOnHover, thumbnailUrl } from "./pictures.js";
import { guessChoice, rawChoice, rawPicture } from "./pixels.js";
import { changed } from "./route.js";
import { blank, className, flatValues, imagesOf, valueText } from "./values.js";

/** Features that hold encoded images on this page, then those that hold raw pixels, or seem to. */
export function imageFeatures(source, records, view) {
  const names = [...source.features.keys()].filter((name) => records.some((record) => imagesOf(record, name).length));
  const raw = rawChoice(view);
  const encoded = names.map((name) => ({ name, isEncoded: true }));
  const likely = [...source.features.keys()].filter((name) => /image|img|pixel/i.test(name) && name !== raw?.name);
  const guessed = likely.map((name) => records[0] && guessChoice(records[0], name)).filter(Boolean);
  return [...encoded, ...(source.features.has(raw?.name) ? [raw] : []), ...guessed.map((choice) => ({ ...choice, isGuess: true }))];
}

export function recordGrid(source, records, feature) {
  const first = feature.isEncoded ? records.flatMap((record) => imagesOf(record, feature.name))[0] : feature;
  const shape = Math.min(Math.max(first.width / first.height, 1), 16 / 9);
  const isSmall = Math.max(first.width, first.height) <= 64;
  const tile = (record) => {
    const frames = imagesOf(record, feature.name);
    const count = own(record.cut, feature.name)?.values ?? frames.length;
    const raw = (feature.isGuess && guessChoice(record, feature.name)) || feature;
    const { boxes, note } = feature.isEncoded && count === 1 && frames.length ? boxesOf(record, source.features, frames[0]) : {};
    const content = () => (feature.isEncoded ? stage(frames, boxes, shape) : rawPicture(source, record, raw, (image) => fitting(image, shape)));
    const played = frames.length < count ? badge(`${grouped(frames.length)} of ${counted(count, "frame")}`, "warning") : badge(counted(count, "frame"));
    return h(
      "a.card.tile",
      { href: changed({ record: record.index }), "data-record": record.index },
      h("span.stage", blank(record, source.features.get(feature.name)) ?? content()),
      h("span.caption", h("span.faint", `#${record.index}`), caption(source, record), note, feature.isEncoded && count > 1 && played),
    );
  };
  return h(isSmall ? "div.grid.small" : "div.grid", { style: { "--shape": shape } }, records.map(tile));
}

function stage(frames, boxes, shape) {
  const [first] = frames;
  if (!first) return h("span.absent", "not an image");
  const sources = frames.map((frame) => thumbnailUrl(frame, 384));
  const element = picture(sources[0], first, boxes, fitting(first, shape));
  return frames.length > 1 ? playOnHover(element, sources) : element;
}

/** The record's class, if a feature looks like one. */
function caption({ features }, record) {
  const likely = [...features.values()].filter(({ name, class_names }) => class_names || /label|class|caption/i.test(name));
  const rank = (feature) => (feature.class_names ? 0 : feature.type === "bytes" ? 1 : 2);
  for (const feature of likely.sort((a, b) => rank(a) - rank(b))) {
    const values = flatValues(record, feature.name).filter((value) => typeof value !== "object");
    const names = [...new Set(values.map((value) => className(feature, value) ?? value))];
    if (!names.length) continue;
    const isNumbers = typeof names[0] === "number";
    const limit = isNumbers ? 2 : 8;
    const text = names.slice(0, limit).map((name) => (isNumbers ? valueText(name, feature.type) : name)).join(", ") + (names.length > limit || own(record.cut, feature.name) ? ", …" : "");
    return isNumbers ? h("span.grow", `label ${text}`) : h("span.values.grow", text);
  }
  return h("span.grow");
}
