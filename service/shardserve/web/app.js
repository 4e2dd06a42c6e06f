// Draws the view that the URL holds, and keeps the list of datasets fresh.

import "./theme.js";
import { get } from "./api.js";
import { DatasetPage } from "./dataset.js";
import { failure, fill, h, loadInto } from "./dom.js";
import { closeDrawer } from "./drawer.js";
import { drawSidebar, overview } from "./overview.js";
import { current, href } from "./route.js";
import { drawSession } from "./session.js";

const REFRESH_MILLISECONDS = { indexing: 500, failed: 5000, idle: 20_000 };

const main = document.getElementById("main");
const [trouble, content] = [h("div.trouble"), h("div")];
let catalog, page, timer;

function draw() {
  if (!catalog) return;
  const view = current();
  const { datasets } = catalog;
  const dataset = datasets.find(({ name }) => name === view.dataset);
  document.title = dataset ? `${dataset.name} · Shardserve` : "Shardserve";
  drawSidebar(datasets, view.dataset);
  if (!dataset || !page?.shows(dataset)) {
    page?.close();
    closeDrawer();
    page = dataset && new DatasetPage(dataset);
    const unknown = view.dataset && failure(new Error(`There is no dataset “${view.dataset}”.`));
    fill(content, page?.element ?? h("div.stack", unknown, overview(catalog)));
  }
  page?.show(view);
}

async function readCatalog(signal) {
  const schedule = (after) => {
    clearTimeout(timer);
    timer = setTimeout(refresh, REFRESH_MILLISECONDS[after]);
  };
  const fresh = await get("v1/datasets", {}, signal).catch((error) => {
    if (!signal.aborted) schedule("failed");
    throw catalog ? Object.assign(error, { message: `The list of datasets may be out of date. ${error.message}` }) : error;
  });
  schedule(fresh.datasets.some(({ status }) => status === "indexing") ? "indexing" : "idle");
  if (JSON.stringify(fresh) === JSON.stringify(catalog)) return;
  if (!catalog && !location.hash && fresh.datasets.length === 1) history.replaceState(null, "", href({ dataset: fresh.datasets[0].name }));
  if (!catalog) drawSession(document.getElementById("session"));
  catalog = fresh;
  draw();
}

function refresh() {
  if (catalog && (document.hidden || trouble.ariaBusy)) return;
  loadInto(trouble, readCatalog, { waiting: catalog && !trouble.firstChild ? [] : null });
}

addEventListener("hashchange", () => {
  if (!page || page.name !== current().dataset) refresh();
  draw();
});
for (const event of ["stale", "focus", "visibilitychange"]) addEventListener(event, refresh);
addEventListener("keydown", (event) => {
  const filter = document.querySelector("input.where");
  if (event.key !== "/" || !filter || event.target.closest("input, select, dialog")) return;
  event.preventDefault();
  filter.focus();
});
// Following the link would replace the view, which is in the fragment.
document.getElementById("skip").addEventListener("click", (event) => (event.preventDefault(), main.focus()));
fill(main, trouble, content);
refresh();
