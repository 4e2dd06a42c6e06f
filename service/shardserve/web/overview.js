// All datasets: the sidebar, and the first page with the files that were skipped.

import { badge, fill, h, table } from "./dom.js";
import { byteSize, counted, grouped, KINDS } from "./format.js";
import { href } from "./route.js";

const MANY = 10;
const MOST_FOUND = 100;
const links = h("div");
const finder = h("input", { type: "search", placeholder: "Find a dataset", "aria-label": "Find a dataset", oninput: () => narrow(revealed) });
let drawn, revealed;
let listed = [];

/** The leaves of trees that have too many to list, but for the first few that are unfit. */
function unlistedLeaves(datasets) {
  const unfit = new Set(datasets.filter(({ error }) => error).map(({ name }) => name));
  const unlisted = new Set();
  for (const { leaves } of datasets.filter(({ leaves }) => leaves.length > MANY)) {
    const kept = leaves.filter((name) => unfit.has(name)).slice(0, MANY);
    for (const name of leaves) if (!kept.includes(name)) unlisted.add(name);
  }
  return unlisted;
}

/** An unlisted leaf has a link while it is open or searched for. */
function narrow(chosen) {
  const text = finder.value.toLowerCase();
  const matches = ({ name }) => name.toLowerCase().includes(text);
  const unlisted = unlistedLeaves(drawn);
  let room = text ? MOST_FOUND : 0;
  const shown = drawn.filter((dataset) => matches(dataset) && (!unlisted.has(dataset.name) || dataset.name === chosen || room-- > 0));
  if (shown.length !== listed.length || shown.some((dataset, place) => dataset !== listed[place])) fill(links, shown.map(sidebarLink));
  listed = shown;
  for (const link of links.children) link.ariaCurrent = link.title === chosen ? "page" : null;
}

export function status(dataset) {
  const progress = dataset.status === "indexing" ? ` ${Math.floor(100 * dataset.progress)}%` : "";
  return badge(dataset.status + progress, dataset.status);
}

export function drawSidebar(datasets, chosen) {
  if (!drawn) fill(document.getElementById("datasets"), finder, links);
  finder.hidden = datasets.length <= MANY && !finder.value;
  drawn = datasets;
  narrow(chosen);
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
  const leaves = new Set(datasets.filter(({ records }) => records != null).flatMap(({ leaves }) => leaves));
  const once = datasets.filter((dataset) => !leaves.has(dataset.name) && (dataset.records != null || !dataset.leaves.length));
  const total = (key) => once.reduce((sum, dataset) => sum + (dataset[key] ?? 0), 0);
  const unlisted = unlistedLeaves(datasets);
  const totals = [counted(datasets.length, "dataset"), counted(total("records"), "record"), byteSize(total("bytes"))];
  const files = skipped.map(({ file, reason }) => h("tr", h("td.mono", file), h("td.faint", reason)));
  return [
    h("div", h("h1", "Datasets"), h("div.facts", totals.map((text) => h("span", text)))),
    table(["Name", "#Records", "#Shards", "#Size", "Kind", "Status"], datasets.filter(({ name }) => !unlisted.has(name)).map(overviewRow)),
    skipped_count > 0 && [h("h2", `Skipped: ${counted(skipped_count, "file")}`, skipped.length < skipped_count && `; the first ${grouped(skipped.length)}`), table(["File", "Reason"], files)],
  ];
}

function overviewRow(dataset) {
  const notes = [[dataset.damage_count, "damaged place"], [dataset.warnings.length, "warning"]];
  return h(
    "tr",
    h("th", h("a", { href: href({ dataset: dataset.name }) }, dataset.name), dataset.leaves.length > 0 && h("small.faint", ` ${counted(dataset.leaves.length, "partition")}`)),
    h("td.number", dataset.records != null && grouped(dataset.records)),
    h("td.number", grouped(dataset.shards)),
    h("td.number", byteSize(dataset.bytes)),
    h("td.faint", KINDS[dataset.kind]),
    h("td", status(dataset), notes.map(([count, noun]) => count > 0 && [" ", badge(counted(count, noun), "warning")])),
  );
}
