// Numbers, sizes and names as text.

export const grouped = (number) => number.toLocaleString("en-US");
export const counted = (count, noun) => `${grouped(count)} ${noun}${count === 1 ? "" : "s"}`;

export function byteSize(bytes) {
  const power = Math.min(5, Math.floor(Math.log10(Math.max(bytes, 1)) / 3));
  return power ? `${Number((bytes / 1000 ** power).toPrecision(3))} ${" kMGTP"[power]}B` : `${bytes} B`;
}

export function percent(part, whole) {
  const share = (100 * part) / whole;
  if (part && share < 0.1) return "<0.1%";
  return part < whole && share > 99.9 ? ">99.9%" : `${Number(share.toFixed(1))}%`;
}

/** The shortest digits that give the same float32. A string is NaN or an infinity. */
export function float32(value) {
  if (typeof value === "string") return value;
  if (Object.is(value, -0)) return "-0";
  let digits = 1;
  while (digits < 9 && Math.fround(Number(value.toPrecision(digits))) !== value) digits++;
  return String(Number(value.toPrecision(digits)));
}

/** Four significant digits, but never fewer than the whole part has: large numbers that differ must read so. */
export function rounded(number) {
  if (typeof number === "string" && /^-?\d+$/.test(number)) return grouped(BigInt(number));
  const value = Number(number);
  const size = Math.abs(value);
  if (size >= 2 ** 64 && size < Infinity) return Number(value.toPrecision(9)).toExponential().replace("+", "");
  if (size && size < 1e-4) return value.toExponential(3);
  return size >= 1000 ? grouped(Math.round(value)) : String(Number(value.toPrecision(4)));
}

export function span(least, greatest, show = grouped) {
  return least === greatest ? show(least) : `${show(least)}–${show(greatest)}`;
}

/** Control characters, and those that reverse the text around them, as escapes. */
export function visible(text) {
  const escape = (character) => `\\u{${character.codePointAt(0).toString(16)}}`;
  return text.replace(/[\0-\b\v-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g, escape);
}

export const KINDS = { example: "Example", sequence_example: "SequenceExample", bytes: "Not Examples" };
