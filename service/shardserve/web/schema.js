// The Schema tab: each feature with its statistics, and the warnings that they give.

import { own } from "./api.js";
import { apart, beside, histogram, summaryChart, topValues } from "./charts.js";
import { comparisonPanel } from "./comparison.js";
import { badge, button, fill, h, loadInto, state, table } from "./dom.js";
import { byteSize, counted, grouped, percent, rounded, span, visible } from "./format.js";
import { valueText } from "./values.js";

const HEADINGS = ["Feature", "Type", "Length", "#Missing", "#Empty", "#Distinct", "Distribution", "Summary"];
const AT_ONCE = 200;
const SHOWN_WARNINGS = 6;

export function schemaTab(source) {
  const [notices, warnings, listing] = [h("div.stack"), h("div"), h("div.stack")];
  const opened = new Set();
  let statistics, sibling;
  let limit = AT_ONCE;

  function draw() {
    const features = [...source.features.values()];
    const drifting = new Set(statistics?.warnings.filter(({ code }) => code === "drift").map(({ feature }) => feature));
    const rows = features.slice(0, limit).map((feature) => {
      const found = own(own(statistics?.comparisons, sibling)?.features, feature.name);
      return featureRows(source, feature, own(statistics?.features, feature.name), { compared: found && { ...found, sibling }, drifts: drifting.has(feature.name), opened });
    });
    const more = features.length > limit && h("div", button(`Show more of ${grouped(features.length)}`, () => ((limit += AT_ONCE), draw())));
    fill(listing, rows.length ? table(HEADINGS, rows, "div.card.scroll.schema") : state("The records have no features."), more);
  }

  function update(latest, overlaid) {
    if (latest !== statistics) fill(warnings, findings(latest));
    [statistics, sibling] = [latest, overlaid];
    draw();
  }

  function show() {
    const bar = h("progress");
    const load = async () => {
      update(await source.statistics((progress) => (bar.value = progress)));
      return [warnings, Object.keys(statistics.siblings).length > 0 && comparisonPanel(source, statistics.siblings, update)];
    };
    loadInto(notices, load, { key: "statistics", waiting: h("div.row.faint", { role: "status" }, bar, "Reading every record for statistics…") });
  }

  draw();
  return { element: h("div.stack", notices, listing), show };
}

function findings({ warnings, records, siblings, comparisons }) {
  const isAlone = Object.keys(comparisons).length < Object.keys(siblings).length;
  if (!warnings.length) return h("span.faint", `No warnings${isAlone ? " from this split alone" : ""}, in ${counted(records, "record")}.`);
  const list = h("ul", warnings.toSorted((a, b) => Boolean(b.sibling) - Boolean(a.sibling)).map(({ message }) => h("li", message)));
  const open = warnings.length <= SHOWN_WARNINGS || warnings.some(({ sibling }) => sibling);
  return h("details.notice.warning", { open }, h("summary", h("b", counted(warnings.length, "warning"))), list);
}

const mark = (stats, figure) => (stats.approximate.includes(figure) ? "≈ " : "");

function featureRows({ info }, feature, stats, { compared, drifts, opened }) {
  const share = (label, count) => h("td.number", { "data-label": label, title: count && counted(count, "record") }, count ? percent(count, info.records) : h("span.faint", count));
  const more = h("tr.more");
  const expand = (isOpen) => {
    fill(more, isOpen && h("td", { colspan: HEADINGS.length }, particulars(feature, stats, compared)));
    more.hidden = !isOpen;
    name.ariaExpanded = String(isOpen);
    opened[isOpen ? "add" : "delete"](feature.name);
  };
  const name = button(visible(feature.name), () => expand(more.hidden), { class: "name", title: feature.name, disabled: !stats });
  expand(opened.has(feature.name));
  const steps = feature.feature_list && `${span(feature.min_steps ?? 0, feature.max_steps ?? 0)} steps × `;
  const row = h(
    "tr",
    h("th", name, drifts && h("div", badge("drifts", "warning"))),
    h("td", badge(stats?.images ? "image" : (feature.type ?? "none"))),
    h("td", { "data-label": "Length" }, steps, span(feature.min_length, feature.max_length)),
    share("Missing", info.records - feature.present),
    share("Empty", stats?.empty),
    h("td.number", { "data-label": "Distinct" }, stats && mark(stats, "distinct") + grouped(stats.distinct)),
    h("td.wide", stats && summaryChart(feature, stats, compared)),
    h("td.wide", stats && summary(stats)),
  );
  return [row, more];
}

function summary(stats) {
  const { numbers, images, sizes } = stats;
  const odd = { NaN: stats.nan, "+∞": stats.positive_infinity, "−∞": stats.negative_infinity, "of another type": stats.mistyped, unreadable: images?.unreadable };
  const flags = Object.entries(odd).map(([name, count]) => count > 0 && [badge(`${grouped(count)} ${name}`, "warning"), " "]);
  const figure = (name, text) => h("div", h("span.faint", `${name} `), text);
  const show = numbers && apart([numbers.min, numbers.max]);
  const range = (found, show) => span(found.min, found.max, show);
  return [
    numbers && figure("mean", `${show(numbers.mean)} ± ${rounded(numbers.std)}`),
    numbers && figure("median", mark(stats, "numbers.quantiles") + show(numbers.quantiles["0.5"])),
    images && h("div", Object.entries(images.formats).map(([format, count]) => `${format.toUpperCase()} ${percent(count, stats.values)}`).join(", ")),
    images?.width && figure("pixels", `${range(images.width)} × ${range(images.height)}`),
    sizes && figure("size", range(sizes, byteSize)),
    flags,
  ];
}

function particulars(feature, stats, compared) {
  const section = (title, ...content) => h("section", h("h3", title), content);
  const varying = [["Lengths", "lengths", stats.lengths], ["Steps", "steps", stats.steps], ["Sizes", "sizes", stats.sizes, byteSize], ["Widths", "images.width", stats.images?.width], ["Heights", "images.height", stats.images?.height]];
  const { numbers } = stats;
  const show = numbers && apart(Object.values(numbers.quantiles));
  const quantile = ([share, value]) => [`${Math.round(100 * share)}%`, mark(stats, "numbers.quantiles") + show(value)];
  const figures = numbers && [["min", valueText(numbers.min, feature.type)], ...Object.entries(numbers.quantiles).map(quantile), ["max", valueText(numbers.max, feature.type)]];
  return h(
    "div.row",
    section(counted(stats.values, "value"), numbers && histogram(numbers, undefined, beside(compared, "numbers"))),
    figures && section("Quantiles", h("dl", figures.map(([name, text]) => [h("dt", name), h("dd", text)]))),
    stats.top[0]?.count > 1 && !stats.images && section("Commonest", topValues(feature, stats, 10, compared)),
    varying.map(([title, name, found, show]) => found && (found.min !== found.max || compared?.histograms[name]) && section(title, histogram(found, show, beside(compared, name)))),
  );
}
