// Small charts of a feature's statistics.

import { h } from "./dom.js";
import { byteSize, grouped, percent, rounded } from "./format.js";
import { className, valueText } from "./values.js";

const FEW = 12;

function bars(counts, titles, label) {
  const tallest = Math.max(...counts);
  const height = (count) => (count ? `max(2px, ${(100 * count) / tallest}%)` : "0");
  const bar = (count, at) => h("i", { title: `${titles[at]}: ${grouped(count)}`, style: { height: height(count) } });
  return h("div.chart", { role: "img", "aria-label": label }, counts.map(bar));
}

function histogramBars({ histogram: { edges, counts }, min, max }) {
  const isUnit = edges[1] - edges[0] === 1 && Number.isInteger(min) && Number.isInteger(max);
  const titles = counts.map((_, at) => (isUnit ? edges[at] : `${rounded(edges[at])} to ${rounded(edges[at + 1])}`));
  return bars(counts, titles, `Histogram from ${min} to ${max}`);
}

export function histogram(distribution, show = rounded) {
  const axis = h("div.axis", h("span", show(distribution.min)), h("span", show(distribution.max)));
  return [histogramBars(distribution), axis];
}

export function topValues(feature, stats, limit) {
  const about = stats.approximate.includes("top") ? "≥ " : "";
  const row = ({ value, count }) => {
    const text = className(feature, value) ?? valueText(value, feature.type, 60);
    const properties = { title: `${text}: ${about}${grouped(count)}`, style: { "--share": `${(100 * count) / stats.values}%` } };
    return h("div", properties, h("span.values", text), h("span.faint", about, percent(count, stats.values)));
  };
  return h("div.shares", stats.top.slice(0, limit).map(row));
}

const repeats = (stats) => stats.top[0]?.count > 1 && !stats.images;

/** The one chart that says most about a feature. */
export function summaryChart(feature, stats) {
  const isCategory = stats.distinct <= 3 || feature.class_names || feature.type === "bytes";
  if (isCategory && stats.top.length && (repeats(stats) || stats.numbers)) return topValues(feature, stats, 3);
  if (stats.numbers) return histogram(stats.numbers);
  return stats.sizes && stats.sizes.min !== stats.sizes.max && histogram(stats.sizes, byteSize);
}

/** Bars alone, for a table's heading. */
export function sparkline(feature, stats) {
  if (stats.distinct < 2) return null;
  if (stats.numbers && (stats.distinct > FEW || feature.type === "int64")) return histogramBars(stats.numbers);
  if (!repeats(stats)) return null;
  const top = stats.top.slice(0, FEW);
  return bars(top.map(({ count }) => count), top.map(({ value }) => valueText(value, feature.type)), "Commonest values");
}
