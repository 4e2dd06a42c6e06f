// All datasets: the sidebar, and the first page with the files that were skipped.

import { badge, fill, h, table } from "./dom.js";
import { byteSize, counted, grouped, KINDS } from "./format.js";
import { href } from "./route.js";

const MANY = 10;
const links = h("div");
const finder = h("input", { type: "search", placeholder: "Find a dataset", "aria-label": "Find a dataset", oninput: narrow });
let drawn, revealed;

function narrow() {
  for (const link of links.children) link.hidden = !link.title.toLowerCase().includes(finder.value.toLowerCase());
}

export function status(dataset) {
  const progress = dataset.status === "indexing" ? ` ${Math.floor(100 * dataset.progress)}%` : "";
  return badge(dataset.status + progress, dataset.status);
}

export function drawSidebar(datasets, chosen) {
  if (!drawn) fill(document.getElementById("datasets"), finder, links);
  finder.hidden = datasets.length <= MANY && !finder.value;
  if (drawn !== datasets) fill(links, datasets.map(sidebarLink));
  drawn = datasets;
  narrow();
  for (const link of links.children) link.ariaCurrent = link.title === chosen ? "page" : null;
  if (chosen !== revealed) links.querySelector("[aria-current]")?.scrollIntoView({ block: "nearest" });
  revealed = chosen;
}

function sidebarLink(dataset) {
  const { name, records } = dataset;
  const size = records != null && `${counted(records, "record")} `;
  const about = h("small.faint", size, dataset.status !== "ready" && status(dataset));
  return h("a", { href: href({ dataset: name }), title: name }, name, about);
}

export function overview({ datasets, skipped, skipped_count }) {
  const total = (key) => datasets.reduce((sum, dataset) => sum + (dataset[key] ?? 0), 0);
  const totals = [counted(datasets.length, "dataset"), counted(total("records"), "record"), byteSize(total("bytes"))];
  const files = skipped.map(({ file, reason }) => h("tr", h("td.mono", file), h("td.faint", reason)));
  return [
    h("div", h("h1", "Datasets"), h("div.facts", totals.map((text) => h("span", text)))),
    table(["Name", "#Records", "#Shards", "#Size", "Kind", "Status"], datasets.map(overviewRow)),
    skipped_count > 0 && [h("h2", `Skipped: ${counted(skipped_count, "file")}`, skipped.length < skipped_count && `; the first ${grouped(skipped.length)}`), table(["File", "Reason"], files)],
  ];
}

function overviewRow(dataset) {
  const notes = [[dataset.damage_count, "damaged place"], [dataset.warnings.length, "warning"]];
  return h(
    "tr",
    h("th", h("a", { href: href({ dataset: dataset.name }) }, dataset.name)),
    h("td.number", dataset.records != null && grouped(dataset.records)),
    h("td.number", grouped(dataset.shards)),
    h("td.number", byteSize(dataset.bytes)),
    h("td.faint", KINDS[dataset.kind]),
    h("td", status(dataset), notes.map(([count, noun]) => count > 0 && [" ", badge(counted(count, noun), "warning")])),
  );
}
