// Images with their boxes, and clips.

import { local, request } from "./api.js";
import { drawBox } from "./boxes.js";
import { badge, button, fill, h, loadInto } from "./dom.js";

const FRAME_MILLISECONDS = 125;
const SMALL = 128;

export const thumbnailUrl = (image, size) => `${local(image.thumbnail_url)}&size=${size}`;

/** A browser does not say why media failed, so the server is asked. Gives the element that shows the reason. */
function whyNot(media) {
  const element = h("span.why-not");
  const isImage = media instanceof HTMLImageElement;
  const loaded = isImage ? "load" : "loadedmetadata";
  let isReloading = false;

  async function reload(signal) {
    const { src } = media;
    await request(src, { signal, headers: { Range: "bytes=0-0" }, cache: "no-store" }).catch((error) => {
      throw Object.assign(error, { summary: error.code === "bad_image" ? "cannot be decoded" : null });
    });
    isReloading = true;
    const outcome = await new Promise((resolve) => {
      for (const name of [loaded, "error"]) media.addEventListener(name, () => resolve(name), { once: true });
      Object.assign(media, isImage ? { loading: "eager" } : { preload: "metadata" }, { src });
    });
    isReloading = false;
    if (outcome === "error") throw Object.assign(new Error("The browser cannot show this value."), { summary: "cannot be shown", canRetry: true });
  }

  media.addEventListener("error", () => isReloading || loadInto(element, reload, { waiting: [], brief: true }), true);
  media.addEventListener(loaded, () => element.firstChild && loadInto(element, () => null, { waiting: [] }));
  return element;
}

/** `image` has a width and a height. `style` sizes the picture. */
export function picture(src, image, boxes = [], style = {}) {
  const { width, height } = image;
  const selector = Math.max(width, height) <= SMALL ? "img.pixelated" : "img";
  const img = h(selector, { src, alt: "", loading: "lazy", style: { "aspect-ratio": `${width} / ${height}` } });
  return h("span.picture", { style }, img, boxes.map(drawBox), whyNot(img));
}

/** `tag` is audio or video. */
export function playable(tag, value, preload) {
  const media = h(tag, { controls: true, preload, src: local(value.url) });
  return [media, whyNot(media)];
}

/** The style that fits an image within a stage whose width is `shape` times its height. */
export const fitting = ({ width, height }, shape = 1) => ({ width: `${100 * Math.min(1, width / height / shape)}%` });

/** The style that shows an image at a comfortable size. */
export function comfortable({ width, height }) {
  const longest = Math.max(width, height);
  return { "max-width": `${Math.max(8, (width * Math.min(Math.max(longest, 280), 560)) / longest)}px` };
}

/** Steps a picture through `sources` while `isPlaying()`. Gives a function that shows a frame. */
function animate(element, sources, isPlaying, onFrame) {
  const img = element.querySelector("img");
  let frame = 0;
  const show = (number) => {
    frame = number % sources.length;
    img.src = sources[frame];
    onFrame?.(frame);
  };
  let wasShown = false;
  const timer = setInterval(() => {
    if (img.isConnected) wasShown = true;
    else if (wasShown) clearInterval(timer);
    if (img.complete && isPlaying()) show(frame + 1);
  }, FRAME_MILLISECONDS);
  return show;
}

export function playOnHover(element, sources) {
  animate(element, sources, () => element.closest(".tile")?.matches(":hover, :focus"));
  return element;
}

/** A clip with its controls. `file(frame)` gives the properties of a link to download it; `remark(frame)`, a word on it. */
export function player(sources, image, file, remark) {
  const element = picture(sources[0], image, [], comfortable(image));
  const [counter, download, note] = [h("span.faint.frame-number"), h("a", "Download frame"), h("span")];
  let isPlaying = false;
  const play = (value) => (toggle.textContent = (isPlaying = value) ? "Pause" : "Play");
  const toggle = button("Play", () => play(!isPlaying), { class: "small" });
  const oninput = () => (play(false), show(Number(slider.value)));
  const slider = h("input", { type: "range", min: 0, max: sources.length - 1, "aria-label": "Frame", oninput });
  const show = animate(element, sources, () => isPlaying, (frame) => {
    slider.value = frame;
    counter.textContent = `${frame + 1} / ${sources.length}`;
    Object.assign(download, file(frame));
    fill(note, remark?.(frame) && badge(remark(frame)));
  });
  show(0);
  return [element, h("div.row", toggle, slider, counter, download, note)];
}
