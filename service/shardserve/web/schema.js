// The Schema tab: each feature with its statistics, and the warnings that they give.

import { own } from "./api.js";
import { histogram, summaryChart, topValues } from "./charts.js";
import { badge, button, failure, fill, h, state, table } from "./dom.js";
import { byteSize, counted, grouped, percent, rounded, span, visible } from "./format.js";
import { valueText } from "./values.js";

const HEADINGS = ["Feature", "Type", "Length", "#Missing", "#Empty", "#Distinct", "Distribution", "Summary"];
const AT_ONCE = 200;
const SHOWN_WARNINGS = 6;

export function schemaTab(source) {
  const [notices, listing] = [h("div"), h("div.stack")];
  let statistics;
  let limit = AT_ONCE;

  function draw() {
    const features = [...source.features.values()];
    const rows = features.slice(0, limit).map((feature) => featureRows(source, feature, own(statistics?.features, feature.name)));
    const more = features.length > limit && h("div", button(`Show more of ${grouped(features.length)}`, () => ((limit += AT_ONCE), draw())));
    fill(listing, rows.length ? table(HEADINGS, rows, "div.card.scroll.schema") : state("The records have no features."), more);
  }

  async function show() {
    if (statistics) return;
    const bar = h("progress");
    fill(notices, h("div.row.faint", { role: "status" }, bar, "Reading every record for statistics…"));
    try {
      statistics = await source.statistics((progress) => (bar.value = progress));
      fill(notices, findings(statistics));
      draw();
    } catch (error) {
      fill(notices, failure(error));
    }
  }

  draw();
  return { element: h("div.stack", notices, listing), show: () => void show() };
}

function findings({ warnings, records }) {
  if (!warnings.length) return h("span.faint", `No warnings, in ${counted(records, "record")}.`);
  const list = h("ul", warnings.map(({ message }) => h("li", message)));
  return h("details.notice.warning", { open: warnings.length <= SHOWN_WARNINGS }, h("summary", h("b", counted(warnings.length, "warning"))), list);
}

const mark = (stats, figure) => (stats.approximate.includes(figure) ? "≈ " : "");

function featureRows({ info }, feature, stats) {
  const share = (count) => h("td.number", { title: count && counted(count, "record") }, count ? percent(count, info.records) : h("span.faint", count));
  const more = h("tr.more", { hidden: true });
  const toggle = ({ currentTarget }) => {
    fill(more, h("td", { colspan: HEADINGS.length }, particulars(feature, stats)));
    more.hidden = !more.hidden;
    currentTarget.ariaExpanded = String(!more.hidden);
  };
  const steps = feature.feature_list && `${span(feature.min_steps ?? 0, feature.max_steps ?? 0)} steps × `;
  const row = h(
    "tr",
    h("th", button(visible(feature.name), toggle, { class: "name", title: feature.name, disabled: !stats, "aria-expanded": "false" })),
    h("td", badge(stats?.images ? "image" : (feature.type ?? "none"))),
    h("td", steps, span(feature.min_length, feature.max_length)),
    share(info.records - feature.present),
    share(stats?.empty),
    h("td.number", stats && mark(stats, "distinct") + grouped(stats.distinct)),
    h("td", stats && summaryChart(feature, stats)),
    h("td", stats && summary(stats)),
  );
  return [row, more];
}

function summary(stats) {
  const { numbers, images, sizes } = stats;
  const odd = { NaN: stats.nan, "+∞": stats.positive_infinity, "−∞": stats.negative_infinity, "of another type": stats.mistyped, unreadable: images?.unreadable };
  const flags = Object.entries(odd).map(([name, count]) => count > 0 && [badge(`${grouped(count)} ${name}`, "warning"), " "]);
  const figure = (name, text) => h("div", h("span.faint", `${name} `), text);
  const range = (found, show) => span(found.min, found.max, show);
  return [
    numbers && figure("mean", `${rounded(numbers.mean)} ± ${rounded(numbers.std)}`),
    numbers && figure("median", mark(stats, "numbers.quantiles") + rounded(numbers.quantiles["0.5"])),
    images && h("div", Object.entries(images.formats).map(([format, count]) => `${format.toUpperCase()} ${percent(count, stats.values)}`).join(", ")),
    images?.width && figure("pixels", `${range(images.width)} × ${range(images.height)}`),
    sizes && figure("size", range(sizes, byteSize)),
    flags,
  ];
}

function particulars(feature, stats) {
  const section = (title, ...content) => h("section", h("h3", title), content);
  const varying = [["Lengths", stats.lengths], ["Steps", stats.steps], ["Sizes", stats.sizes, byteSize], ["Widths", stats.images?.width], ["Heights", stats.images?.height]];
  const { numbers } = stats;
  const quantile = ([share, value]) => [`${Math.round(100 * share)}%`, mark(stats, "numbers.quantiles") + rounded(value)];
  const figures = numbers && [["min", valueText(numbers.min, feature.type)], ...Object.entries(numbers.quantiles).map(quantile), ["max", valueText(numbers.max, feature.type)]];
  return h(
    "div.row",
    section(counted(stats.values, "value"), numbers && histogram(numbers)),
    figures && section("Quantiles", h("dl", figures.map(([name, text]) => [h("dt", name), h("dd", text)]))),
    stats.top[0]?.count > 1 && !stats.images && section("Commonest", topValues(feature, stats, 10)),
    varying.map(([title, found, show]) => found && found.min !== found.max && section(title, histogram(found, show))),
  );
}
