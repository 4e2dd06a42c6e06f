// Small charts of a feature's statistics.

import { h } from "./dom.js";
import { byteSize, grouped, percent, rounded } from "./format.js";
import { className, valueText } from "./values.js";

const FEW = 12;
const LONG_START = 12;

/** A way to show numbers, with as many digits as it takes for those of `numbers` that differ to read differently. */
export function apart(numbers) {
  const count = (show) => new Set(numbers.map((number) => show(number))).size;
  const withDigits = (digits) => (number) => Number(number).toLocaleString("en-US", { maximumSignificantDigits: digits });
  return [rounded, withDigits(6), withDigits(9)].find((show) => count(show) === count(String)) ?? withDigits(17);
}

function bars(counts, titles, label) {
  const tallest = Math.max(...counts);
  const height = (count) => (count ? `max(2px, ${(100 * count) / tallest}%)` : "0");
  const bar = (count, at) => h("i", { title: `${titles[at]}: ${grouped(count)}`, style: { height: height(count) } });
  return h("div.chart", { role: "img", "aria-label": label }, counts.map(bar));
}

/** What each bin holds. `ends` are the least and greatest values. */
function binTitles(edges, ends, show) {
  const isUnit = edges[1] - edges[0] === 1 && ends.every(Number.isInteger);
  return edges.slice(1).map((end, at) => (isUnit ? edges[at] : `${show(edges[at])} to ${show(end)}`));
}

function histogramBars({ histogram: { edges, counts }, min, max }) {
  return bars(counts, binTitles(edges, [min, max], apart(edges)), `Histogram from ${min} to ${max}`);
}

const axis = (ends, show = apart(ends)) => h("div.axis", ends.map((end) => h("span", show(end))));

/** With `beside`, which has an `overlay` and the `sibling`'s name, both splits are drawn on common axes. */
export function histogram(distribution, show, beside) {
  if (!beside?.overlay) return [histogramBars(distribution), axis([distribution.min, distribution.max], show)];
  const { edges, counts, sibling_counts: others, min, max } = beside.overlay;
  const totals = [counts, others].map((side) => side.reduce((sum, count) => sum + count));
  const tallest = Math.max(Math.max(...counts) / totals[0], Math.max(...others) / totals[1]);
  const bar = (selector, share) => h(selector, { "data-empty": !share, style: { height: share ? `max(2px, ${(100 * share) / tallest}%)` : "0" } });
  const bin = (title, at) => {
    const shares = `${percent(counts[at], totals[0])} here, ${percent(others[at], totals[1])} in ${beside.sibling}`;
    return h("span", { title: `${title}: ${shares}` }, bar("i", counts[at] / totals[0]), bar("i.sibling", others[at] / totals[1]));
  };
  const label = `Histogram from ${min} to ${max}, with that of ${beside.sibling}`;
  return [h("div.chart.overlay", { role: "img", "aria-label": label }, binTitles(edges, [min, max], apart(edges)).map(bin)), axis([min, max], show)];
}

/** Each value's text in full, and its label. A long start that all share is left out, or they would read alike. */
function labelled(feature, top) {
  const texts = top.map(({ value }) => className(feature, value) ?? valueText(value, feature.type, 200));
  const isText = feature.type === "bytes" || Boolean(feature.class_names);
  const shared = [...(texts[0] ?? "")].findIndex((character, at) => texts.some((text) => [...text][at] !== character));
  const short = (text) => (isText && shared > LONG_START ? `…${[...text].slice(shared - LONG_START / 2).join("")}` : text);
  return texts.map((text) => [text, h(isText ? "span.values" : "span.figures", short(text))]);
}

/** The commonest values of either split, with their share of each. */
function pairedValues(feature, stats, limit, { top, values, sibling }) {
  const labels = labelled(feature, top.slice(0, limit));
  const row = ({ count, sibling_count: other }, at) => {
    const [text, label] = labels[at];
    const [mine, theirs] = [[count, stats.values], [other, values]].map(([part, whole]) => (part == null ? "–" : percent(part, whole)));
    const style = { "--share": `${(100 * count) / stats.values}%`, "--other": `${(100 * other) / values}%` };
    return h("div", { title: `${text}: ${mine} here, ${theirs} in ${sibling}`, style }, label, h("span", h("span.faint", mine), " ", h("span.sibling", theirs)));
  };
  return h("div.shares.paired", top.slice(0, limit).map(row));
}

export function topValues(feature, stats, limit, compared) {
  if (compared?.top.length) return pairedValues(feature, stats, limit, compared);
  const about = stats.approximate.includes("top") ? "≥ " : "";
  const labels = labelled(feature, stats.top.slice(0, limit));
  const row = ({ count }, at) => {
    const [text, label] = labels[at];
    const properties = { title: `${text}: ${about}${grouped(count)}`, style: { "--share": `${(100 * count) / stats.values}%` } };
    return h("div", properties, label, h("span.faint", about, percent(count, stats.values)));
  };
  return h("div.shares", stats.top.slice(0, limit).map(row));
}

const repeats = (stats) => stats.top[0]?.count > 1 && !stats.images;

/** One distribution of a feature's comparison, as `histogram` takes it. */
export const beside = (compared, name) => compared && { overlay: compared.histograms[name], sibling: compared.sibling };

/** The one chart that says most about a feature. `compared` is its comparison with the `sibling`, if there is one. */
export function summaryChart(feature, stats, compared) {
  const isCategory = stats.distinct <= 3 || feature.class_names || feature.type === "bytes";
  const canPair = !compared || compared.top.length > 0;
  if (isCategory && canPair && stats.top.length && (repeats(stats) || stats.numbers)) return topValues(feature, stats, 3, compared);
  if (stats.numbers) return histogram(stats.numbers, undefined, beside(compared, "numbers"));
  const varies = stats.sizes && (stats.sizes.min !== stats.sizes.max || compared?.histograms.sizes);
  return varies && histogram(stats.sizes, byteSize, beside(compared, "sizes"));
}

/** Bars alone, for a table's heading. */
export function sparkline(feature, stats) {
  if (stats.distinct < 2) return null;
  if (stats.numbers && (stats.distinct > FEW || feature.type === "int64")) return histogramBars(stats.numbers);
  if (!repeats(stats)) return null;
  const top = stats.top.slice(0, FEW);
  return bars(top.map(({ count }) => count), top.map(({ value }) => valueText(value, feature.type)), "Commonest values");
}
