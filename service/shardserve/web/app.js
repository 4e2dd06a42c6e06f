// Draws the view that the URL holds, and keeps the list of datasets fresh while they are indexed.

import "./theme.js";
import { get } from "./api.js";
import { DatasetPage } from "./dataset.js";
import { closeDetail } from "./detail.js";
import { failure, fill, h, pause, state } from "./dom.js";
import { drawSidebar, overview } from "./overview.js";
import { current, href } from "./route.js";

const main = document.getElementById("main");
let catalog, page;

function draw() {
  if (!catalog) return;
  const view = current();
  const { datasets } = catalog;
  const dataset = datasets.find(({ name }) => name === view.dataset);
  document.title = dataset ? `${dataset.name} · Shardserve` : "Shardserve";
  drawSidebar(datasets, view.dataset);
  if (!dataset || !page?.shows(dataset)) {
    page?.close();
    closeDetail();
    page = dataset && new DatasetPage(dataset);
    const unknown = view.dataset && failure(new Error(`There is no dataset “${view.dataset}”.`));
    fill(main, page?.element ?? h("div.stack", unknown, overview(catalog)));
  }
  page?.show(view);
}

async function watchCatalog() {
  fill(main, state("Loading…"));
  while (!catalog || catalog.datasets.some(({ status }) => status === "indexing")) {
    try {
      const isFirst = !catalog;
      catalog = await get("v1/datasets");
      if (isFirst && !location.hash && catalog.datasets.length === 1) {
        history.replaceState(null, "", href({ dataset: catalog.datasets[0].name }));
      }
      draw();
    } catch (error) {
      if (!catalog) fill(main, failure(error));
      await pause(2000);
    }
    await pause(500);
  }
}

addEventListener("hashchange", draw);
addEventListener("keydown", (event) => {
  const filter = document.querySelector("input.where");
  if (event.key !== "/" || !filter || event.target.closest("input, select, dialog")) return;
  event.preventDefault();
  filter.focus();
});
watchCatalog();
