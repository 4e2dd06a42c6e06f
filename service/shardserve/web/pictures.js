// Images with their boxes, and clips.

import { local } from "./api.js";
import { drawBox } from "./boxes.js";
import { button, fill, h } from "./dom.js";

const FRAME_MILLISECONDS = 125;
const SMALL = 128;

export const thumbnailUrl = (image, size) => `${local(image.thumbnail_url)}&size=${size}`;

/** `image` has a width and a height. `style` sizes the picture. */
export function picture(src, image, boxes = [], style = {}) {
  const { width, height } = image;
  const onerror = () => fill(element, h("span.badge.error", "cannot be decoded"));
  const selector = Math.max(width, height) <= SMALL ? "img.pixelated" : "img";
  const img = h(selector, { src, alt: "", loading: "lazy", style: { "aspect-ratio": `${width} / ${height}` }, onerror });
  const element = h("span.picture", { style }, img, boxes.map(drawBox));
  return element;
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

export function clip(frames) {
  const sources = frames.map((frame) => thumbnailUrl(frame, 640));
  const element = picture(sources[0], frames[0], [], comfortable(frames[0]));
  const counter = h("span.faint.frame-number");
  let isPlaying = false;
  const play = (value) => (toggle.textContent = (isPlaying = value) ? "Pause" : "Play");
  const toggle = button("Play", () => play(!isPlaying), { class: "small" });
  const oninput = () => (play(false), show(Number(slider.value)));
  const slider = h("input", { type: "range", min: 0, max: frames.length - 1, "aria-label": "Frame", oninput });
  const show = animate(element, sources, () => isPlaying, (frame) => {
    slider.value = frame;
    counter.textContent = `${frame + 1} / ${frames.length}`;
  });
  show(0);
  return [element, h("div.row", toggle, slider, counter)];
}
